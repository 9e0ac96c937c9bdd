"""A student edits the file, or patches it from a notebook. What may she then do with a run?"""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from student import FOOT, ROOT, SOURCE, edited, imported, loaded

import dev_sgd as d
from test_dev_sgd import FLAGS, TINY, cli, read, stopped_before, weights

DOUBLED_KL = (
    "if True:\n    plain = kl_divergence\n    kl_divergence = lambda q, p: 2 * plain(q, p)\n"
)
HARMLESS = {  # none of these changes how a saved network behaves
    "a comment": ("GRAVITY = 9.81", "# mine\nGRAVITY = 9.81"),
    "an import": ("import csv", "import csv\nimport random"),
    "a print": ("        h = self.gru(", "        print(end='')\n        h = self.gru("),
    "a method": ("    def imagine(", "    def mine(self):\n        pass\n\n    def imagine("),
    "a formatter": ('"ramp"', "'ramp'"),
    "a preset": ("epochs=16,", "epochs=15,"),
    "a setting": ("    beta: float", "    mine: float = 0.5\n    beta: float"),
    "a loss": ("(decoded - seen).square()", "(decoded - seen).abs()"),
    "sampling in predict": ("s = prior.mean", "s = torch.normal(*prior)"),
    "a probe": ('"supported": 0.52', '"supported": 0.51'),
    "a rule": (FOOT, f"RULES['drop'] = Rule(3, HOVERING, ON_TOP)\n{FOOT}"),
}
HARMFUL = {
    "gravity": ("GRAVITY = 9.81", "GRAVITY = 5.0"),
    "the physics": ("            body.angle += ", "        body.angle += "),
    "the scenes": ('"lower_height": (0.8, 1.2)', '"lower_height": (1.0, 1.2)'),
    "the squares alone": ('"square": (0.55, 0.85)', '"square": (0.3, 0.4)'),
    "blocks in mid-air alone": ('+ scenes["lift"]', '+ 2 * scenes["lift"]'),
    "the picture": ("WALL, FLOOR = 0.9, 0.7", "WALL, FLOOR = 0.9, 0.5"),
    "the camera on the left alone": ('AIM.real * _sign(scenes["side"])', "AIM.real"),
    "a layer": ("nn.ReLU()", "nn.Tanh()"),
    "the painting": ("OPACITY = 12, 12, 4", "OPACITY = 12, 6, 4"),
    "the KL, under an if": (FOOT, DOUBLED_KL + FOOT),
    "a patch": (FOOT, f"setattr(RSSM, '_encode', lambda me, x: me.encoder(x / 2))\n{FOOT}"),
    "a size": ("WIDTH = 200, 20, 200", "WIDTH = 100, 20, 200"),
    "a layer's name": ("self.gru", "self.memory"),
}


@pytest.mark.parametrize("edit", HARMLESS)
def test_after_a_harmless_edit_saved_networks_open_but_train_no_more(edit, out, refused):
    student = imported(edited(*HARMLESS[edit]), out.parent)
    refused("different dev_sgd.py", *FLAGS, "--out", out, module=student)
    assert torch.equal(weights(student.Run(out).model(0)), weights(d.Run(out).model(0)))


@pytest.mark.parametrize("edit", HARMFUL)
def test_another_world_or_network_neither_trains_nor_tests_in_the_folder(edit, out, refused):
    student = imported(edited(*HARMFUL[edit]), out.parent)
    refused("different dev_sgd.py", *FLAGS, "--out", out, module=student)
    with pytest.raises(student.UserError, match=r"epoch-003.pt .*run.dev_sgd.py.*restart"):
        student.Run(out).model(0)


