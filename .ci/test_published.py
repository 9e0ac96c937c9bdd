"""The released file's tables, settings and README are as published. A fork may well change them."""

import itertools
import os
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from student import ROOT, SOURCE, imported

import dev_sgd as d
import test_dev_sgd as tests
from test_dev_sgd import TINY, ask_an_oracle, centroid_and_inertia, cli, expects_fall, outline, read

README = (ROOT / "README.md").read_text(encoding="utf-8")

# ==== The file


def test_part_one_is_a_program_by_itself(tmp_path, quickly):
    paper = imported(SOURCE[: SOURCE.index("# Part II")], tmp_path)
    config = replace(TINY, seeds=(4,), stills=1)
    slopes = paper.replicate(paper.Config(**vars(config)), 4, "cpu")
    for name, rule in d.experiment(config, "cpu")["rules"].items():
        assert [slopes[name]] == rule["slope"]


def test_the_files_tables_are_those_that_the_tests_bring_and_check():
    assert list(d.RULES.items()) == list(tests.RULES.items())
    assert list(d.PROBLEMS.items()) == list(tests.PROBLEMS.items())
    assert d.OTHER_SCENES == tests.OTHER_SCENES
    assert {name: set(falls) for name, falls in d.THEORIES.items()} == {
        name: set(falls) for name, falls in tests.THEORIES.items()
    }
    assert vars(d.Config()).keys() == tests.SETTINGS.keys()


def test_the_tests_to_read_first_exist():
    names = re.findall(r"(?m)^    (test_\w+)", tests.__doc__)
    assert names and all(hasattr(tests, name) for name in names)


def test_the_constants_are_those_of_the_published_runs():
    assert (d.GRAVITY, d.FRAME_TIME, d.FRICTION, d.FRAMES, d.RELEASE) == (9.81, 0.07, 0.7, 20, 4)
    assert (d.H_SIZE, d.S_SIZE, d.MIN_STD, d.WALL) == (200, 20, 0.01, 0.9)
    assert (d.MOMENTUM, d.WARM_UP, d.MAX_GRADIENT) == (0.9, 0.2, 1000)
    assert isinstance(d._mlp(1, 2, 3)[1], torch.nn.SiLU)


def test_the_papers_learning_rate_falls_tenfold_every_50_epochs():
    paper = d.PRESETS["paper"]
    rates = [paper.lr * d._schedule(paper, epochs) for epochs in (49.9, 50, 199.9)]
    assert rates == pytest.approx([1e-3, 1e-4, 1e-6])


@pytest.mark.parametrize(
    "preset, kind, settings",
    [
        ("paper", torch.optim.Adam, {"lr": 1e-3, "betas": (0.9, 0.999)}),
        ("adam", torch.optim.Adam, {"lr": 2e-3, "betas": (0.9, 0.95)}),
        ("sgd", torch.optim.SGD, {"lr": 1e-4, "momentum": 0.9}),
        ("default", d.Muon, {"lr": 7e-3}),
        ("narrow", d.Muon, {"lr": 3e-3}),
        ("seeing", d.Muon, {"lr": 1e-3}),
    ],
)
def test_each_preset_has_the_optimiser_that_the_readme_says(preset, kind, settings, model):
    optimizer = d.make_optimizer(model, d.PRESETS[preset])
    assert type(optimizer) is kind and settings.items() <= optimizer.defaults.items()


@pytest.mark.parametrize(
    "name, preset, changes",
    [
        ("", "default", {}),
        ("_adam", "adam", {}),
        ("_sgd", "sgd", {}),
        ("_seeing", "seeing", {}),
        ("_narrow", "narrow", {}),
        ("_stacks", "adam", {"stacks": 1}),
        ("_no_stills", "seeing", {"stills": 0}),
        ("_muon_stacks", "default", {"stacks": 1}),
        ("_narrow_stacks", "narrow", {"stacks": 1}),
    ],
)
def test_each_published_run_has_its_presets_settings(name, preset, changes):
    published = read(ROOT / f"figures/results{name}.json")["config"]
    for key, value in d._plain(vars(d.PRESETS[preset]) | changes).items():
        assert published[key] == (round(value, 4) if key == "hovering" else value), key