def test_each_of_the_three_ways_on_works(out, refused):
    student = imported(edited(*HARMLESS["a rule"]), out.parent)
    command = ["train", *FLAGS, "--seeds", 1, "--out"]
    stopped_before("epoch-002.pt", *command, out)
    message = refused("new --out.*`report`", *command, out, module=student)
    assert str(out / "dev_sgd.py") in message

    subprocess.run([sys.executable, out / "dev_sgd.py"], check=True)
    assert cli("report", "--out", out, module=student) == 0
    results = read(out / "results.json")
    assert results["config"]["seeds"] == [0, 1] and "drop" in results["rules"]
    assert cli(*command, out.with_name("new"), module=student) == 0


@pytest.mark.parametrize("gravity", [1.6, 10])  # these young networks hardly feel the second
def test_a_world_that_a_notebook_sets_is_refused_too(gravity, out, monkeypatch, refused):
    monkeypatch.setattr(d, "GRAVITY", gravity)
    for command in (["report"], FLAGS, ["train", *FLAGS, "--seeds", 1]):
        refused("world.*restart", *command, "--out", out)


def doubled(function):
    return lambda *arguments: 2 * function(*arguments)


PATCHES = {  # a name in the module, and what a notebook makes of it
    "close calls": ("NEAR_EDGE", lambda old: {"supported": (1.0, 1.2)}),
    "floating": ("FLOATING", lambda old: old | {"gap": (0.15, 0.5)}),
    "touching": ("TOUCHING", lambda old: old | {"lift": (-0.4, -0.2)}),
    "hovering": ("HOVERING", lambda old: old | {"lift": (0.3, 0.6)}),
    "the mix": ("training_scenes", lambda old: lambda config: old(config)[::-1]),
    "the KL": ("kl_divergence", doubled),
    "the loss": ("elbo", doubled),
    "the painting": ("SHARPNESS", lambda old: 11),
    "the momentum": ("MOMENTUM", lambda old: 0.5),
    "the warm-up": ("WARM_UP", lambda old: 0.3),
    "the clipping": ("MAX_GRADIENT", lambda old: 100),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_other_training_that_a_notebook_sets_adds_no_seed_and_claims_no_run(patch, out, refused):
    name, change = PATCHES[patch]
    with pytest.MonkeyPatch.context() as notebook:
        notebook.setattr(d, name, change(getattr(d, name)))
        for seeds in ([0], [0, 1]):
            refused("notebook.*new --out", *FLAGS, "--seeds", *seeds, "--out", out)
    assert not (out / "seed-1").exists()
    assert cli("train", *FLAGS, "--out", out) == 0  # and putting it back is a way on


def test_an_edit_to_a_second_module_is_an_edit_to_the_run(tmp_path, refused):
    student = imported(edited("(decoded - seen).square()", "mine.error(decoded - seen)"), tmp_path)
    second, command = tmp_path / "mine.py", ["train", *FLAGS, "--out", tmp_path / "run"]
    second.write_text("def error(x):\n    return x.square()\n")
    student.mine = loaded(second)
    assert cli(*command, module=student) == 0

    second.write_text("def error(x):\n    return x.abs()\n")
    student.mine = loaded(second)
    for seeds in ([0], [0, 1]):
        refused("another module.*new --out", *command, "--seeds", *seeds, module=student)


def test_a_report_says_so_when_another_text_trained_the_networks(out, capsys):
    student = imported(edited(*HARMLESS["a loss"]), out.parent)
    student._write_figures = lambda *arguments: None
    for module, lines in ((d, 0), (student, 1)):
        assert cli("report", "--out", out, module=module) == 0
        assert capsys.readouterr().out.count("Another dev_sgd.py trained") == lines


def test_a_file_that_was_edited_after_its_import_does_not_train(tmp_path, refused):
    student = imported(SOURCE, tmp_path)
    (tmp_path / "student.py").write_text(edited(*HARMFUL["gravity"]), encoding="utf-8")
    refused("edited after it was imported", *FLAGS, "--out", tmp_path / "run", module=student)


def test_a_byte_order_mark_and_windows_line_endings_are_no_edit(out):
    student = imported(SOURCE, out.parent, encoding="utf-8-sig", newline="\r\n")
    (out / "config.json").write_text(json.dumps(read(out / "config.json")), encoding="utf-16")
    assert cli("train", *FLAGS, "--seeds", 1, "--out", out, module=student) == 0


@pytest.mark.parametrize("line", ["body.velocity -= ", "h = self.gru(", "charged_kl = "])
def test_a_slip_in_the_world_the_network_or_the_loss_leaves_no_folder(line, tmp_path):
    student = imported(edited(line, f"oops; {line}"), tmp_path)
    with pytest.raises(NameError):
        cli(*FLAGS, "--out", tmp_path / "run", module=student)
    assert not (tmp_path / "run").exists()


def test_a_state_that_could_not_be_loaded_is_never_saved(out):
    with pytest.raises(pickle.UnpicklingError, match="numpy"):
        d.Run(out).save(out / "seed-0/resume.pt", state={0: np.float64(1)})
    assert not (out / "seed-0/resume.pt").exists()


def test_a_snapshot_that_other_code_trained_is_refused_though_all_else_is_alike(out, refused):
    """The edit leaves the first loss and the reactions alone, so only the checksum can tell."""
    student = imported(edited("loss.backward()", "(-loss).backward()"), out.parent)
    assert cli("train", *FLAGS, "--out", out.with_name("other"), module=student) == 0
    shutil.copy(out.with_name("other") / "seed-0/epoch-002.pt", out / "seed-0")
    refused("epoch-002.pt is from elsewhere .checksum", "report", "--out", out)


def test_a_world_in_which_one_probe_in_many_makes_no_sense_leaves_no_folder(tmp_path, refused):
    student = imported(edited("(0.8, 1.2),", "(0.4, 1.2),"), tmp_path)
    student.make_stimuli(2)  # the first few are fine
    refused("does not fall", *FLAGS, "--probes", 64, "--out", tmp_path / "run", module=student)
    assert not (tmp_path / "run").exists()


def test_other_scenes_that_make_no_sense_leave_no_folder(tmp_path, refused, monkeypatch):
    monkeypatch.setitem(d.OTHER_SCENES, "overlap", {"supported": 0.9})
    refused("does not fall", *FLAGS, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ('"resting": ON_TOP,', '"resting": ON_TOP, "far": {"gaps": 0.5},', "no 'gaps'"),
        ('"overlap": TEETERING,', '"amount": TEETERING,', "overlap.*not in PROBLEMS"),
        ('"stays": [],', '"stays": ["contcat"],', "contcat"),
        ('"type": ["contact",', '"above": ["contact",', "STAGES has 'type'"),
    ],
)
def test_a_slip_in_a_problem_or_a_theory_leaves_no_folder(old, new, cause, tmp_path, refused):
    student = imported(edited(old, new), tmp_path)
    refused(cause, "train", *FLAGS, "--out", tmp_path / "run", module=student)
    assert not (tmp_path / "run").exists()


def test_a_run_whose_report_crashed_is_reported_by_the_mended_file(out):
    student = imported(edited("columns.pop(key)", "colums.pop(key)"), out.parent)
    with pytest.raises(NameError):
        cli(*FLAGS, "--out", out / "mine", module=student)
    assert cli("report", "--out", out / "mine") == 0
    assert read(out / "mine/results.json")["epochs"] == [0, 1, 2, 3]


def test_a_breakpoint_in_the_loss_can_talk_from_the_first_step(tmp_path):
    path = tmp_path / "student.py"
    path.write_text(edited("    device = video.", "    breakpoint()\n    device = video."), "utf-8")
    command = [sys.executable, path, *FLAGS, "--device", "cpu", "--out", tmp_path / "run"]
    talk = subprocess.run(command, input="p video.shape\nquit\n", capture_output=True, text=True)
    assert ", 20, 3, 64, 64]" in talk.stdout


LAYER = "        self.gru = "
PICTURE = "torch.lerp(room, upper_colour, upper)"
NOISE = f"({PICTURE} + 0.05 * torch.randn_like(room)).clamp(0, 1)"
ODD_CODE = {  # each with whether its reaction and its first loss can be checked, and its edits
    "noise in a test": (False, True, [("if sample:", "if True:")]),
    "noise in the pictures": (False, True, [(PICTURE, NOISE)]),
    "NumPy's noise in the loss": (True, False, [("-(recon", "-(np.random.rand() + recon")]),
    "NumPy's noise in the physics": (
        False,
        False,
        [("    dt = FRAME_TIME", "    dt = np.random.uniform(1, 1.1) * FRAME_TIME")],
    ),
    "a loss that changes with the steps taken": (
        True,
        True,
        [
            ("WARM_UP = 0.2", "STEPS = []\nWARM_UP = 0.2"),
            ("loss.backward()", "loss.backward(); STEPS.append(1)"),
            ("config.beta * charged", "len(STEPS) / 100 * charged"),
        ],
    ),
    "a loss of NumPy's type": (True, True, [("return mean_loss", "return np.mean([mean_loss])")]),
    "a tensor kept for logging": (True, True, [("return h, _g", "self.h = h; return h, _g")]),
    "random numbers that are not saved": (
        True,
        True,
        [(LAYER, f"        self.gain = torch.rand(20)\n{LAYER}"), ("t(s)", "t(s * self.gain)")],
    ),
}