@pytest.mark.parametrize("preset, narrower", [("paper", 1), ("narrow", 4)])
def test_the_residual_networks_have_the_papers_layers(preset, narrower):
    model = d.make_model(d.PRESETS[preset], device="cpu")
    shapes = []
    for block in model.modules():
        if isinstance(block, d._Residual):
            block.register_forward_hook(lambda layer, inputs, out: shapes.append(out.shape[1:3]))
    assert model.encoder(torch.zeros(1, 3, 64, 64)).shape == (1, 512)
    assert model.decoder(torch.zeros(1, 220)).shape == (1, 3, 64, 64)

    stages = [(64, 32), (128, 16), (128, 8), (256, 4), (256, 2)]  # channels, and pixels across
    stages = [(channels // narrower, pixels) for channels, pixels in stages]
    assert shapes == [stage for stage in stages + stages[::-1] for _ in range(2)]


def test_the_narrow_networks_differ_from_the_full_ones_only_in_the_width_of_convolutions():
    full, narrow = (d.make_model(d.PRESETS[name], device="cpu") for name in ("paper", "narrow"))
    for wide, thin in zip(full.modules(), narrow.modules(), strict=True):
        assert type(wide) is type(thin)
        if isinstance(wide, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            for name in ("kernel_size", "stride", "padding"):
                assert getattr(thin, name) == getattr(wide, name)
            for name in ("in_channels", "out_channels"):
                assert getattr(thin, name) == max(3, getattr(wide, name) // 4)  # 3 are colours
        if isinstance(thin, d._Residual):
            assert thin.gate == 0


@pytest.mark.parametrize("preset, threads, seeds", [("narrow", 1, 5), ("paper", 3, 1)])
def test_a_seed_has_one_thread_beside_the_others_unless_it_is_large(preset, threads, seeds):
    config, before = d.PRESETS[preset], torch.get_num_threads()
    torch.set_num_threads(3)
    with d.cpu_settings(config), d._threads(5, config, "cpu") as pool:
        found = torch.get_num_threads(), pool._max_workers
    torch.set_num_threads(before)
    assert found == (threads, seeds)


@pytest.mark.parametrize("earlier, name", list(itertools.pairwise(["stays", *d.RULES])))
def test_each_other_scene_falls_though_the_rule_before_would_let_it_stay(earlier, name):
    scenes = d.sample_scenes(100, 0, d.RULES[name].test | d.OTHER_SCENES[name])
    assert d._falls(d.film(scenes)).all() and expects_fall(name, scenes).all()
    assert not expects_fall(earlier, scenes).any()


@pytest.mark.parametrize("name", d.RULES)
def test_each_other_scene_lies_within_the_training_ranges(name):
    kind = {"contact": d.FLOATING, "type": d.TOUCHING}.get(name, {})
    for key, limits in d.OTHER_SCENES[name].items():
        lowest, highest = (d.RANGES | kind)[key]
        assert lowest <= np.min(limits) <= np.max(limits) <= highest


@pytest.mark.parametrize("name", ["shape", "balanced"])
def test_the_deciding_problems_lie_halfway_between_the_two_theories(name):
    scenes = d.sample_scenes(100, 0, d.PROBLEMS[name] | {"side": 1})
    centres = np.array([centroid_and_inertia(outline(scene))[0].real for scene in scenes])
    from_the_truth = centres - scenes["lower_width"] / 2
    from_overlap = (scenes["supported"] - 0.5) * scenes["base"]
    assert from_the_truth.mean() == pytest.approx(from_overlap.mean(), rel=0.15)
    assert min(abs(from_the_truth).min(), abs(from_overlap).min()) > 1 / 16  # a pixel


# ==== The README


def test_the_readmes_cells_and_commands_run_as_printed(out, monkeypatch):
    monkeypatch.chdir(out)
    monkeypatch.setitem(d.PRESETS, "quick", TINY)
    monkeypatch.setitem(d.PRESETS, "seeing", replace(TINY, stills=1))
    assert cli("--quick", "--epochs", 6) == 0
    for command in re.findall(r"(?m)^python dev_sgd.py (.*)", README):
        assert cli(*command.split()) == 0
    monkeypatch.setitem(d.RULES, "drop", d.Rule(3, d.HOVERING, d.ON_TOP))  # as the source invites

    # Whole experiments are slow, so the cells get a result that is ready.
    ready = read(out / "results.json")
    monkeypatch.setattr(d, "experiment", lambda config, clips=None: ready)
    notebook = {}
    for cell in re.findall(r"(?s)```python\n(.*?)```", README):
        exec(cell, notebook)

    assert d.Run(out).last_epoch(0) == 3  # no cell has left the world changed
    assert (notebook["fooled"]["accuracy"], notebook["fooled"]["control_accuracy"]) == (1, 0.5)
    assert all(map(os.path.getsize, ["film.gif", "lines.png", "cameras.gif"]))


def test_the_readmes_sample_of_output_is_how_a_report_ends(out, monkeypatch, capsys):
    """Its findings are planted, since a tiny run has none."""
    scores = [tests.pupil([3, 3, 9, 9])]
    found = d.analyse(scores, [tests.theorist("shape")], other_scores=scores)
    monkeypatch.setattr(d, "summarise", lambda _, summarise=d.summarise: summarise(found))
    assert cli("report", "--out", out) == 0

    (sample,) = re.findall(r"(?s)```text\n(.*?)```", README)
    first, last = sample.replace("runs/quick", str(out)).split("...\n")
    printed = capsys.readouterr().out
    assert f"\n{first}" in printed and printed.endswith(last)


def test_every_file_in_figures_is_linked_and_every_link_has_its_file():
    linked = set(re.findall(r"\]\(figures/(.*?)\)", README))
    assert linked == {path.name for path in (ROOT / "figures").iterdir()}


@pytest.mark.parametrize("theory", ["contact", "type", "overlap"])
def test_each_planted_world_obeys_its_theory(theory):
    notebook = {"film": d.film}
    exec(re.search(r"(?s)def plant.*?return clips", README)[0], notebook)
    assert ask_an_oracle(partial(notebook["plant"], theory))["theory"] == theory