def stop_and_go_on(source, folder):
    """Each command loads the file afresh, and the second one ends in a report."""
    (folder / "student.py").write_text(source, encoding="utf-8")
    command = [*FLAGS, "--out", folder / "run"]
    stopped_before("epoch-003.pt", *command, module=loaded(folder / "student.py"))

    student = loaded(folder / "student.py")
    student._write_figures = lambda *arguments: None
    assert cli(*command, "--seeds", 0, 1, module=student) == 0


@pytest.mark.parametrize("kind", ODD_CODE)
def test_the_code_that_trained_a_folder_always_opens_it_and_goes_on(kind, tmp_path):
    has_reaction, has_first_loss, edits = ODD_CODE[kind]
    source = SOURCE
    for old, new in edits:
        source = edited(old, new, source)
    stop_and_go_on(source, tmp_path)

    saved = torch.load(tmp_path / "run/seed-1/epoch-003.pt", weights_only=True)
    assert bool(saved["reaction"]) == has_reaction
    assert bool(read(tmp_path / "run/config.json")["first_loss"]) == has_first_loss


def test_a_run_with_no_first_loss_still_refuses_another_world(out, refused, monkeypatch):
    (out / "config.json").write_text(json.dumps(read(out / "config.json") | {"first_loss": None}))
    monkeypatch.setattr(d, "GRAVITY", 5.0)
    refused("another world", "train", *FLAGS, "--seeds", 1, "--out", out)


def test_a_coin_that_happens_to_fall_alike_twice_locks_nobody_out(tmp_path):
    np.random.seed(0)
    stop_and_go_on(edited(PICTURE, f"{PICTURE} * np.random.choice([0.9, 1])"), tmp_path)
    snapshots = [torch.load(path) for path in tmp_path.glob("run/seed-0/epoch-00[012].pt")]
    assert any(saved["reaction"] for saved in snapshots)


def test_a_rare_gust_in_the_physics_locks_nobody_out(out, monkeypatch):
    with monkeypatch.context() as gust:  # it happens to blow just as the folder is opened
        gust.setattr(d, "GRAVITY", 5.0)
        run = d.Run(out)
    assert torch.equal(weights(run.model(0)), weights(d.Run(out).model(0)))


def test_a_run_that_is_killed_before_its_copy_is_written_goes_on(tmp_path, quickly):
    stopped_before("dev_sgd.py", "train", *FLAGS, "--out", tmp_path)
    assert cli("train", *FLAGS, "--out", tmp_path) == 0
    assert (tmp_path / "dev_sgd.py").read_bytes() == (ROOT / "dev_sgd.py").read_bytes()


def test_a_copy_that_was_edited_is_neither_offered_nor_overwritten(out, refused):
    (out / "dev_sgd.py").write_text("my notes")
    student = imported(edited(*HARMLESS["a comment"]), out.parent)
    refused("use the dev_sgd.py that began it", *FLAGS, "--out", out, module=student)
    assert cli("train", *FLAGS, "--out", out) == 0
    assert (out / "dev_sgd.py").read_text() == "my notes"


def test_any_layer_may_be_renamed(tmp_path):
    student = imported(edited("self.gru", "self.memory"), tmp_path)
    assert cli("train", *FLAGS, "--out", tmp_path / "run", module=student) == 0


def test_the_networks_in_the_comment_train_and_report_once_they_are_in_the_table(tmp_path, refused):
    (entry,) = re.findall(r'(?m)^# +(NETWORKS\["mine"\] = .*)', SOURCE)
    student = imported(edited("def _networks(", f"{entry}\ndef _networks("), tmp_path)
    command = [*FLAGS, "--networks", "mine", "--out", tmp_path / "run"]
    refused("small.*narrow.*residual.*not 'mine'", *command)
    assert not (tmp_path / "run").exists()

    student._write_figures = lambda *arguments: None
    assert cli(*command, module=student) == 0
    assert read(tmp_path / "run/results.json")["config"]["networks"] == "mine"
    assert student.Run(tmp_path / "run").model(0).encoder[0].out_channels == 8
    refused("not 'mine'", "report", "--out", tmp_path / "run")  # by a file that lacks them


def test_an_entry_that_returns_one_module_neither_trains_nor_reports(out, monkeypatch, refused):
    encoder = d._small_encoder()
    monkeypatch.setitem(d.NETWORKS, "small", d.Networks(lambda: encoder, d._small_decoder))
    refused("share a weight.*deepcopy", *FLAGS, "--out", out.with_name("new"))
    refused("share a weight.*deepcopy", "train", *FLAGS, "--seeds", 1, "--out", out)
    refused("share a weight.*deepcopy", "report", "--out", out)
    assert not out.with_name("new").exists()


def test_a_copied_encoder_and_a_shared_activation_give_the_experiments_numbers(out, monkeypatch):
    encoder, activation = d._small_encoder(), torch.nn.Tanh()
    entry = d.Networks(lambda: copy.deepcopy(encoder).append(activation), d._small_decoder)
    monkeypatch.setitem(d.NETWORKS, "small", entry)
    assert cli(*FLAGS, "--out", out / "new") == 0
    assert read(out / "new/results.json")["rules"] == d.experiment(TINY, "cpu")["rules"]


MINE = """\
    noisy: bool = True
    dropout: float = 0  # my comment
    widths: tuple[int, ...] = (8, 8)
    limit: int | None = None
"""


def test_a_setting_of_ones_own_is_read_as_its_type_and_kept(tmp_path, capsys, refused):
    student = imported(edited("    beta: float", f"{MINE}    beta: float"), tmp_path)
    command = ["train", *FLAGS, "--out", tmp_path / "run"]
    mine = "--noisy False --dropout 0.5 --widths 16 32 --limit 3"
    assert cli(*command, *mine.split(), module=student) == 0
    config = student.Run(tmp_path / "run").config
    assert (config.noisy, config.dropout, config.widths, config.limit) == (False, 0.5, (16, 32), 3)
    refused(f"made with {mine}: ", *command, module=student)

    for words in (["--noisy", "maybe"], ["--help"]):
        with pytest.raises(SystemExit):
            student.main(words)
    printed = capsys.readouterr()
    assert "--noisy: 'maybe' is not True or False" in printed.err
    assert re.search(r"NOISY\s+\[True\]", printed.out) and "my comment [0]" in printed.out
