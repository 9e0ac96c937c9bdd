"""The claims of dev_sgd.py, in the order of its sections.

Each is checked against something independent: a closed form, a second method or a planted answer.
"""

import ast
import base64
import colorsys
import errno
import importlib.util
import inspect
import io
import itertools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
from matplotlib.image import imread
from matplotlib.path import Path as Polygon
from torch.distributions import Normal

import dev_sgd as d

HERE = Path(__file__).parent
SQUARE = {"l_shaped": -1}
L = {"l_shaped": 1}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_unix = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix's signals and locks")


@pytest.fixture(autouse=True, scope="module")
def simulate_each_scene_once():
    """Most tests film the same few scenes, so the results are kept."""
    simulate = d.simulate
    seen = {}

    def remembered(scenes, ballast=False):
        key = scenes.tobytes(), ballast, d.FRICTION, d._solve
        if key not in seen:
            seen[key] = simulate(scenes, ballast)
        return seen[key]

    with pytest.MonkeyPatch.context() as patch, d.cpu_settings(d.Config()):
        patch.setattr(d, "simulate", remembered)
        yield


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def stimuli():
    return d.make_stimuli(8)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return d.RSSM()


@pytest.fixture(scope="module")
def video():
    return d.draw(d.film(d.sample_scenes(2, 7, d.FLOATING)))


def as_uint8(video):
    return (video * 255).round().byte().permute(0, 1, 3, 4, 2).numpy()


def as_floats(videos):
    return torch.tensor(videos).permute(0, 1, 4, 2, 3) / 255


def learning_rates(config, times):
    return [config.lr * d._schedule(config, epochs_done) for epochs_done in times]


TINY = d.Config(seeds=(0,), epochs=3, train_size=8, pool=16384, val_size=4, probes=2, batch_size=4)
FLAGS = "--quick --epochs 3 --train-size 8 --val-size 4 --probes 2 --batch-size 4".split()


def cli(*arguments):
    """The command line, on the CPU unless the arguments say otherwise."""
    return d.main(["--device", "cpu", *map(str, arguments)])


def results_in(folder):
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A tiny run, from start to figures, in a folder with an awkward name."""
    out = tmp_path_factory.mktemp("my résumé Ω") / "run"
    with pytest.MonkeyPatch.context() as patch:
        ask_less(patch)
        assert cli(*FLAGS, "--out", out) == 0
    return out


# ==== Part I: the settings, and the paper


def test_the_paper_preset_has_the_papers_numbers():
    paper = d.PRESETS["paper"]
    assert (paper.epochs, paper.train_size, paper.val_size) == (200, 99_000, 1000)
    assert (paper.networks, paper.batch_size, paper.pixel_stride) == ("residual", 32, 1)
    rates = list(learning_rates(paper, (0, 49.9, 50, 100, 199.9)))
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5, 1e-6])


@pytest.mark.parametrize("preset", ["adam", "paper"])
def test_two_presets_use_the_papers_optimiser_and_loss(preset):
    config = d.PRESETS[preset]
    assert config.optimizer == "adam"
    assert (config.beta, config.free_nats, config.pixel_variance) == (1, 0, 1)


@pytest.fixture
def part_one(tmp_path):
    """The file, cut where Part II begins, as a module of its own."""
    source = (HERE / "dev_sgd.py").read_text(encoding="utf-8")
    (tmp_path / "paper.py").write_text(source[: source.index("# Part II")], encoding="utf-8")
    spec = importlib.util.spec_from_file_location("paper", tmp_path / "paper.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("optimizer", ["muon", "adam"])
def test_part_one_alone_gives_the_experiments_slopes(optimizer, part_one, few_questions, capsys):
    config = replace(TINY, seeds=(4,), optimizer=optimizer)
    slopes = part_one.replicate(part_one.Config(**asdict(config)), 4, "cpu")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  loss ")[0] for line in lines] == [f"seed 4  epoch {i}/3" for i in "123"]

    rules = d.experiment(config, "cpu")["rules"]
    assert slopes == {name: rule["slope"][0] for name, rule in rules.items()}
    assert capsys.readouterr().out.splitlines() == lines
    for name, rule in rules.items():
        assert slopes[name] == pytest.approx(np.polyfit([1, 2, 3], rule["delta_kl"][0][1:], 1)[0])


def test_part_one_needs_no_name_from_further_down(part_one):
    tree = ast.parse(Path(part_one.__file__).read_text(encoding="utf-8"))
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    assert not ({node.id for node in names} - local) & (vars(d).keys() - vars(part_one).keys())
    assert next(node.name for node in tree.body if isinstance(node, ast.FunctionDef)) == "replicate"


@pytest.mark.parametrize(
    "settings, cause",
    [({"stills": 2}, "stills"), ({"seeds": [3]}, "its `seed`, 0"), ({"optimizer": "adma"}, "adma")],
)
def test_replicate_refuses_what_it_cannot_honour(settings, cause, part_one):
    with pytest.raises(part_one.UserError, match=cause):
        part_one.replicate(part_one.Config(**asdict(TINY) | settings))


# ==== 1. Scenes


def test_overriding_one_range_leaves_the_rest_of_the_scene_alone():
    plain = d.sample_scenes(50, 1)
    moved = d.sample_scenes(50, 1, {"gap": 0.25})
    assert [name for name in d.RANGES if (plain[name] != moved[name]).any()] == ["gap"]
    assert (moved["gap"] == 0.25).all()


@pytest.mark.parametrize(
    "name, limits",
    [("gpa", 1), ("gap", (2, 1)), ("gap", (1, 2, 3)), ("gap", "far"), ("gap", None), ("base", 0)],
)
def test_a_senseless_range_is_refused_by_name(name, limits):
    with pytest.raises(d.UserError, match=name):
        d.sample_scenes(1, ranges={name: limits})


@pytest.mark.parametrize(
    "settings, stacks, floating, hovering",
    [({}, 0.7, 0.1, 0.1), ({"stacks": 1}, 1, 0, 0), ({"stacks": 0.8, "hovering": 0}, 0.8, 0.1, 0)]
    + [({"stacks": 0.1, "hovering": 1}, 0.1, 0, 0.9)],
)
def test_the_training_mix_is_the_one_asked_for(settings, stacks, floating, hovering):
    config = d.Config(pool=2000, **settings)
    scenes = d.training_scenes(config)
    assert np.mean(scenes["lift"] == 0) == pytest.approx(stacks)
    assert np.mean(scenes["gap"] > 0) == pytest.approx(floating)
    assert np.mean((scenes["gap"] == 0) & (scenes["lift"] < 0)) == pytest.approx(floating)
    assert np.mean((scenes["gap"] == 0) & (scenes["lift"] > 0)) == pytest.approx(hovering)
    assert np.mean(scenes["l_shaped"] > 0) == pytest.approx(0.5, abs=0.05)

    # Half of the stacks are close calls on purpose, and 0.4 in 1.1 of the others by chance.
    close_calls = np.mean(abs(scenes["supported"] - 0.5) < 0.2)
    assert close_calls == pytest.approx(stacks * (1 + 0.4 / 1.1) / 2, abs=0.03)
    assert not set(scenes["lower_width"]) & set(d.validation_scenes(config)["lower_width"])


def test_every_training_scene_is_its_own_and_any_stretch_of_them_has_the_whole_mix():
    scenes = d.training_scenes(d.Config(pool=2000))
    assert len(set(scenes["lower_width"])) == 2000
    for part in np.split(scenes, 4):
        assert np.mean(part["lift"] == 0) == pytest.approx(0.7, abs=0.08)


def test_any_mix_has_as_many_scenes_as_asked_for():
    rng = np.random.default_rng(0)
    for n in range(1, 200):
        stacks, hovering = rng.integers(11, size=2) / 10
        config = d.Config(val_size=n, stacks=stacks, hovering=hovering)
        assert len(d.validation_scenes(config)) == n


# ==== 2. Physics


def outline(scene):
    """The upper block's six corners at the start, worked out from the sketch in section 1."""
    base, foot, column, height = (scene[name] for name in ("base", "foot", "column", "height"))
    x = np.array([0, base, base, base - column, base - column, 0]) - base / 2
    y = np.array([0, 0, height, height, foot, foot]) + scene["lower_height"] + scene["lift"]
    middle = scene["lower_width"] / 2 + scene["gap"] + base / 2 - base * scene["supported"]
    return np.sign(scene["side"]) * (max(0, middle) + np.sign(scene["facing"]) * x) + 1j * y


def centroid_and_inertia(corners):
    """By the shoelace formulas for a polygon, where the simulator adds up rectangles."""
    a, b = corners, np.roll(corners, -1)
    cross = (a.conj() * b).imag
    centroid = ((a + b) * cross).sum() / (3 * cross.sum())
    spread = abs(a) ** 2 + (a.conj() * b).real + abs(b) ** 2
    about_origin = (cross * spread).sum() / (6 * cross.sum())
    return centroid, about_origin - abs(centroid) ** 2


def corners_over_time(scenes):
    """(n, T, 6), in the world."""
    poses = d.simulate(scenes)
    centre = poses[..., 0] + 1j * poses[..., 1]
    body = np.array([outline(scene) for scene in scenes]) - centre[:, :1]
    return centre[..., None] + body[:, None] * np.exp(1j * poses[..., 2:])


def corners_in_the_picture(scenes):
    """(n, T, 6), in pixels from the middle."""
    aim = np.sign(scenes["side"]) * 0.8 + scenes["pan_x"] + 1j * (1.4 + scenes["pan_y"])
    camera = 16 * scenes["zoom"] * np.exp(1j * scenes["roll"])
    return (corners_over_time(scenes) - aim[:, None, None]) * camera[:, None, None]


@pytest.fixture(scope="module")
def world():
    return d.training_scenes(d.Config(pool=2048))


def test_mass_and_inertia_agree_with_the_polygon_formulas():
    scenes = d.sample_scenes(100)
    body = d._upper_block(scenes, ballast=False)
    centroids, inertias = zip(*(centroid_and_inertia(outline(scene)) for scene in scenes))
    assert body.position == pytest.approx(centroids)
    assert body.inertia == pytest.approx(inertias)


def test_free_fall_follows_half_g_t_squared():
    poses = d.simulate(d.sample_scenes(4, ranges={"lift": 20}))
    t = np.maximum(np.arange(20) - 3, 0) * 0.07
    fallen = poses[:, :1, 1] - poses[:, :, 1]
    eulers_error = 9.81 * t * (0.07 / d.SUBSTEPS) / 2
    assert (abs(fallen - 9.81 * t**2 / 2) <= eulers_error + 1e-9).all()
    assert np.ptp(poses[:, :, [0, 2]], axis=1).max() == 0


def test_a_block_that_just_misses_the_corner_falls_as_if_it_were_not_there():
    ranges = SQUARE | {"supported": 0, "lift": (0.05, 0.3)}
    near, far = (d.simulate(d.sample_scenes(20, 0, ranges | {"gap": gap})) for gap in (0.002, 1))
    assert np.allclose(near[:, :9, 1:], far[:, :9, 1:], atol=1e-6)  # y and angle, until it lands


@pytest.mark.parametrize("shape", [SQUARE, L])
def test_a_block_tips_exactly_when_its_centre_of_mass_is_past_the_edge(shape):
    scenes = d.sample_scenes(600, 1, shape | {"supported": (0.25, 0.75)})
    centres = np.array([centroid_and_inertia(outline(scene))[0] for scene in scenes])
    past = abs(centres.real) - scenes["lower_width"] / 2
    outward_tilt = -d.simulate(scenes)[:, :, 2] * np.sign(scenes["side"])[:, None]
    tipped = outward_tilt.max(axis=1) > 0.01

    clear = abs(past) > 0.002  # a thirtieth of a pixel
    assert (tipped == (past > 0))[clear].all()
    assert 100 < tipped.sum() < 500


def test_with_ballast_a_block_tips_exactly_when_under_half_of_its_base_is_supported():
    scenes = d.sample_scenes(200, 1, L | {"supported": (0.3, 0.7)})
    tipped = abs(d.simulate(scenes, ballast=True)[:, :, 2]).max(axis=1) > 0.01
    clear = abs(scenes["supported"] - 0.5) > 0.003
    assert (tipped == (scenes["supported"] < 0.5))[clear].all()

    real, planted = (d.film(scenes, ballast=ballast).pick(slice(8)) for ballast in (False, True))
    assert torch.allclose(d.draw(real)[:, 0], d.draw(planted)[:, 0], atol=1e-4)  # it is hidden


@pytest.mark.parametrize("name", ["side", "facing", "l_shaped"])
@pytest.mark.parametrize("no", [0, False])
def test_zero_and_false_mean_no(name, no):
    given, wanted = (d.film(d.sample_scenes(2, 1, L | {name: value})) for value in (no, -1))
    assert all(map(torch.equal, given, wanted))


def test_a_block_starts_to_tip_like_a_pendulum_about_the_edge():
    scenes = d.sample_scenes(20, 2, SQUARE | {"supported": (0.44, 0.46)})
    side = scenes["base"]
    overhang = (0.5 - scenes["supported"]) * side
    acceleration = 9.81 * overhang / (side**2 / 6 + overhang**2 + side**2 / 4)
    expected = acceleration * 0.07**2 / 2 * (1 + 1 / d.SUBSTEPS)
    assert abs(d.simulate(scenes)[:, 4, 2]) == pytest.approx(expected, rel=0.03)


def test_a_sliding_block_slows_by_friction_times_gravity(monkeypatch):
    solve = d._solve
    steps = itertools.count()

    def shoved_at_the_release(body, *rest):
        if next(steps) == d.RELEASE * d.SUBSTEPS:
            body.velocity += 2
        solve(body, *rest)

    monkeypatch.setattr(d, "_solve", shoved_at_the_release)
    poses = d.simulate(d.sample_scenes(1, ranges=SQUARE | {"lower_width": 9, "supported": 9}))
    assert poses[0, -1, 0] - poses[0, 0, 0] == pytest.approx(2**2 / (2 * 0.7 * 9.81), rel=0.05)


def test_energy_never_rises(monkeypatch):
    solve = d._solve
    energies = []

    def watched(body, contacts, pushes, frictions, dt):
        solve(body, contacts, pushes, frictions, dt)
        kinetic = (abs(body.velocity) ** 2 + body.inertia * body.spin**2) / 2
        height = (body.position + body.velocity * dt).imag
        energies.append(kinetic + 9.81 * height)

    monkeypatch.setattr(d, "_solve", watched)
    d.simulate(d.validation_scenes(d.Config(val_size=500)))
    free = np.array(energies[d.RELEASE * d.SUBSTEPS :])
    assert np.diff(free, axis=0).max() < 1e-4
    assert (free[-1] - free[0]).min() < -5


def test_resting_blocks_do_not_drift_even_when_flush_with_their_support():
    flush = SQUARE | {"square": 0.8, "lower_width": 0.8, "supported": 1}
    scenes = np.concatenate([d.sample_scenes(200, 3, d.ON_TOP), d.sample_scenes(20, 3, flush)])
    assert np.ptp(d.simulate(scenes), axis=1).max() < 1e-6


def test_nothing_tunnels_in_thousands_of_scenes(world):
    corners = corners_over_time(world)
    assert corners.imag.min() > -0.01

    half_width = world["lower_width"][:, None, None] / 2
    top = world["lower_height"][:, None, None]
    for along in np.linspace(0, 1, 20):
        points = corners + along * (np.roll(corners, 1, axis=2) - corners)
        depth = np.minimum(half_width - abs(points.real), top - points.imag)
        assert depth.max() < 0.03  # half a pixel


def test_the_block_is_held_for_four_frames(world):
    poses = d.simulate(world)
    assert (poses[:, :4] == poses[:, :1]).all()
    assert (poses[:, 4] != poses[:, 0]).any()


# ==== 3. Rasterizer


def upper_coverage(scenes):
    """The share of each pixel under the upper block: a white block's picture minus a black's."""
    clips = d.film(scenes)
    white = d.draw(clips._replace(colours=torch.tensor([[[0.0] * 3, [1.0] * 3]])))
    black = d.draw(clips._replace(colours=torch.zeros(1, 2, 3)))
    return (white - black)[:, :, 0].numpy()


def test_the_drawn_area_is_the_true_area_at_every_angle():
    scenes = d.sample_scenes(16, 4, {"supported": (0.1, 0.3)})
    area = scenes["base"] * scenes["foot"] + scenes["column"] * (scenes["height"] - scenes["foot"])
    in_pixels = area * (16 * scenes["zoom"]) ** 2
    drawn = upper_coverage(scenes).sum(axis=(2, 3))
    assert drawn / in_pixels[:, None] == pytest.approx(1, abs=0.015)


def test_the_picture_agrees_with_supersampling_the_polygon():
    scenes = d.sample_scenes(3, 5, L | {"supported": (0.1, 0.3)})
    fine = (np.arange(64 * 6) + 0.5) / 6 - 32
    points = np.stack(np.meshgrid(fine, -fine), axis=2).reshape(-1, 2)
    for corners, drawn in zip(corners_in_the_picture(scenes)[:, 11], upper_coverage(scenes)[:, 11]):
        inside = Polygon(np.stack([corners.real, corners.imag], axis=1)).contains_points(points)
        truth = inside.reshape(64, 6, 64, 6).mean(axis=(1, 3))
        assert abs(drawn - truth).max() < 0.25
        assert ((drawn > 0.2) & (drawn < 0.8)).any()


def test_blocks_never_leave_the_picture_and_the_wall_is_gray(world):
    corners = corners_in_the_picture(world)
    assert max(abs(corners.real).max(), abs(corners.imag).max()) < 31
    top_row = d.draw(d.film(world[:16]))[..., 0, :]
    assert top_row.unique().tolist() == pytest.approx([0.9])


def test_the_floor_and_both_blocks_are_where_the_scene_says_in_its_colours():
    scenes = d.sample_scenes(20, 3, SQUARE | d.ON_TOP)
    for scene, picture in zip(scenes, d.draw(d.film(scenes))[:, 0]):
        aim = np.sign(scene["side"]) * 0.8 + scene["pan_x"] + 1j * (1.4 + scene["pan_y"])
        lower = colorsys.hsv_to_rgb(scene["hue"], 0.85, 0.8)
        upper = colorsys.hsv_to_rgb((scene["hue"] + scene["hue_step"]) % 1, 0.85, 0.8)
        points = {
            -0.2j: (0.7, 0.7, 0.7),
            np.sign(scene["side"]) * 2 + 0.2j: (0.9, 0.9, 0.9),
            0.2j: lower,
            (scene["lower_height"] - 0.15) * 1j: lower,
            centroid_and_inertia(outline(scene))[0]: upper,
        }
        for point, colour in points.items():
            seen = (point - aim) * 16 * scene["zoom"] * np.exp(1j * scene["roll"])
            pixel = picture[:, round(31.5 - seen.imag), round(31.5 + seen.real)]
            assert pixel.tolist() == pytest.approx(colour, abs=1e-5)


def test_whatever_the_sizes_the_block_that_is_simulated_is_the_one_that_is_drawn():
    odd = {"base": (0.5, 1), "foot": (0.2, 0.6), "column": (0.3, 1), "height": (0.15, 0.6)}
    scenes = d.sample_scenes(40, 1, L | d.FLOATING | odd | {"gap": 0.2})
    coverage = upper_coverage(scenes)[:, 0]
    rows, columns = np.array([scipy.ndimage.center_of_mass(each) for each in coverage]).T
    centres = d.film(scenes).poses[:, 0, :2]
    assert np.allclose(centres, np.stack([columns - 31.5, 31.5 - rows], axis=1), atol=0.1)

    slab = {"base": 1, "foot": 0.28, "column": 0.45, "height": 0.15, "side": 1, "facing": 1}
    assert d._really_falls(d.film(d.sample_scenes(1, 0, L | slab | {"supported": 0.45}))).all()


@pytest.mark.parametrize("index", [1, -1, np.int64(1), torch.tensor(1), slice(1, 2), [1]])
def test_picking_one_clip_draws_one_video(index, video):
    clips = d.film(d.sample_scenes(2, 7, d.FLOATING))
    assert torch.equal(d.draw(clips.pick(index)), video[1:])


def doors(model):
    """Every public function that takes video, each made to return numbers."""

    def elbo(video):
        torch.manual_seed(0)
        return d.elbo(model, video)

    def imagine(video):
        imagined = model.imagine(video)
        return imagined / 255 if isinstance(imagined, np.ndarray) else as_uint8(imagined) / 255

    def evaluate(video):
        stimuli = {f"{rule}_{kind}": video for rule in d.RULES for kind in d.KINDS}
        return d.evaluate(lambda seen: seen.mean(axis=(2, 3, 4)), stimuli)["shape"]["surprise"]

    def show(video):
        return np.array(d.show({"": video}).axes[0].images[0].get_array())

    familiar = d.familiarity(d.film(d.sample_scenes(8)))
    return [model.surprise, model.encode, elbo, imagine, evaluate, show, familiar]


@torch.no_grad()
def test_every_door_gives_the_same_for_both_forms_of_video(model, video):
    pictures = as_uint8(video)
    floats = as_floats(pictures)
    for door in doors(model):
        wanted = np.asarray(door(pictures))
        for form in (floats, floats.double().numpy(), torch.tensor(pictures)):
            assert np.allclose(door(form), wanted, rtol=1e-3, atol=5e-3)
    assert model.surprise(video).shape == (2, 20)


def test_every_door_refuses_other_video_and_says_what_it_got(model, video):
    pictures = as_uint8(video)
    wrong = {
        r"float32 \(2, 20, 64, 64, 3\)": pictures.astype("float32") / 255,
        r"int64 \(2, 20, 64, 64, 3\)": pictures.astype("int64"),
        r"uint8 \(2, 20, 32, 32, 3\)": pictures[:, :, ::2, ::2],
        r"uint8 \(64, 64, 3\)": pictures[0, 0],
        "floats from .* to 229": video * 255,
        "floats from nan": video * math.nan,
        "floats from -0.38 to 0.4": video - 0.5,
        "floats from -0.76 to 0.8": video * 2 - 1,
        "list": list(pictures),
    }
    for door in [*doors(model), model.predict]:
        for got, form in wrong.items():
            with pytest.raises(d.UserError, match=f"must be uint8 .* or floats .*; got .*{got}"):
                door(form)


def test_noise_may_overshoot(model, video):
    noisy = video + 0.1 * torch.randn(video.shape, generator=torch.Generator().manual_seed(0))
    assert noisy.min() < -0.1 and noisy.max() > 1.2
    assert model.surprise(noisy).isfinite().all()


# ==== 4. Probes


def sees_only_motion(videos):
    change = np.diff(videos.astype(np.int16), axis=1, prepend=videos[:, :1])
    return np.abs(change).mean(axis=(2, 3, 4))


@pytest.mark.parametrize("name", d.RULES)
def test_the_simulator_drops_every_test_scene_and_holds_every_control(name):
    rule = d.RULES[name]
    test = d.sample_scenes(300, 6, rule.test)
    control = d.sample_scenes(300, 6, rule.test | rule.control)
    height = d.simulate(test)[:, :, 1]
    assert (height[:, 0] - height[:, -1]).min() > 0.3
    assert np.ptp(d.simulate(control), axis=1).max() < 1e-5


@pytest.mark.parametrize("name", d.RULES)
def test_a_probes_videos_differ_only_in_what_the_upper_block_does(name, stimuli):
    expected, violated, control = (stimuli[f"{name}_{kind}"] for kind in d.KINDS)
    assert (expected.shape, expected.dtype) == ((8, 20, 64, 64, 3), np.uint8)
    assert (expected[:, :4] == violated[:, :4]).all()
    assert (violated == violated[:, :1]).all()
    assert (control == control[:, :1]).all()

    changed_pixels = (control != violated).any(axis=4).sum(axis=(2, 3))
    assert 20 < changed_pixels.min() < changed_pixels.max() < 600  # two blocks' worth


@pytest.mark.parametrize(
    "rule, cause",
    [
        (d.Rule(4, SQUARE | {"supported": (0.55, 0.7)}, d.ON_TOP), r"does not fall .*\(4 of 4\)"),
        (d.Rule(4, d.FLOATING, {}), "does not stay in its control"),
        (d.Rule(4, {"lift": -0.3, "supported": 0.5}, d.ON_TOP), "starts inside something"),
        (d.Rule(4, d.FLOATING | {"lift": 5}, d.ON_TOP), "starts out of sight"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(rule, cause, monkeypatch):
    monkeypatch.setattr(d, "RULES", {"mine": rule})
    with pytest.raises(d.UserError, match=f"'mine'.*{cause}"):
        d.make_stimuli(4)


def test_an_observer_of_motion_can_fool_the_papers_test_but_not_the_control(stimuli):
    for scores in d.evaluate(sees_only_motion, stimuli).values():
        assert (scores["accuracy"], scores["control_accuracy"]) == (0, 0.5)
    for scores in d.evaluate(lambda videos: -sees_only_motion(videos), stimuli).values():
        assert (scores["accuracy"], scores["control_accuracy"]) == (1, 0.5)


def test_delta_kl_is_violated_minus_expected(stimuli):
    per_frame = itertools.cycle([1, 4, 9])  # expected, violated, control
    for scores in d.evaluate(lambda videos: np.full((8, 20), next(per_frame)), stimuli).values():
        assert scores["delta_kl"] == 16 * (4 - 1)
        assert (scores["accuracy"], scores["control_accuracy"]) == (1, 0)


def test_a_tie_counts_half(stimuli):
    for scores in d.evaluate(lambda videos: np.zeros((8, 20)), stimuli).values():
        assert (scores["accuracy"], scores["control_accuracy"]) == (0.5, 0.5)


def test_an_observer_may_reuse_its_answer_and_spoil_its_videos(stimuli):
    answer = np.zeros((8, 20))

    def untidy(videos):
        answer[:] = -sees_only_motion(videos)
        videos[:] = 0
        return answer

    for _ in range(2):
        assert d.evaluate(untidy, stimuli)["shape"]["accuracy"] == 1


def test_surprise_is_summed_from_the_release_on(stimuli):
    frame_numbers = torch.arange(20.0, requires_grad=True).expand(8, 20)
    results = d.evaluate(lambda videos: frame_numbers, stimuli)
    assert (results["shape"]["surprise"] == sum(range(4, 20))).all()


@pytest.mark.parametrize("answer", [np.zeros(8), np.zeros((8, 19)), np.full((8, 20), np.nan), None])
def test_a_faulty_observer_is_told_what_to_return(answer, stimuli):
    with pytest.raises(d.UserError, match=r"finite numbers.*\(8, 20\)"):
        d.evaluate(lambda videos: answer, stimuli)


# ==== 5. Model


def outputs_of(layer):
    """A list that will gather the layer's outputs, each read as a Normal distribution."""
    outputs = []

    def gather(layer, inputs, output):
        mean, spread = output.chunk(2, dim=1)
        outputs.append(Normal(mean, torch.log1p(spread.exp()) + 0.01))

    layer.register_forward_hook(gather)
    return outputs


def test_the_kl_agrees_with_torch_distributions():
    torch.manual_seed(0)
    q = torch.randn(50, 20), torch.rand(50, 20) + 0.1
    p = torch.randn(50, 20), torch.rand(50, 20) + 0.1
    truth = torch.distributions.kl_divergence(Normal(*q), Normal(*p)).sum(dim=1)
    assert torch.allclose(d.kl_divergence(q, p), truth, rtol=1e-5)


@torch.no_grad()
def test_surprise_is_the_kl_of_the_posterior_from_the_prior_and_not_the_reverse(model, video):
    model.prior[-1].bias[20:] += 2  # a wide prior, so that the two directions differ greatly
    priors, posteriors = outputs_of(model.prior), outputs_of(model.posterior)
    surprise = model.surprise(video)
    for t in range(20):
        truth = torch.distributions.kl_divergence(posteriors[t], priors[t]).sum(dim=1)
        assert torch.allclose(surprise[:, t], truth, rtol=1e-4)


@torch.no_grad()
def test_training_draws_the_code_from_the_posterior(model, video):
    posteriors = outputs_of(model.posterior)
    decoded = []
    model.decoder.register_forward_hook(lambda layer, inputs, output: decoded.append(inputs[0]))
    d.elbo(model, video)

    codes = decoded[0].reshape(2, 20, 220)[:, :, 200:]
    noise = torch.stack([(codes[:, t] - q.mean) / q.stddev for t, q in enumerate(posteriors)])
    assert scipy.stats.kstest(noise.flatten(), "norm").pvalue > 0.01


def test_the_prior_at_a_frame_does_not_depend_on_that_frame(model, video):
    other = video.clone()
    other[:, 9] = 0
    priors = outputs_of(model.prior)
    model.observe(model.encode(video))
    model.observe(model.encode(other))
    same = [torch.equal(a.mean, b.mean) for a, b in zip(priors[:20], priors[20:])]
    assert same == [True] * 10 + [False] * 10


@pytest.mark.parametrize("cut", ["inlet", "memory"])
def test_gradients_reach_back_through_time_by_either_path(cut, model, video):
    """With the way through s shut, they must come through h, and the other way round."""
    if cut == "inlet":
        model.inlet.register_forward_pre_hook(lambda layer, inputs: inputs[0].detach())
    else:
        model.gru.register_forward_pre_hook(lambda layer, inputs: (inputs[0], inputs[1].detach()))

    memories = []
    model.gru.register_forward_hook(lambda layer, inputs, output: memories.append(output))
    _, surprise = model.observe(model.encode(video[:, :4]))
    (reached,) = torch.autograd.grad(surprise[:, 3].sum(), memories[0], allow_unused=True)
    assert reached is not None and reached.abs().max() > 0


def test_the_posterior_heeds_both_the_memory_and_the_frame(model, video):
    features = model.encode(video[:1, :6])
    other_past, other_frame = features.clone(), features.clone()
    other_past[:, :5] *= -1
    other_frame[:, 5] *= -1
    code, *others = (model.observe(f)[0][0, 5, 200:] for f in (features, other_past, other_frame))
    assert all((code - other).abs().max() > 1e-4 for other in others)


@pytest.mark.parametrize("frame", range(4))
def test_predicting_watches_every_held_frame(frame, model, video):
    held, other = video[:, :4], video[:, :4].clone()
    other[:, frame] = 0
    assert not torch.equal(model.predict(held)[:, 4], model.predict(other)[:, 4])


@pytest.mark.parametrize(
    "frames", [[0], [19, 3], np.array([0]), np.array([3, 19]), torch.tensor([0]), range(2), 0, [-1]]
)
def test_only_the_frames_asked_for_are_imagined(frames, model, video):
    model.decoder[-1].weight.data *= 100  # so that the frames differ
    for imagine in (model.imagine, model.predict):
        wanted = imagine(video)[:, np.ravel(frames)]
        given = imagine(video, only_frames=frames)
        assert given.shape == wanted.shape and torch.allclose(given, wanted, atol=1e-4)


@pytest.mark.parametrize("frames", [[], [20], [1.5], [True, False], "last"])
def test_frames_that_do_not_exist_are_refused(frames, model, video):
    with pytest.raises(d.UserError, match="only_frames"):
        model.imagine(video, only_frames=frames)


class OwnCell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(d.WIDTH + d.H_SIZE, d.H_SIZE)

    def forward(self, x, h):
        return self.mix(torch.cat([x, h], dim=1)).tanh()


def test_a_model_with_a_students_layers_trains_and_is_measured(model, stimuli, few_questions):
    model.gru = OwnCell()
    model.encoder.append(torch.nn.BatchNorm1d(d.WIDTH))
    batches = []
    model.encoder[-1].register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))

    before = weights(model.gru)
    at_rest = d.film(d.sample_scenes(3, ranges=d.ON_TOP))  # each has only one distinct frame
    train_epoch(model, d.Config(train_size=3, batch_size=2), at_rest)
    assert batches == [40, 20]
    assert not torch.equal(weights(model.gru), before)

    assert np.isfinite(d.evaluate(model.surprise, stimuli)["shape"]["delta_kl"])
    assert d.ask(model.predict)["falls"].keys() == d.PROBLEMS.keys()


def test_imagining_is_blind_to_later_frames(model, video):
    later, earlier = video.clone(), video.clone()
    later[:, 2:] = 0
    earlier[:, 1] = 0
    assert torch.equal(model.imagine(video), model.imagine(later))
    assert not torch.equal(model.imagine(video)[:, 2:], model.imagine(earlier)[:, 2:])


def test_imagining_feeds_each_guess_back_in(model, video):
    priors, posteriors = outputs_of(model.prior), outputs_of(model.posterior)
    fed = []
    model.inlet.register_forward_hook(lambda layer, inputs, output: fed.append(inputs[0]))
    model.imagine(video, watched=2)
    assert torch.equal(fed[2], posteriors[1].mean)  # it goes on from the last frame watched
    for t in range(2, 19):
        assert torch.equal(fed[t + 1], priors[t].mean)


@pytest.mark.parametrize("given, returned", [(1, 20), (4, 20), (20, 20), (30, 30)])
def test_an_imagined_video_is_as_long_as_the_one_given_or_a_whole_clip(given, returned, model):
    assert model.imagine(torch.rand(1, given, 3, 64, 64)).shape == (1, returned, 3, 64, 64)


def test_skipping_repeated_frames_does_not_change_the_surprise(model, stimuli):
    videos = np.concatenate([stimuli["shape_expected"][:2], stimuli["shape_violated"][:2]])
    features = model.encoder(as_floats(videos).flatten(0, 1)).unflatten(0, (4, 20))
    _, the_long_way = model.observe(features)
    assert torch.allclose(model.surprise(videos), the_long_way, rtol=1e-3)
    assert torch.equal(model.surprise(videos), model.surprise(videos))


def add_dropout_and_batch_norm(patch):
    """A student's edit: two layers that act otherwise in training than in evaluation."""
    encoder = d._small_encoder
    layers = lambda: (encoder(), torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(d.WIDTH))  # noqa: E731
    patch.setattr(d, "_small_encoder", lambda: torch.nn.Sequential(*layers()))


@pytest.mark.parametrize("what", ["surprise", "imagine", "validate"])
def test_measuring_ignores_the_mode_and_leaves_the_network_as_it_was(what, video, monkeypatch):
    add_dropout_and_batch_norm(monkeypatch)
    model = d.RSSM()
    model.decoder.eval()
    held_out = d.film(d.sample_scenes(2, 7, d.FLOATING))

    def measure():
        if what == "validate":
            return torch.tensor(d._validate(model, held_out, d.Config()))
        return getattr(model, what)(video)

    modes = [layer.training for layer in model.modules()]
    state = {name: value.clone() for name, value in model.state_dict().items()}
    in_training = measure()
    assert [layer.training for layer in model.modules()] == modes
    assert all(map(torch.equal, state.values(), model.state_dict().values()))
    model.eval()
    assert torch.equal(measure(), in_training)


@pytest.mark.parametrize("axis", [0, 1])
def test_one_patch_paints_the_half_of_the_picture_that_its_edge_marks(axis):
    patches = torch.zeros(1, d.PATCHES, 15)
    patches[0, 1:, 2] = 100  # every pixel is outside these patches
    patches[0, 0, axis] = 100  # the first is where 100 x < 0, or 100 y
    patches[0, 0, 12] = 1  # and is red
    red, green, _ = d._paint(patches.flatten(1), torch.arange(4096)[None]).view(3, 64, 64)
    red = red.T if axis else red
    assert red[:, :32].min() > 0.98
    assert red[:, 32:].max() < 1e-3
    assert green.abs().max() == 0


# ==== 6. Learning


def train_epoch(model, config, clips, epoch=1):
    return d.train_epoch(model, d.make_optimizer(model, config), clips, config, 0, epoch)


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@torch.no_grad()
@pytest.mark.parametrize("variance, beta, free_nats", [(1, 1, 0), (2, 3, 0), (1, 2, 100)])
def test_the_elbo_is_equation_one(variance, beta, free_nats, model, video):
    torch.manual_seed(1)
    beliefs, kl = model.observe(model.encode(video), sample=True)
    frames = model.decode(beliefs.flatten(0, 1), torch.arange(4096).expand(40, -1)).view_as(video)
    pixels = Normal(frames.double(), variance**0.5)
    log_likelihood = pixels.log_prob(video) - pixels.log_prob(pixels.mean)  # without its constant
    charge = free_nats * 20 if free_nats else kl.sum(dim=1)  # no frame's KL comes near 100
    truth = log_likelihood.flatten(1).sum(dim=1) - beta * charge

    torch.manual_seed(1)
    config = d.Config(beta=beta, free_nats=free_nats, pixel_variance=variance, pixel_stride=1)
    assert torch.allclose(d.elbo(model, video, config).double(), truth, rtol=1e-4)


@torch.no_grad()
def test_free_nats_are_for_each_frame_and_not_for_the_sum(model, video, monkeypatch):
    kl = torch.tensor([10.0] * 5 + [0.0] * 15).expand(2, 20)
    monkeypatch.setattr(d, "kl_divergence", lambda q, p: kl)
    plain, freed = (
        d.elbo(model, video, d.Config(free_nats=nats), torch.Generator().manual_seed(0))
        for nats in (0, 2)
    )
    assert (plain - freed).tolist() == pytest.approx([15 * 2] * 2, abs=0.01)


def test_each_held_frame_gets_its_own_gradient(model, video):
    def gradients(video):
        video = video.clone().requires_grad_()
        d.elbo(model, video, rng=torch.Generator().manual_seed(0)).sum().backward()
        return video.grad[:, :4]

    no_repeats = video + 1e-6 * torch.arange(20).reshape(20, 1, 1, 1)
    assert (gradients(video) - gradients(no_repeats)).norm() < 1e-3 * gradients(video).norm()


@torch.no_grad()
def test_scoring_a_sample_of_pixels_is_unbiased(model, video):
    sampled = np.mean([d.elbo(model, video, d.Config()).sum() for _ in range(30)])
    every_pixel = d.elbo(model, video, d.Config(pixel_stride=1)).sum()
    assert sampled == pytest.approx(every_pixel.item(), rel=0.01)


def test_a_large_batch_gives_the_gradient_of_all_its_clips(model, monkeypatch):
    # Without noise, and with no step taken, the gradient can be worked out a second way.
    monkeypatch.setattr(torch, "randn", lambda shape, **options: torch.zeros(shape))
    monkeypatch.setattr(torch, "randint", lambda _, shape, **options: torch.zeros(shape).long())
    monkeypatch.setattr(d.Muon, "step", lambda self: None)
    monkeypatch.setattr(d, "MAX_GRADIENT", math.inf)
    config = d.Config(train_size=24, batch_size=24)
    clips = d.film(d.sample_scenes(24))
    loss = train_epoch(model, config, clips)
    in_parts = gradient(model)

    model.zero_grad()
    whole = -d.elbo(model, d.draw(clips), config)
    whole.mean().backward()
    assert loss == pytest.approx(whole.mean().item(), rel=1e-4)
    assert (in_parts - gradient(model)).norm() < 1e-3 * in_parts.norm()


def test_each_epoch_and_seed_has_its_own_noise_and_each_step_its_own_gradient(model):
    def gradient_of(seed, epoch):
        d.train_epoch(model, standstill, clips, config, seed, epoch)
        return gradient(model)

    standstill = torch.optim.SGD(model.parameters(), lr=0)
    clips = d.film(d.sample_scenes(1))
    config = d.Config(train_size=1, batch_size=1)
    first = gradient_of(0, 1)
    assert not torch.equal(gradient_of(0, 2), first)
    assert not torch.equal(gradient_of(1, 1), first)
    assert torch.equal(gradient_of(0, 1), first)


def test_the_centred_recipe_makes_the_wall_0_and_shortens_adams_memory(video):
    model = d.make_model(d.PRESETS["adam"], device="cpu")
    inputs = []
    model.encoder.register_forward_pre_hook(lambda layer, given: inputs.append(given[0]))
    model.encode(video)
    assert inputs[0][:, :, 0].abs().max() < 1e-6 and inputs[0].min() < -3

    betas = [
        d.make_optimizer(model, d.PRESETS[name]).defaults["betas"] for name in ("adam", "paper")
    ]
    assert betas == [(0.9, 0.95), (0.9, 0.999)]


def test_a_huge_gradient_is_cut_down_to_size(model):
    config = d.Config(train_size=2, batch_size=2, pixel_variance=1e-4)
    train_epoch(model, config, d.film(d.sample_scenes(2)))
    assert gradient(model).double().norm().item() == pytest.approx(1000, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["muon", "adam", "sgd"])
def test_a_step_moves_every_weight_against_its_gradient_unless_it_is_frozen(model, optimizer):
    model.inlet.requires_grad_(False)
    before = [weight.clone() for weight in model.parameters()]
    config = d.Config(train_size=2, batch_size=2, free_nats=0, optimizer=optimizer)
    train_epoch(model, config, d.film(d.sample_scenes(2)))
    for old, weight in zip(before, model.parameters()):
        if weight.requires_grad:
            assert ((weight - old) * weight.grad).sum() < 0
        else:
            assert torch.equal(weight, old)


def test_sgd_steps_along_a_running_sum_of_its_gradients(model):
    optimizer = d.make_optimizer(model, d.Config(optimizer="sgd", lr=0.5))
    before = weights(model)
    for _ in range(2):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert torch.allclose(weights(model), before - 0.5 * (1 + 1.9), atol=1e-5)


def test_a_seed_decides_the_first_weights():
    first, again, other = (weights(d.make_model(TINY, seed, "cpu")) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_any_optimiser_trains_at_its_own_rate_times_the_ramp(model):
    config = d.Config(epochs=10, train_size=2, batch_size=2)
    rates = list(learning_rates(replace(config, lr=1), (0, 1, 2, 6, 10)))
    assert rates == pytest.approx([0, 0.5, 1, 0.5, 0])

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for epoch, share in ((1, 0.25), (2, 0.75)):  # of the way up, in the middle of the epoch
        before = weights(model)
        d.train_epoch(model, optimizer, d.film(d.sample_scenes(2)), config, epoch=epoch)
        assert torch.allclose(weights(model), before - share * 1e-4 * gradient(model), atol=1e-6)


@pytest.mark.parametrize("epoch", [0, 81, 1.5])
def test_an_epoch_off_the_ramp_is_refused(epoch, model):
    with pytest.raises(d.UserError, match="epoch must be 1 to 80"):
        train_epoch(model, d.Config(), d.film(d.sample_scenes(2)), epoch)


def test_a_network_learns_that_one_block_falls_and_another_stays():
    scenes = [d.sample_scenes(1, 0, SQUARE | place) for place in (d.FLOATING, d.ON_TOP)]
    clips = d.film(np.concatenate(scenes))
    video = d.draw(clips)
    config = replace(d.PRESETS["adam"], epochs=150, train_size=2, batch_size=2)
    model = d.make_model(config, device="cpu")
    adam = d.make_optimizer(model, config)
    for epoch in range(1, config.epochs + 1):
        d.train_epoch(model, adam, clips, config, 0, epoch)

    # From the held frames, it imagines each scene's own ending, and not its first frame again.
    falling, resting = model.predict(video[:, :4])[:, -1]
    assert (falling - video[0, -1]).norm() < 0.7 * (falling - video[0, 0]).norm()
    assert (resting - video[1, -1]).norm() < 0.7 * (resting - video[0, -1]).norm()


def note_the_clips_shown(patch):
    shown = []
    draw = d.draw

    def noted(clips):
        shown.extend(clips.room[:, 0, 0].tolist())  # no two clips have the same camera
        return draw(clips)

    patch.setattr(d, "draw", noted)
    return shown


def test_two_epochs_show_each_clip_of_their_pool_once(model, monkeypatch):
    config = d.Config(train_size=5, batch_size=2, pool=10)
    pool = d.film(d.training_scenes(config))
    shown = note_the_clips_shown(monkeypatch)
    train_epoch(model, config, pool, epoch=1)
    train_epoch(model, config, pool, epoch=2)
    assert sorted(shown) == sorted(pool.room[:, 0, 0].tolist())


def test_each_pass_over_the_same_clips_takes_them_in_a_new_order(model, monkeypatch):
    config, pool = d.Config(train_size=8, batch_size=8), d.film(d.sample_scenes(8))
    shown = note_the_clips_shown(monkeypatch)
    train_epoch(model, config, pool, epoch=1)
    train_epoch(model, config, pool, epoch=2)
    assert shown[:8] != shown[8:] and sorted(shown[:8]) == sorted(shown[8:])


def test_two_sets_of_clips_that_are_joined_are_met_mixed(model, monkeypatch):
    scenes = [d.sample_scenes(200, i, {"side": side}) for i, side in enumerate((1, -1))]
    shown = note_the_clips_shown(monkeypatch)
    train_epoch(model, d.Config(train_size=48), d.film(np.concatenate(scenes)))
    assert 0.3 < np.mean(np.array(shown) > 0) < 0.7


def test_a_rate_that_the_user_sets_between_epochs_is_the_one_used(model):
    config, clips = d.Config(train_size=2, batch_size=2), d.film(d.sample_scenes(2))
    optimizer = d.make_optimizer(model, config)
    d.train_epoch(model, optimizer, clips, config, epoch=1)
    for group in optimizer.param_groups:
        assert group["lr"] == config.lr and "initial_lr" not in group
        group["lr"] = 0

    before = weights(model)
    d.train_epoch(model, optimizer, clips, config, epoch=2)
    assert torch.equal(weights(model), before)


def test_with_no_schedule_a_torch_scheduler_has_its_way(model):
    config = d.Config(train_size=2, batch_size=2, schedule="none")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    for epoch, rate in ((1, 1e-4), (2, 5e-5)):
        before = weights(model)
        d.train_epoch(model, optimizer, d.film(d.sample_scenes(2)), config, epoch=epoch)
        assert torch.allclose(weights(model), before - rate * gradient(model), atol=1e-6)
        scheduler.step()


def test_a_layer_that_the_optimiser_does_not_know_is_named(model):
    config, clips = d.Config(train_size=2, batch_size=2), d.film(d.sample_scenes(2))
    optimizer = d.make_optimizer(model, config)
    model.encoder.append(torch.nn.LayerNorm(d.WIDTH))
    with pytest.warns(UserWarning, match=r"encoder.7.\w+ would never learn"):
        d.train_epoch(model, optimizer, clips, config)

    optimizer = d.make_optimizer(model, config)
    model.gru = OwnCell()
    with pytest.raises(d.UserError, match="gru.mix.weight would never learn"):
        d.train_epoch(model, optimizer, clips, config)


def test_the_seed_decides_a_students_dropout_too(monkeypatch):
    add_dropout_and_batch_norm(monkeypatch)
    config, trained = d.Config(train_size=2, batch_size=2), []
    for callers_seed in (1, 2):
        state = torch.manual_seed(callers_seed).get_state()
        model = d.make_model(config, device="cpu")
        train_epoch(model, config, d.film(d.sample_scenes(2)))
        trained.append(weights(model))
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*trained)


@pytest.mark.parametrize("loss", [1e8, math.inf, math.nan])
def test_an_epoch_that_diverges_is_an_error(loss, model, monkeypatch):
    elbo = d.elbo
    monkeypatch.setattr(d, "elbo", lambda *arguments: elbo(*arguments) - loss)
    with pytest.raises(d.UserError, match="diverged in epoch 1.*lower --lr"):
        train_epoch(model, d.Config(train_size=2, batch_size=2), d.film(d.sample_scenes(2)))


@pytest.fixture
def meta(monkeypatch):
    """A device that holds no data, but refuses to mix with the CPU's tensors, as a card does."""
    monkeypatch.setattr(d, "_checked_video", lambda video, **options: torch.as_tensor(video))
    return "meta"


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_loss_and_the_probes_keep_to_the_models_device(preset, meta, stimuli):
    config = d.PRESETS[preset]
    model = d.RSSM(config.networks).to(meta)
    video = d.draw(d.film(d.sample_scenes(2)).to(meta))
    assert d.elbo(model, video, config).is_meta
    assert model.surprise(stimuli["shape_expected"][:2]).is_meta
    assert model.imagine(video).is_meta


def test_the_papers_batch_fits_a_16_gb_card_even_in_float32(meta):
    model = d.RSSM("residual").to(meta)
    video = d.draw(d.film(d.sample_scenes(32), meta))
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(id(x), x), lambda x: x):
        d.elbo(model, video)
    assert 2e9 < sum(x.numel() * x.element_size() for x in kept.values()) < 10e9


# ==== 7. Regression


def test_the_regression_solves_the_normal_equations():
    surprise = planted([[5, 9, 13, 17]])
    rule = d.analyse(surprise)["rules"]["type"]
    y = (surprise[0, 1:, 1, :, 1] - surprise[0, 1:, 1, :, 0]).mean(axis=1)
    x = np.stack([np.ones(30), np.arange(1, 31)], axis=1)

    intercept, slope = np.linalg.solve(x.T @ x, x.T @ y)
    line = x @ [intercept, slope]
    covariance = np.linalg.inv(x.T @ x) * ((y - line) ** 2).sum() / 28
    stderr = covariance[1, 1] ** 0.5
    width = 2.048407 * np.sqrt(np.diag(x @ covariance @ x.T))  # t(28), from a table
    assert rule["intercept"] + rule["slope"] == pytest.approx([intercept, slope])
    assert rule["stderr"] == pytest.approx([stderr])
    assert rule["p"] == pytest.approx([2 * scipy.stats.t.sf(slope / stderr, 28)], rel=1e-6, abs=0)
    assert np.allclose(rule["band"][0], [line - width, line + width], atol=1e-5)


# ==== 8. Checks, speed and alternatives


@pytest.mark.parametrize("name", [setting.name for setting in fields(d.Config)])
def test_every_setting_refuses_nonsense_by_name(name):
    for value in (-1, math.nan, math.inf, 10**12, "many", None, True, []):
        with pytest.raises(d.UserError, match="--" + name.replace("_", "-")):
            d.Config(**{name: value})


def test_numpys_numbers_make_the_same_config():
    config = d.Config(seeds=np.arange(3), epochs=np.int64(10), beta=np.float32(2))
    plain = d.Config(seeds=(0, 1, 2), epochs=10, beta=2.0)
    assert json.dumps(asdict(config)) == json.dumps(asdict(plain))


def test_a_card_is_named_by_its_number_so_that_other_threads_use_the_same(monkeypatch):
    on_the_chosen_card = SimpleNamespace(item=lambda: 1, device=torch.device("cuda:1"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda size, device: on_the_chosen_card)
    assert d._checked_device(None) == d._checked_device("cuda") == "cuda:1"


@pytest.mark.parametrize("flushing", [False, True])
def test_the_callers_threads_and_denormals_are_put_back(flushing, two_threads):
    def flushes():
        return (torch.tensor(1e-30) * 1e-10).item() == 0

    with d.cpu_settings(d.PRESETS["paper"]):  # to put back the other tests' own
        possible = torch.set_flush_denormal(flushing)
        with d.cpu_settings(TINY):
            assert (torch.get_num_threads(), flushes()) == (1, possible)
        assert (torch.get_num_threads(), flushes()) == (2, flushing and possible)


def test_the_residual_networks_have_the_papers_layers():
    model = d.RSSM("residual").to("meta")
    shapes = []
    for block in model.modules():
        if isinstance(block, d._Residual):
            block.register_forward_hook(lambda layer, inputs, out: shapes.append(out.shape[1:3]))
    assert model.encoder(torch.zeros(1, 3, 64, 64, device="meta")).shape == (1, 512)
    assert model.decoder(torch.zeros(1, 220, device="meta")).shape == (1, 3, 64, 64)

    stages = [(64, 32), (128, 16), (128, 8), (256, 4), (256, 2)]  # channels, and pixels across
    assert shapes == [stage for stage in stages + stages[::-1] for _ in range(2)]


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muon_keeps_the_directions_and_evens_out_the_singular_values(shape):
    torch.manual_seed(0)
    u, _, vt = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    momentum = u @ torch.diag(torch.logspace(0, -2, 20)) @ vt
    step = u.T @ d._evened_out(momentum, mixed=False) @ vt.T / (0.2 * 50**0.5)
    assert torch.allclose(step, step.diag().diag(), atol=1e-3)
    assert 0.6 < step.diag().min() < step.diag().max() < 1.3


def test_muon_follows_nesterovs_momentum_for_matrices_and_is_adam_for_the_rest():
    torch.manual_seed(0)
    matrix, output, bias = torch.zeros(5, 8), torch.zeros(3, 4), torch.zeros(5)
    twins = [output.clone(), bias.clone()]
    muon = d.Muon([{"params": [matrix, bias]}, {"params": [output], "muon": False}], lr=0.1)
    adam = torch.optim.Adam(twins, lr=0.1, betas=(0.95, 0.95))

    momentum = 0
    for _ in range(3):
        matrix.grad = torch.randn(5, 8)
        for weight, twin in zip((output, bias), twins):
            weight.grad = twin.grad = torch.randn_like(weight)
        before = matrix.clone()
        muon.step()
        adam.step()

        momentum = 0.95 * momentum + matrix.grad
        direction = d._evened_out(matrix.grad + 0.95 * momentum, mixed=False)
        assert torch.allclose(matrix, before - 0.1 * direction, atol=1e-4)
    assert torch.allclose(output, twins[0], atol=1e-6) and torch.allclose(bias, twins[1], atol=1e-6)


# ==== Part II: the whole experiment


def test_the_experiments_text_runs_on_public_names_and_gives_the_command_lines_numbers(
    finished, few_questions
):
    notebook = {}
    exec("from dev_sgd import *\n" + inspect.getsource(d.experiment), notebook)
    assert notebook["experiment"] is not d.experiment

    saved = results_in(finished)
    results = notebook["experiment"](TINY, "cpu")
    assert results == {key: saved[key] for key in results}
    assert {"rules", "predictions", "familiarity", "config"} <= results.keys()


def test_sgd_after_stills_is_the_same_in_memory_and_stopped_in_a_folder(out, tmp_path):
    config = replace(TINY, optimizer="sgd", lr=1e-4, stills=1)
    run = d.Run(tmp_path / "sgd", config)
    d.train(run, "cpu", until=1)
    d.train(run, "cpu")
    assert run.losses(0)[1, 0] < d.Run(out).losses(0)[1, 0]  # at epoch 0 it has learned

    saved, results = d.report(run, device="cpu"), d.experiment(config, "cpu")
    assert saved["rules"]["type"]["delta_kl"] == results["rules"]["type"]["delta_kl"]


def test_the_experiment_takes_the_card_if_there_is_one(monkeypatch):
    def no_card(*sizes, device):
        raise RuntimeError("no driver")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_card)
    with pytest.raises(d.UserError, match="--device cuda .*no driver"):
        d.experiment(TINY)


# ==== 9. Familiarity


def test_familiarity_is_the_distance_to_the_25th_nearest_sketch_and_is_blind_to_time(video):
    seen = d.film(d.sample_scenes(12, 1))
    observer = d.familiarity(seen)

    def sketch(frame):
        colourfulness = np.ptp(frame.numpy(), axis=0)
        return colourfulness.reshape(16, 4, 16, 4).mean(axis=(1, 3))

    memory = d.draw(seen)[:, 1::4].flatten(0, 1)
    distances = sorted(np.sum((sketch(video[0, 9]) - sketch(frame)) ** 2) for frame in memory)
    assert distances[0] < 0.9 * distances[24] < distances[24] < distances[25]
    assert observer(video)[0, 9].item() == pytest.approx(distances[24], rel=1e-4)
    assert torch.allclose(observer(video.flip(1)), observer(video).flip(1), rtol=1e-3)


def test_familiarity_knows_both_of_two_sets_of_clips_that_were_joined(monkeypatch):
    monkeypatch.setattr(d, "_SAMPLE", 40)
    scenes = [d.sample_scenes(40, 0, d.ON_TOP | {"side": side}) for side in (1, -1)]
    observer = d.familiarity(d.film(np.concatenate(scenes)))
    first, second = (observer(d.draw(d.film(part[:8]))).mean() for part in scenes)
    assert 0.5 < first / second < 2


# ==== 10. Predictions

BABIES = {  # does the block fall in: contact, type, overlap, shape, resting, balanced, hovering?
    "stays": [0, 0, 0, 0, 0, 0, 0],
    "contact": [1, 0, 0, 0, 0, 0, 1],
    "type": [1, 1, 0, 0, 0, 0, 1],
    "overlap": [1, 1, 1, 0, 0, 1, 1],
    "shape": [1, 1, 1, 1, 0, 0, 1],
}
ANSWERS = BABIES | {"middle": [1, 1, 1, 1, 0, 0, 0]}


def question_scenes():
    filmed = []
    film = d.film
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(d, "film", lambda scenes: filmed.append(scenes) or film(scenes))
        d.make_questions()
    return filmed[0]


def oracle(scenes_to_clips):
    """A predictor that knows each scene by its first frame, and gives these clips' two ends."""
    scenes = question_scenes()
    starts, ends = (
        as_uint8(d.draw(clips._replace(poses=clips.poses[:, [0, -1]])))
        for clips in (d.film(scenes), scenes_to_clips(scenes))
    )
    known = {start[0].tobytes(): pair for start, pair in zip(starts, ends)}

    def predictor(held):
        assert (held.shape[1:], held.dtype) == ((4, 64, 64, 3), np.uint8)
        return np.stack([known[video[0].tobytes()] for video in held])

    return predictor


def planted_predictor(theory, way=0.9):
    """An oracle that goes by one theory's reasons, and drops a block this share of its way."""

    def imagined(scenes):
        clips = d.film(scenes)
        expects_fall = {
            "stays": np.zeros(len(scenes), dtype=bool),
            "contact": (scenes["gap"] > 0) | (scenes["lift"] > 0),
            "type": scenes["lift"] != 0,
            "overlap": (scenes["lift"] != 0) | (scenes["supported"] < 0.5),
            "middle": abs(d.simulate(scenes)[:, 0, 0]) > scenes["lower_width"] / 2,
            "shape": d._really_falls(clips).numpy(),
        }
        # It makes its own fall: sideways off the support, and down.
        drop = (clips.poses[:, 0, 1] - clips.poses[:, -1, 1]).numpy()
        drop = np.where(drop > 2, drop, 16 * scenes["lower_height"] * scenes["zoom"])
        sideways = np.where(scenes["supported"] >= 1, 0, 10 * np.sign(scenes["side"]))
        fall = np.stack([sideways, -way * drop, 0 * drop], axis=1)
        poses = clips.poses[:, [0] * 20]
        poses[:, 4:] += torch.tensor(fall * expects_fall[theory][:, None])[:, None]
        return clips._replace(poses=poses)

    return oracle(imagined)


def ask(ends):
    return d.ask(lambda held: whole_videos(ends(held)))


def whole_videos(ends):
    """A first and a last frame, as 4 frames of the one and 16 of the other."""
    return ends[:, [0] * 4 + [1] * 16]


@pytest.mark.parametrize("blur", [0, 2])
@pytest.mark.parametrize("theory", ANSWERS)
def test_a_planted_theory_comes_out_as_planted(theory, blur):
    ends = planted_predictor(theory)

    def predictor(held):
        return whole_videos(scipy.ndimage.gaussian_filter(ends(held), blur, axes=(2, 3)))

    answer = d.ask(predictor)
    assert answer["theory"] == theory
    assert list(answer["falls"].values()) == pytest.approx(ANSWERS[theory], abs=0.1 if blur else 0)
    assert answer["draws_gap"] == 1


@pytest.mark.parametrize("share_drawn, seen", [(0, 0), (0.4, 0), (0.6, 1), (1, 1)])
def test_a_gap_that_is_not_seen_is_told_from_a_block_that_is_left_hanging(share_drawn, seen):
    def hangs(scenes):
        hovering = (scenes["lift"] > 0) & (scenes["supported"] >= 1)
        lowered = scenes.copy()
        lowered["lift"][hovering] *= share_drawn
        clips = d.film(lowered)
        clips.poses[hovering] = clips.poses[hovering, :1]
        return clips

    answer = ask(oracle(hangs))
    assert (answer["theory"], answer["falls"]["hovering"]) == ("middle", 0)
    assert answer["draws_gap"] == seen


def test_each_scenes_answer_is_given_in_the_order_of_the_questions():
    def only_to_the_right(scenes):
        clips = d.film(scenes)
        clips.poses[scenes["side"] < 0] = clips.poses[scenes["side"] < 0, :1]
        return clips

    answer = ask(oracle(only_to_the_right))
    assert list(answer["fell"]) == list(d.PROBLEMS)
    for name in ("contact", "shape", "hovering"):
        on_the_right = d.make_questions()[name].room[:, 0, 0] < 0  # the camera looks that way
        assert answer["fell"][name] == on_the_right.tolist()
        assert 0 < np.mean(answer["fell"][name]) == answer["falls"][name] < 1
    assert "fell" not in json.dumps(d.analyse(planted([[3, 6, 9, 12]]), [[answer] * 31]))


@pytest.mark.parametrize(
    "edit, cause",
    [
        (lambda patch: patch.setitem(d.THEORIES, "mine", ["contcat"]), "'mine'.*'contcat'"),
        (lambda patch: patch.setitem(d.THEORIES, "mine", "contact"), "'mine'"),
        (lambda patch: patch.delitem(d.PROBLEMS, "type"), "'type', which is not in PROBLEMS"),
        (lambda patch: patch.delitem(d.PROBLEMS, "hovering"), "'hovering', which is not in"),
        (lambda patch: patch.delitem(d.PROBLEMS, "resting"), "'resting', which is not in"),
        (lambda patch: patch.delitem(d.THEORIES, "type"), "STAGES has 'type'"),
        (lambda patch: patch.setitem(d.PROBLEMS, "late", d.ON_TOP), "'late' was not asked"),
        (lambda patch: patch.setitem(d.RULES, "a/b", d.RULES["type"]), "'a/b'.*slash"),
        (lambda patch: patch.setitem(d.RULES, "x", d.Rule("four", {}, {})), "'x': its months"),
    ],
)
def test_a_slip_in_the_tables_is_refused_by_name(edit, cause, model, few_questions, monkeypatch):
    questions, answers = d.make_questions(), [developer("shape")]
    for table in ("RULES", "PROBLEMS", "THEORIES"):  # copies, so that the order is put back too
        monkeypatch.setattr(d, table, dict(getattr(d, table)))
    edit(monkeypatch)
    with pytest.raises(d.UserError, match=cause):
        d.ask(model.predict, questions)
    with pytest.raises(d.UserError, match=cause):
        d.analyse(np.zeros((1, 31, len(d.RULES), 2, 3)), answers)


def test_a_predictors_own_error_is_not_lost(few_questions):
    calls = []

    def faulty(held, only_frames=None):
        calls.append(only_frames)
        raise TypeError("my own mistake")

    with pytest.raises(TypeError, match="my own mistake"):
        d.ask(faulty)
    assert calls == [[3, 19]]


def test_tipping_points_are_the_centres_of_mass_or_a_half_for_a_baby():
    simulator = ask(oracle(d.film))
    truth = {"square": 0.5, "outward L": 0.65, "inward L": 0.35}
    assert simulator["tipping_points"] == pytest.approx(truth, abs=0.04)
    assert list(simulator["falls"].values()) == list(simulator["truth"].values()) == BABIES["shape"]

    points = ask(planted_predictor("overlap"))["tipping_points"]
    assert list(points.values()) == pytest.approx([0.5] * 3, abs=0.015)


@pytest.mark.parametrize("name", ["shape", "balanced"])
def test_the_deciding_problems_lie_halfway_between_the_two_theories(name):
    scenes = d.sample_scenes(100, 0, d.PROBLEMS[name] | {"side": 1})
    centres = np.array([centroid_and_inertia(outline(scene))[0].real for scene in scenes])
    from_the_truth = centres - scenes["lower_width"] / 2
    from_overlap = (scenes["supported"] - 0.5) * scenes["base"]
    assert from_the_truth.mean() == pytest.approx(from_overlap.mean(), rel=0.15)
    assert min(abs(from_the_truth).min(), abs(from_overlap).min()) > 1 / 16  # a pixel


@pytest.mark.parametrize("way, read_as", [(1 / 3, "stays"), (0.45, "stays"), (0.55, "overlap")])
def test_long_and_short_falls_count_alike_at_half_of_their_way(way, read_as):
    assert list(ask(planted_predictor("overlap", way))["falls"].values()) == BABIES[read_as]


def test_the_mean_picture_holds_no_theory(world):
    mean = d.draw(d.film(world[:64])).mean(dim=0)
    answer = d.ask(lambda held: mean.expand(len(held), -1, -1, -1, -1))
    assert (answer["theory"], answer["draws_block"]) == (None, False)


def test_a_perfect_predictor_on_another_scale_is_refused():
    perfect = oracle(d.film)
    with pytest.raises(d.UserError, match="floats from 0 to 1.*got floats from -0.37"):
        d.ask(lambda held: as_floats(whole_videos(perfect(held))) - 0.5)


def test_a_problem_that_no_stage_speaks_of_is_reported_apart_with_its_truth(monkeypatch):
    monkeypatch.setitem(d.PROBLEMS, "drop", d.ON_TOP | {"lift": (0.4, 0.6), "supported": 0.9})

    def lets_it_hang(scenes):
        clips = d.film(scenes)
        dropped = (scenes["lift"] > 0) & (scenes["supported"] == 0.9)
        clips.poses[dropped] = clips.poses[dropped, :1]
        return clips

    wrong, right = ask(oracle(lets_it_hang)), ask(oracle(d.film))
    assert (wrong["falls"]["drop"], wrong["truth"]["drop"]) == (0, 1)
    assert wrong["theory"] == right["theory"] == "shape"

    results = d.analyse(planted([[3, 6, 9, 12]] * 2), [[wrong] * 31, [right] * 31])
    assert results["predictions"]["wrong_at_end"] == [["drop"], []]
    text = " ".join(d.summarise(results).split())
    assert "1 of 2 seeds get all 8 problems right" in text
    assert "'drop': 50% of those blocks are expected to fall, and 100% do" in text

    monkeypatch.setitem(d.THEORIES, "grown up", [*d.THEORIES["shape"], "drop"])
    assert [d._theory(each, 0.25) for each in (wrong, right)] == ["shape", "grown up"]


@pytest.mark.parametrize("picture", ["gray", "black", "noise", "vanishing"])
def test_a_predictor_that_draws_no_block_holds_no_theory(picture):
    def predictor(held):
        ends = np.full((len(held), 2, 64, 64, 3), 0 if picture == "black" else 128, np.uint8)
        if picture == "noise":
            ends = np.random.default_rng(0).integers(256, size=ends.shape, dtype=np.uint8)
        if picture == "vanishing":
            ends[:, 0] = held[:, 0]
            ends[:, 1] = 230  # the wall
        return whole_videos(ends)

    answer = d.ask(predictor)
    assert (answer["theory"], answer["draws_block"]) == (None, False)
    assert answer["tipping_points"]["square"] is None


def test_an_untrained_network_holds_no_theory(model):
    assert d.ask(model.predict)["draws_block"] is False


def test_a_predictor_must_return_whole_videos():
    with pytest.raises(d.UserError, match=r"(\d+) videos of 20 frames; got \1 of 4"):
        d.ask(lambda held: held)


@pytest.fixture
def few_questions(monkeypatch):
    ask_less(monkeypatch)


def ask_less(patch):
    patch.setattr(d, "_SCENES_PER_PROBLEM", 4)
    patch.setattr(d, "_SCENES_PER_SLIDE", 2)


def test_painting_only_the_frames_that_are_read_changes_nothing(model, few_questions, monkeypatch):
    read = []
    read_out = d._read_out

    def noted(ends, clips):
        read.append(ends.int())
        return read_out(ends, clips)

    monkeypatch.setattr(d, "_read_out", noted)
    model.decoder[-1].weight.data *= 100  # so that its patches have colour, and move
    assert d.ask(lambda held: model.predict(held)) == d.ask(model.predict)

    whole, ends = torch.cat(read).chunk(2)
    assert (whole - ends).abs().max() <= 1  # of 255
    assert (whole[:, 0] - whole[:, 1]).abs().max() > 3


def test_a_predictor_may_ignore_the_frames_that_are_wanted(few_questions):
    perfect = oracle(d.film)
    assert d.ask(lambda held, **ignored: whole_videos(perfect(held)))["theory"] == "shape"

    class Mine(d.RSSM):
        def imagine(self, video, watched=2):
            return whole_videos(perfect(video))

    assert d.ask(Mine().predict)["theory"] == "shape"
    with pytest.raises(d.UserError, match="of 20 frames; got 4 of 2"):
        d.ask(perfect)


# ==== 11. Learning to see


def test_stills_are_moments_of_the_clips_in_which_nothing_moves(model, monkeypatch):
    lessons = []
    monkeypatch.setattr(d, "train_epoch", lambda *arguments: lessons.append(arguments) or 0)
    clips = d.film(d.sample_scenes(50, 1, d.FLOATING))
    d.learn_to_see(model, clips, d.Config())
    assert lessons == []

    d.learn_to_see(model, clips, replace(d.PRESETS["sgd"], stills=2))
    assert [lesson[-1] for lesson in lessons] == [1, 2]
    _, optimizer, stills, *_ = lessons[0]
    assert isinstance(optimizer, d.Muon) and optimizer.defaults["lr"] == d.Config().lr
    assert stills.poses.shape == (50, 20, 3) and (stills.poses == stills.poses[:, :1]).all()
    moments = (stills.poses == clips.poses).all(dim=2)
    assert moments.any(dim=1).all()
    assert len(moments.int().argmax(dim=1).unique()) > 5


# ==== 12. Verdicts


def planted(onsets, control_onsets=None, sizes=(20, 20, 20, 20)):
    """Surprise over 30 epochs of observers, one a row of onsets, that gain each rule on cue."""
    surprise = np.random.default_rng(0).normal(50, 1, (len(onsets), 31, 4, 128, 3))
    epochs = np.arange(31)[:, None]
    for kind, starts in ((0, onsets), (2, control_onsets or onsets)):
        has_rule = epochs >= np.array(starts)[:, None]
        surprise[..., kind] -= (has_rule * np.array(sizes))[..., None]
    return surprise


def developer(*theories, error=0.0):
    """What `ask` would say over 31 epochs, of one who holds these theories for 5 epochs each."""
    answers = []
    for epoch in range(31):
        ideal = ANSWERS[theories[min(epoch // 5, len(theories) - 1)]]
        falls = {name: abs(share - error) for name, share in zip(d.PROBLEMS, ideal)}
        points = {"square": 0.5, "outward L": 0.6, "inward L": 0.4}
        answers.append({"falls": falls, "tipping_points": points, "draws_block": True})
    return answers


def test_an_onset_needs_three_passes_in_a_row():
    assert d._onset(np.array([0.9, 0.9, 0.5, 0.75, 0.8, 0.9, 0.1]), 0.75) == 3
    assert d._onset(np.array([0.5, 0.5, 0.5, 0.9, 0.9]), 0.75) is None


def test_an_onset_waits_for_both_tests_and_a_control_onset_for_one():
    rules = d.analyse(planted([[4, 8, 20, 24]], control_onsets=[[10, 14, 3, 6]]))["rules"]
    assert [rule["onset"][0] for rule in rules.values()] == [10, 14, 20, 24]
    assert [rule["control_onset"][0] for rule in rules.values()] == [10, 14, 3, 6]


def test_intervals_come_from_seeds_and_one_seed_gives_none():
    onsets = [[first, 9, 9, 9] for first in (2, 3, 4, 5, 9)]
    truth = scipy.stats.ttest_1samp([2, 3, 4, 5, 9], 0).confidence_interval()
    five = d.analyse(planted(onsets))["rules"]["contact"]
    one = d.analyse(planted(onsets[:1]))["rules"]["contact"]
    assert five["intervals"]["onset"] == pytest.approx(truth)
    assert one["intervals"]["slope"] == [None, None]


@pytest.mark.parametrize(
    "onsets, order, matches",
    [
        ([[16, 19, 22, 25]] * 5, "contact < type < overlap < shape", 5),
        ([[25, 22, 19, 16]] * 5, "shape < overlap < type < contact", 0),
        (list(itertools.permutations([16, 19, 22, 25])), "no order", 1),
    ],
)
def test_a_planted_order_comes_out_as_planted(onsets, order, matches):
    verdict = d.analyse(planted(onsets))["verdict"]
    for measure in d.MEASURES:
        assert verdict[measure]["order"] == order
        assert verdict[measure]["seeds_in_childrens_order"] == matches
    assert verdict["chance"] == 1 / 24


def test_ties_stay_ties():
    verdict = d.analyse(planted([[4, 4, 8, 12]] * 3))["verdict"]["onset"]
    assert verdict["order"] == "contact = type < overlap < shape"
    assert verdict["seeds_in_childrens_order"] == 0
    assert d.analyse(planted([[5, 5, 5, 5]]))["verdict"]["onset"]["order"] == "no order"


def test_slopes_can_show_the_childrens_order_when_the_onsets_are_its_reverse():
    verdict = d.analyse(planted([[14, 11, 8, 5]] * 2, sizes=(80, 40, 20, 10)))["verdict"]
    assert verdict["slope"]["order"] == "contact < type < overlap < shape"
    assert verdict["onset"]["order"] == "shape < overlap < type < contact"


def test_a_verdict_does_not_depend_on_the_units_of_surprise():
    surprise = planted([[16, 19, 22, 25]] * 2)
    assert d.analyse(surprise * 1e-6 - 3)["verdict"] == d.analyse(surprise)["verdict"]
    assert d.analyse(surprise)["verdict"]["learned"] == [True, True]


def test_an_observer_that_ends_without_the_rules_gets_no_ranking():
    fails_the_control = planted([[3, 6, 9, 12]], control_onsets=[[99] * 4])
    for surprise in (fails_the_control, np.zeros((1, 4, 4, 2, 3))):
        results = d.analyse(surprise)
        for measure in d.MEASURES:
            assert results["verdict"][measure]["order"] == "not learned"
        assert "gives no order" in d.summarise(results)


def test_a_rule_that_passed_once_and_fails_at_the_end_is_not_learned():
    surprise = planted([[3, 6, 9, 12]] * 2)
    surprise[1, -1, 2, :, 2] += 40  # one seed forgets the control of one rule
    results = d.analyse(surprise)
    assert results["rules"]["overlap"]["onset"] == [9, 9]
    assert results["rules"]["overlap"]["learned"] == results["verdict"]["learned"] == [True, False]


def test_a_rule_with_high_accuracy_but_negative_delta_kl_is_not_learned():
    surprise = planted([[3, 6, 9, 12]])
    surprise[0, -1, 0, 0, 0] = 1e4  # one expected video is a great surprise
    assert d.analyse(surprise)["rules"]["contact"]["learned"] == [False]


def test_the_summary_gives_the_interval_over_seeds_and_the_onsets():
    seeds = [planted([[onset, 9, 9, 99]], sizes=(size,) * 4) for onset, size in ((4, 20), (7, 60))]
    results = d.analyse(np.concatenate(seeds))
    low, high = scipy.stats.ttest_1samp(
        results["rules"]["contact"]["slope"], 0
    ).confidence_interval()
    _, contact, _, _, shape, _, note, *_ = d.summarise(results).splitlines()
    assert float(contact.split()[3]) == pytest.approx((high - low) / 2, rel=0.05)
    assert contact.endswith(" 4 7") and shape.endswith(" never never")
    assert "interval over seeds" in note
    assert "This is one seed" in d.summarise(d.analyse(seeds[0]))


def test_the_summary_has_each_accuracy_under_its_heading_and_explains_its_words():
    text = d.summarise(d.analyse(planted([[3, 99, 9, 29]], control_onsets=[[99, 6, 9, 29]])))
    headings, *rows = (line.split() for line in text.splitlines()[:5])
    contact, type_, _, shape = (dict(zip(headings, row)) for row in rows)
    assert float(contact["accuracy"]) == float(type_["control"]) == 1
    assert float(contact["control"]) < 0.7 and float(type_["accuracy"]) < 0.7

    assert (shape["accuracy"], shape["onsets"]) == ("1.00", "never")
    assert "first of 3 such epochs in a row" in " ".join(text.split())
    assert "nats a video per epoch" in " ".join(text.split())


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_constant_delta_kl_has_a_flat_line_and_no_nan(seeds):
    results = d.analyse(np.tile([1.0, 4.0, 1.0], (seeds, 5, 4, 2, 1)))
    rule = results["rules"]["type"]
    assert (rule["slope"][0], rule["stderr"][0], rule["p"][0]) == (0, 0, 1)
    assert "nan" not in d.summarise(results)


def test_the_summary_counts_the_order_among_the_seeds_that_learned():
    in_order = planted([[9] * 4], sizes=(40, 30, 20, 10))
    backwards = planted([[9] * 4], sizes=(10, 20, 30, 40))
    without_shape = planted([[9] * 4], sizes=(40, 30, 20, 0))
    surprise = np.concatenate([in_order, backwards, without_shape])
    text = " ".join(d.summarise(d.analyse(surprise)).split())
    assert "2 of 3 seeds learned every rule" in text
    assert "the children's order in 1 of those 2" in text


def test_a_gap_in_the_surprise_is_refused_with_its_place():
    surprise = planted([[3, 6, 9, 12]] * 2)
    surprise[1, 7, 2, 5, 0] = np.nan
    with pytest.raises(d.UserError, match="seed index 1, epoch 7, rule 'overlap', probe 5"):
        d.analyse(surprise)


@pytest.mark.parametrize("shape", [(31, 4, 8, 3), (1, 3, 4, 8, 3), (1, 31, 5, 8, 3), (0,), (3,)])
def test_surprise_of_another_shape_is_refused(shape):
    with pytest.raises(d.UserError, match=r"\[seed\]\[epoch\]"):
        d.analyse(np.zeros(shape))


def test_a_developer_with_a_babys_stages_is_told_from_those_without():
    baby = developer("stays", "contact", "type", "overlap", "shape")
    skipper = developer("stays", "shape")
    backwards = developer("stays", "overlap", "type", "contact", "shape")
    results = d.analyse(planted([[3, 6, 9, 12]] * 3), [baby, skipper, backwards])

    verdict = results["predictions"]["verdict"]
    assert verdict["seeds_in_childrens_order"] == 1
    assert verdict["first_held"][:2] == [list(BABIES), ["stays", "shape"]]
    assert verdict["snapshots"]["overlap"] == [5, 0, 5]

    text = " ".join(d.summarise(results).split())
    assert "1 of 3 seeds went through" in text
    assert "stays then shape (1 of 3)" in text


def test_a_rival_theory_is_no_stage_of_a_baby(monkeypatch):
    monkeypatch.setitem(d.THEORIES, "all fall", list(d.PROBLEMS))
    monkeypatch.setitem(ANSWERS, "all fall", [1] * 7)
    results = d.analyse(planted([[3, 6, 9, 12]]), [developer("all fall", *d.STAGES)])
    assert results["predictions"]["verdict"]["seeds_in_childrens_order"] == 1
    assert list(results["predictions"]["truth"].values()) == BABIES["shape"]

    steps = [label.get_text() for label in d.plot(results)["development"].axes[1].get_yticklabels()]
    assert steps == ["rival: middle", "rival: all fall", *BABIES]


def test_answers_to_six_problems_are_judged_on_those():
    answers = developer(*BABIES)
    for answer in answers:
        del answer["falls"]["hovering"]
    results = d.analyse(planted([[3, 6, 9, 12]]), [answers])
    assert results["predictions"]["verdict"]["first_held"] == [list(BABIES)]
    assert "get all 6 problems right" in " ".join(d.summarise(results).split())
    assert len(d.plot(results)["development"].axes[0].lines) == 6


def test_the_summary_says_in_words_where_each_seed_ends():
    seeds = [developer("middle"), developer("middle"), developer("shape")]
    seeds[1][-1]["falls"]["hovering"] = 0.5
    for gap, seed in zip((0.1, 0.8, 0.9), seeds):
        for answer in seed:
            answer["draws_gap"] = gap

    text = " ".join(d.summarise(d.analyse(planted([[3, 6, 9, 12]] * 3), seeds)).split())
    assert "middle, wrong about hovering (1 of 3)" in text
    assert "between theories, wrong about hovering (1 of 3)" in text
    assert "shape, wrong about nothing (1 of 3)" in text
    assert "expect 50% of the hovering blocks to fall, and draw 60% of them in mid-air" in text
    assert "Middle is a shortcut" in text


@pytest.mark.parametrize("sizes, says", [([4, 3, 2, 1], "That is the"), ([1, 3, 2, 4], "is not")])
def test_the_summary_says_what_familiarity_gives(sizes, says):
    familiar = {name: {"surprise": np.array([[0, size, 0]])} for name, size in zip(d.RULES, sizes)}
    results = d.analyse(planted([[3, 6, 9, 12]]), familiar=familiar)
    last_sentence = " ".join(d.summarise(results).split("\n\n")[-1].split())
    assert f"{says} " in last_sentence


# ==== 14. Run folder


@pytest.fixture
def out(finished, tmp_path, monkeypatch, few_questions):
    """A copy of that run to do things to. Figures are slow, so they become empty files."""

    def empty_pictures(results, run, stimuli):
        return {f"surprise_{name}.png": b"" for name in d.RULES} | {"development.png": b""}

    monkeypatch.setattr(d, "_picture_files", empty_pictures)
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def same_weights(a, b):
    a, b = (torch.load(path, weights_only=True)["model"] for path in (a, b))
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.fixture
def refused(capsys, tmp_path):
    """Checks that a command fails with one line that names the cause, and changes no file."""

    def check(cause, *arguments):
        before = contents(tmp_path)
        capsys.readouterr()
        try:
            status = cli(*arguments)
        except SystemExit as stop:
            status = stop.code
        (line,) = capsys.readouterr().err.splitlines()
        assert status == 2
        assert re.search(cause, line)
        assert contents(tmp_path) == before

    return check


def test_opening_a_run_simulates_nothing_and_builds_no_network(out, monkeypatch):
    monkeypatch.setattr(d, "simulate", None)
    monkeypatch.setattr(d, "RSSM", None)
    assert d.Run(out).config == d.Run(out, TINY).config == TINY


def test_a_missing_seed_or_epoch_is_answered_with_those_that_there_are(out):
    with pytest.raises(d.UserError, match=r"no seed 99; it has \[0\]"):
        d.Run(out).model(seed=99)
    with pytest.raises(d.UserError, match=r"no epoch 99; it has \[0, 1, 2, 3\]"):
        d.Run(out).model(0, epoch=99)


def test_a_tilde_is_the_home_folder(out, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(out)
    assert cli("stimuli", *FLAGS, "--out=~/runs/a") == 0
    d.report(d.Run("~/run"), copy_to="~/copy", device="cpu")
    assert (tmp_path / "runs/a/stimuli.npz").exists()
    assert (tmp_path / "copy/results.json").exists()


def test_a_full_disk_is_named_and_the_old_file_stays_whole(out, refused, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    refused("cannot write .*: No space", "report", "--out", out)


def test_a_folder_that_cannot_be_made_is_named(tmp_path, refused):
    (tmp_path / "a file").touch()
    refused("a file", *FLAGS, "--out", tmp_path / "a file" / "run")


def test_a_changed_setting_is_refused_by_name_with_the_way_out(out, refused):
    refused(r"--beta 1.0 \(not 2.0\).*new --out", *FLAGS, "--beta", 2, "--out", out)
    refused(r"--probes 2 \(not 9\)", "probe", "--probes", 9, "--out", out)


def test_a_run_whose_folder_has_taken_other_settings_does_not_train(tmp_path):
    first = d.Run(tmp_path, TINY)
    d.Run(tmp_path, replace(TINY, beta=2))
    with pytest.raises(d.UserError, match="--beta 2.0"):
        d.train(first, "cpu")


def test_snapshots_without_their_config_are_not_adopted(out, refused):
    (out / "config.json").unlink()
    refused("no .*config.json", *FLAGS, "--out", out)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_again_by_an_editor_still_opens(encoding, out):
    text = (out / "config.json").read_text().replace("\n", "\r\n")
    (out / "config.json").write_bytes(text.encode(encoding))
    assert d.Run(out).config == TINY


def test_a_newer_format_is_refused(out, refused):
    record = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(record | {"format": 5}))
    refused("format 5 is newer", "report", "--out", out)


@pytest.mark.parametrize("changes", [{}, {"epochs": 25}, {"probes": 8}])
def test_a_quick_folder_of_format_1_opens_by_the_call_that_made_it(changes, tmp_path):
    """.ci/compat.py makes the same kind of check on folders that the first release really wrote."""
    then = replace(d.PRESETS["quick"], **{"epochs": 20, "probes": 128} | changes)
    then = replace(then, stacks=0.8, hovering=0)
    record = asdict(then) | {"format": 1}
    del record["recipe"], record["stills"], record["hovering"]
    (tmp_path / "config.json").write_text(json.dumps(record))
    header = "seed,epoch,rule,pair,expected,violated,control"
    (tmp_path / "surprise.csv").write_text(f"{header}\n0,19,type,5,1.5,2.5,3.5\n")

    run = d.Run(tmp_path, replace(d.PRESETS["quick"], **changes))
    assert run.config == then
    assert run.surprise()[0][19, 1, 5].tolist() == [1.5, 2.5, 3.5]
    assert np.isfinite(run.surprise()[0]).sum() == 3


def old_folder(out, format, config):
    """An untrained folder as that format had it. .ci/compat.py has the releases write real ones."""
    record = asdict(replace(config, stacks=0.8)) | {"format": format}
    for name in ["hovering", "stills", "recipe"][: 4 - format]:
        del record[name]
    out.mkdir(exist_ok=True)
    (out / "config.json").write_text(json.dumps(record))
    return out


@pytest.mark.parametrize("format", [1, 2, 3])
def test_an_old_folder_goes_on_with_its_own_clips_in_their_order(format, tmp_path, monkeypatch):
    d.train(d.Run(old_folder(tmp_path, format, TINY)), "cpu", until=1)
    for path in tmp_path.glob("seed-0/*.pt"):
        saved = torch.load(path, weights_only=True)
        saved.get("settings", {}).pop("hovering", None)
        if format < 3:  # which kept Muon's momentum inside a fused Adam
            saved.pop("settings", None)
            for state in saved.get("state", {}).values():
                state["step"] = torch.tensor(float(state["step"]))
        torch.save(saved, path)

    shown = note_the_clips_shown(monkeypatch)
    monkeypatch.setattr(d, "_validate", lambda *arguments: 1.0)
    assert cli("train", *FLAGS, "--until", 2, "--out", tmp_path) == 0
    assert not list(tmp_path.glob("seed-0/replaced-*"))

    pool = d.film(d.training_scenes(replace(TINY, stacks=0.8, hovering=0)))
    assert sorted(shown) == sorted(pool.room[8:16, 0, 0].tolist())


def test_an_old_command_means_what_it_meant_but_a_new_flag_is_not_ignored(tmp_path, refused):
    old_folder(tmp_path, 3, replace(d.PRESETS["sgd"], epochs=192))
    config = d.Run(tmp_path, d.PRESETS["sgd"]).config
    assert (config.epochs, config.stacks, config.hovering) == (192, 0.8, 0)
    refused("--stacks 0.8", "probe", "--stacks", 0.7, "--out", tmp_path)


def test_finished_stills_are_neither_deleted_nor_repeated(tmp_path, refused, monkeypatch):
    command = ["train", *FLAGS, "--stills", 2, "--out"]
    assert cli(*command, tmp_path / "calm") == 0
    assert cli(*command, tmp_path / "run", "--until", 0) == 0
    refused("--probes 2", "stimuli", "--probes", 1, "--out", tmp_path / "run")
    refused("--beta 1", *command, tmp_path / "run", "--beta", 2)
    assert cli("stimuli", "--out", tmp_path / "run") == 0

    monkeypatch.setattr(d, "learn_to_see", None)
    with monkeypatch.context() as patch:
        patch.setattr(d, "train_epoch", lambda *arguments: 1 / 0)
        assert cli(*command, tmp_path / "run") == 2
    assert cli(*command, tmp_path / "run") == 0
    assert same_weights(*(tmp_path / name / "seed-0/epoch-003.pt" for name in ("calm", "run")))


def test_a_run_neither_moves_the_callers_random_numbers_nor_follows_its_folder(out, monkeypatch):
    monkeypatch.chdir(out.parent)
    run, state = d.Run("run"), torch.get_rng_state()
    monkeypatch.chdir(HERE)
    assert torch.equal(weights(run.model(0)), weights(d.Run(out).model(0, 3)))
    d.probe(run, "cpu")
    assert torch.equal(torch.get_rng_state(), state)


SPREADSHEETS = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "decimal commas": lambda text: text.replace(".", ",").encode(),
    "quoted decimal commas": lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text).encode(),
    "a row twice": lambda text: (text + "0,1,type,0,1,2,3\n").encode(),
    "a negative epoch": lambda text: text.replace("\n0,3,", "\n0,-1,").encode(),
    "no header": lambda text: text.partition("\n")[2].encode(),
    "nothing": lambda text: b"",
}


@pytest.mark.parametrize("how", SPREADSHEETS)
def test_a_table_that_could_be_misread_is_refused(how, out):
    (out / "surprise.csv").write_bytes(SPREADSHEETS[how]((out / "surprise.csv").read_text()))
    with pytest.raises(d.UserError, match="surprise.csv .*UTF-8.*decimal points.*semicolons"):
        d.Run(out).surprise()


def test_a_table_that_was_only_sorted_and_saved_again_is_the_same(out, finished):
    header, *rows = (out / "surprise.csv").read_text().replace(",", ", ").splitlines()
    text = "\r\n".join([header, *reversed(rows), ",,,,,,", ""])
    (out / "surprise.csv").write_bytes(text.encode("utf-8-sig"))
    assert np.array_equal(d.Run(out).surprise()[0], d.Run(finished).surprise()[0])


@pytest.mark.parametrize("command", ["train", "report"])
def test_a_file_that_has_changed_since_training_is_said_to_have(command, out, monkeypatch, capsys):
    assert cli(command, *FLAGS, "--out", out) == 0
    assert "has changed" not in capsys.readouterr().out

    monkeypatch.setattr(d, "_CODE", d._CODE + 1)
    assert cli(command, *FLAGS, "--out", out) == 0
    assert "dev_sgd.py has changed since training" in capsys.readouterr().out
    assert results_in(out)["older_than_code"] is (command == "report")


def test_a_run_that_stopped_in_epoch_1_starts_afresh_with_the_mended_code(out, tmp_path, finished):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(d, "_CODE", 0)
        patch.setattr(d, "PATCHES", 5)
        patch.setattr(d, "train_epoch", lambda *arguments: 1 / 0)
        assert cli(*FLAGS, "--out", tmp_path / "mended") == 2
    assert cli(*FLAGS, "--out", tmp_path / "mended") == 0
    assert results_in(tmp_path / "mended") == results_in(finished)


@pytest.mark.parametrize("optimizer", ["muon", "adam", "sgd"])
def test_an_optimiser_with_other_weights_is_refused(optimizer, tmp_path, refused, monkeypatch):
    command = ["train", *FLAGS, "--optimizer", optimizer, "--lr", 1e-4, "--out", tmp_path]
    assert cli(*command, "--until", 1) == 0

    def other_weights(model, config):
        made = make_optimizer(model, config)
        made.param_groups[-1]["params"].pop(0)
        return made

    make_optimizer = d.make_optimizer
    monkeypatch.setattr(d, "make_optimizer", other_weights)
    refused("optimiser's weights were edited.*new --out", *command)


def test_weights_that_no_longer_fit_the_model_are_named(out, refused, monkeypatch):
    monkeypatch.setattr(d, "WIDTH", 100)
    refused("model has been edited.*new --out", "report", "--out", out)


@pytest.mark.parametrize("command", ["train", "probe", "report"])
def test_a_cut_or_corrupted_snapshot_is_named(command, out, refused):
    path = out / "seed-0" / "epoch-001.pt"
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for damaged in (whole[: len(whole) // 2], flipped, b""):
        path.write_bytes(damaged)
        refused("epoch-001.pt is damaged: delete it", command, *FLAGS, "--out", out)


def test_a_deleted_snapshot_is_made_again_and_two_trainings_are_never_mixed(out, finished):
    (out / "seed-0" / "epoch-001.pt").unlink()
    assert cli("train", *FLAGS, "--until", 1, "--out", out) == 0
    assert d.Run(out).losses(0).shape == (2, 2)
    assert np.isnan(d.Run(out).surprise()[0]).all()
    (kept,) = out.glob("seed-0/replaced-*/epoch-003.pt")
    assert same_weights(kept, finished / "seed-0/epoch-003.pt")

    assert cli("train", *FLAGS, "--out", out) == 0
    assert same_weights(out / "seed-0/epoch-003.pt", kept)


@pytest.mark.parametrize("command", ["probe", "report"])
@pytest.mark.parametrize("missing", ["epoch-000.pt", "epoch-002.pt"])
def test_a_gap_among_the_snapshots_is_named(command, missing, out, refused):
    (out / "seed-0" / missing).unlink()
    refused(f"{missing} is missing", command, "--out", out)


def test_an_unfinished_report_never_replaces_a_finished_one(out, tmp_path):
    out = tmp_path / "longer"
    assert cli(*FLAGS, "--epochs", 4, "--out", out) == 0
    whole = d.report(d.Run(out), copy_to=tmp_path / "copy", device="cpu")
    (out / "seed-0" / "epoch-004.pt").unlink()
    d.report(d.Run(out), copy_to=tmp_path / "copy", device="cpu")
    assert results_in(out) == results_in(tmp_path / "copy") == whole
    assert results_in(out / "unfinished")["epochs"] == [0, 1, 2, 3]

    assert cli(*FLAGS, "--epochs", 4, "--out", out) == 0
    assert not (out / "unfinished").exists()


def test_a_report_of_some_seeds_never_replaces_that_of_all(out, refused):
    opened_before = d.Run(out)
    assert cli(*FLAGS, "--seeds", 0, 1, "--out", out) == 0
    whole = contents(out / "figures"), results_in(out)
    refused(r"no seed 9; it has \[0, 1\]", "report", "--seeds", 1, 9, "--out", out)

    assert cli("report", "--seeds", 1, "--out", out) == 0
    assert results_in(out / "unfinished")["seeds"] == [1]
    assert (contents(out / "figures"), results_in(out)) == whole

    d.report(opened_before, device="cpu")
    assert results_in(out) == whole[1]
    assert np.isfinite(d.Run(out).surprise()[1]).all()

    (out / "unfinished" / "notes.txt").write_text("mine")
    assert cli("report", "--out", out) == 0
    assert [path.name for path in (out / "unfinished").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("command", ["train", "report"])
@pytest.mark.parametrize("other", [{"beta": 2}, {"seeds": (1,)}])
def test_a_seed_from_another_run_is_refused(command, other, out, tmp_path, refused):
    elsewhere = d.Run(tmp_path / "elsewhere", replace(TINY, **other))
    d.train(elsewhere, "cpu")
    shutil.copytree(
        elsewhere.snapshots(*elsewhere.seeds)[0].parent, out / "seed-0", dirs_exist_ok=True
    )
    refused(
        "seed-0.epoch-000.pt is from another seed or other settings", command, *FLAGS, "--out", out
    )


@pytest.mark.parametrize("content", [{"weight": torch.ones(2)}, torch.ones(2), [1]])
def test_a_snapshot_from_another_program_is_named(content, out, refused):
    torch.save(content, out / "seed-0" / "epoch-002.pt")
    refused("epoch-002.pt was not written by dev_sgd", "report", "--out", out)


def test_a_refused_command_adds_no_seeds(out, refused, monkeypatch):
    command = [*FLAGS, "--seeds", 0, 7, "--out", out]
    refused("--beta", *command, "--beta", 2)
    with d._locked(out / "seed-0"):
        refused("another process", *command)
    with monkeypatch.context() as patch:
        patch.setitem(d.RULES, "mine", d.Rule(4, d.ON_TOP, d.ON_TOP))
        refused("rule 'mine'", *command)
    (out / "seed-0" / "epoch-001.pt").write_bytes(b"")
    refused("damaged", *command)


def test_a_file_named_like_a_seed_is_left_alone(tmp_path):
    d.Run(tmp_path, TINY)
    (tmp_path / "seed-notes.txt").write_text("mine")
    assert d.Run(tmp_path, replace(TINY, beta=2)).config.beta == 2
    assert (tmp_path / "seed-notes.txt").read_text() == "mine"


def test_a_snapshot_with_plainly_pickled_code_is_refused(out, refused, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"model": Trap()}, out / "seed-0" / "epoch-003.pt")
    refused("epoch-003.pt is damaged", "probe", "--out", out)
    assert not (tmp_path / "sprung").exists()


@needs_unix
def test_a_file_system_without_locks_works(tmp_path, monkeypatch):
    def no_locks(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    assert cli("train", *FLAGS, "--out", tmp_path) == 0
    assert (tmp_path / "seed-0" / "epoch-003.pt").exists()


# ==== 15. Train, probe, report


def start(*arguments, **options):
    command = [sys.executable, HERE / "dev_sgd.py", "--device", "cpu", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


@needs_unix
@pytest.mark.parametrize("how, status", [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_stopped_run_continues_to_the_same_weights(how, status, tmp_path, capsys):
    command = ["train", *FLAGS, "--epochs", 8, "--seeds", 0, 1, "--out"]
    stopped, calm = tmp_path / "stopped Ω", tmp_path / "calm"

    def heed_ctrl_c():  # a test runner in the background may have been told to ignore it
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with start(*command, stopped, preexec_fn=heed_ctrl_c) as process:
        while not (stopped / "seed-0" / "epoch-002.pt").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        second_trainer = cli(*command, stopped)
        process.send_signal(getattr(signal, how))
        process.send_signal(signal.SIGCONT)
        process.communicate()
    assert process.returncode == status
    assert second_trainer == 2
    assert "another process" in capsys.readouterr().err

    assert cli(*command, stopped) == 0
    assert "seed 0  epoch 1/8" not in capsys.readouterr().out
    assert cli(*command, calm, "--seeds", 1) == 0  # alone, where before it had company
    assert same_weights(stopped / "seed-1/epoch-008.pt", calm / "seed-1/epoch-008.pt")
    assert len(list((stopped / "seed-0").iterdir())) == 10  # nine snapshots and the lock


@pytest.mark.parametrize("stop_at", ["epoch-000.pt", "resume.pt", "epoch-002.pt", "epoch-003.pt"])
@pytest.mark.parametrize("written", [False, True])
def test_ctrl_c_around_any_write_loses_nothing(stop_at, written, tmp_path, finished, capsys):
    rename = Path.replace

    def interrupted(part, path):
        if written or path.name != stop_at:
            rename(part, path)
        if path.name == stop_at:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        assert cli("train", *FLAGS, "--out", tmp_path) == 130
    assert "same command" in capsys.readouterr().err
    assert cli("train", *FLAGS, "--out", tmp_path) == 0
    assert same_weights(tmp_path / "seed-0/epoch-003.pt", finished / "seed-0/epoch-003.pt")


def test_seeds_train_at_the_same_time_and_leave_nothing_behind(tmp_path, monkeypatch, two_threads):
    meeting = threading.Barrier(2, timeout=60)  # breaks unless both seeds are mid-step at once
    monkeypatch.setattr(d.Muon, "step", lambda self: meeting.wait())
    threads, random_state = threading.active_count(), torch.get_rng_state()
    d.train(d.Run(tmp_path, replace(TINY, seeds=(0, 1))), "cpu", until=1)
    assert torch.get_num_threads() == 2
    assert threading.active_count() == threads
    assert torch.equal(torch.get_rng_state(), random_state)


def test_one_seeds_error_stops_the_others_in_the_middle_of_an_epoch(tmp_path, monkeypatch):
    def endless_or_broken(model, optimizer, clips, config, seed, epoch):
        for _ in range(1000 * (1 - seed)):
            d.elbo(model, d.draw(clips.pick(0)), config)
        ended.append(seed)
        raise ZeroDivisionError

    ended = []
    monkeypatch.setattr(d, "train_epoch", endless_or_broken)
    with pytest.raises(ZeroDivisionError):
        d.train(d.Run(tmp_path, replace(TINY, seeds=(0, 1))), "cpu")
    assert ended == [1]


def card_is_full(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    "fault, says",
    [
        (lambda *arguments: torch.empty(10**15), "out of memory"),
        (lambda *arguments: np.empty(10**15), "out of memory"),
        (lambda *arguments: 1 / 0, r"ZeroDivisionError in train_epoch, line \d+"),
        (card_is_full, "out of memory.*--batch-size"),
    ],
)
def test_a_workers_error_is_one_line(fault, says, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(d, "elbo", fault)
    monkeypatch.setattr(d, "_validate", lambda *arguments: 1.0)
    assert cli("train", *FLAGS, "--out", tmp_path) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(says, line)


def test_long_work_shows_its_share_done_and_the_time_left(model, video, monkeypatch):
    lines = []
    heard = threading.Event()

    def say(line):
        lines.append(line)
        if "25%" in line:
            heard.set()

    def job(watch):
        watch(model)
        model.surprise(video)  # 2 clips of 8
        return heard.wait(timeout=60)

    clock = itertools.chain([0], itertools.repeat(30))
    monkeypatch.setattr(d, "time", SimpleNamespace(monotonic=clock.__next__))
    monkeypatch.setattr(d, "_PATIENCE", 0.01)
    monkeypatch.setattr(d, "_say", say)
    assert d._in_threads("working", [job], 8, TINY, "cpu") == [True]
    assert re.fullmatch("working ... 25%, 0:01:30 left", lines[-1])


def test_more_seeds_extend_a_run_and_a_deleted_one_is_left_out(out):
    rows = (out / "surprise.csv").read_text()
    kept = list(out.glob("seed-0/epoch-*"))
    times = [path.stat().st_mtime_ns for path in kept]
    assert cli(*FLAGS, "--seeds", 7, "--out", out) == 0
    assert [path.stat().st_mtime_ns for path in kept] == times
    assert (out / "surprise.csv").read_text().startswith(rows)
    assert results_in(out)["seeds"] == [0, 7]
    assert not same_weights(out / "seed-0/epoch-000.pt", out / "seed-7/epoch-000.pt")

    rows = (out / "surprise.csv").read_text()
    assert cli("probe", "--seeds", 7, "--out", out) == 0
    assert (out / "surprise.csv").read_text() == rows

    shutil.rmtree(out / "seed-7")
    assert cli("report", "--out", out) == 0
    part = results_in(out / "unfinished")
    assert (results_in(out)["seeds"], part["seeds"], part["left_out"]) == ([0, 7], [0], [7])
    assert cli(*FLAGS, "--out", out) == 0
    assert d.Run(out).seeds == results_in(out)["seeds"] == [0]


def test_an_unfinished_run_is_reported_as_far_as_it_goes(out, tmp_path, capsys):
    command = [*FLAGS, "--epochs", 5, "--out", tmp_path / "long"]
    assert cli(*command, "--until", 2) == 0
    assert "A report needs 3 epochs" in capsys.readouterr().out

    assert cli(*command, "--until", 3) == 0
    assert "Unfinished: this is up to epoch 3 of 5" in capsys.readouterr().out
    assert results_in(tmp_path / "long")["finished"] is False
    assert np.isnan(d.Run(tmp_path / "long").surprise()[0][4:]).all()

    assert cli(*command) == 0
    assert results_in(tmp_path / "long")["epochs"] == [0, 1, 2, 3, 4, 5]


def test_a_loss_that_is_not_finite_is_not_saved_and_the_advice_works(tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(d, "_evened_out", lambda momentum, mixed: momentum * math.nan)
        assert cli("train", *FLAGS, "--out", tmp_path) == 2
    assert re.search("diverged in epoch 1.*nan.*lower --lr", capsys.readouterr().err)
    assert [path.name for path in tmp_path.glob("seed-0/epoch-*")] == ["epoch-000.pt"]

    assert cli("train", *FLAGS, "--lr", 1e-4, "--out", tmp_path) == 0
    assert d.Run(tmp_path).config.lr == 1e-4


def test_a_run_that_diverges_ends_with_an_error_and_no_report(tmp_path, capsys):
    assert cli(*FLAGS, "--optimizer", "sgd", "--lr", 1, "--out", tmp_path) == 2
    assert re.search("seed 0 diverged.*lower --lr", capsys.readouterr().err)
    assert not (tmp_path / "results.json").exists()


def test_a_centred_network_is_loaded_as_one(tmp_path):
    run = d.Run(tmp_path, replace(TINY, optimizer="adam", recipe="centred"))
    d.train(run, "cpu", float32=True, until=1)
    held_out = d.film(d.validation_scenes(TINY))
    loss = d._validate(run.model(0), held_out, run.config)
    assert run.model(0).centred
    assert loss == pytest.approx(run.losses(0)[1, -1])


def test_a_report_does_not_need_the_table(out, finished):
    (out / "surprise.csv").write_bytes(b"\xff spoiled by a spreadsheet")
    with pytest.raises(d.UserError, match="cannot read .*surprise.csv"):
        d.Run(out).surprise()
    assert cli("report", "--out", out) == 0
    assert results_in(out) == results_in(finished)
    assert (out / "surprise.csv").read_bytes() == (finished / "surprise.csv").read_bytes()


@pytest.mark.parametrize("name", ["surprise.csv", "stimuli.npz", "development.png"])
def test_a_file_that_is_held_open_does_not_stop_the_report(name, out, monkeypatch, capsys):
    def held_open(part, path):
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied")
        rename(part, path)

    rename = Path.replace
    monkeypatch.setattr(Path, "replace", held_open)
    (out / "results.json").unlink()
    assert cli("report", "--out", out) == 0
    assert re.search(f"warning: cannot write .*{name}", capsys.readouterr().err)
    assert results_in(out)["finished"]


def test_a_report_deletes_no_picture_that_it_did_not_write(out, tmp_path):
    mine = [folder / "surprise_my_model.png" for folder in (out / "figures", tmp_path)]
    for path in mine:
        path.write_text("mine")
    d.report(d.Run(out), copy_to=tmp_path, device="cpu")
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_probing_measures_afresh_whatever_was_edited(out, monkeypatch):
    before = d.Run(out).surprise()[0]
    kl = d.kl_divergence
    monkeypatch.setattr(d, "kl_divergence", lambda q, p: 2 * kl(q, p))
    d.probe(d.Run(out), "cpu")
    assert np.allclose(d.Run(out).surprise()[0], 2 * before, atol=1e-5)


def test_a_small_pool_is_said_to_be_raised(tmp_path, capsys, monkeypatch):
    assert cli("train", *FLAGS, "--pool", 3, "--until", 0, "--out", tmp_path) == 0
    assert "--pool 3 is less than an epoch, and is raised" in capsys.readouterr().out

    unset = ["--train-size", 16385, "--until", 0, "--out", tmp_path / "unset"]
    monkeypatch.setattr(d, "train", lambda *arguments: None)
    assert cli("train", *FLAGS, *unset) == 0
    assert "pool" not in capsys.readouterr().out


def test_the_exports_hold_what_evaluate_gives(finished, few_questions):
    run = d.Run(finished)
    scores = d.evaluate(run.model(0, epoch=2).surprise, dict(np.load(finished / "stimuli.npz")))
    header, *rows = (finished / "surprise.csv").read_text().splitlines()
    (row,) = [row for row in rows if row.startswith("0,2,overlap,1,")]
    assert header == "seed,epoch,rule,pair,expected,violated,control"
    assert np.allclose(np.array(row.split(",")[4:], float), scores["overlap"]["surprise"][1])
    assert np.allclose(run.surprise()[0][2, 2], scores["overlap"]["surprise"])


def test_a_report_is_never_stale(out, finished, monkeypatch):
    shutil.copy(out / "seed-0/epoch-003.pt", out / "seed-0/epoch-001.pt")
    assert cli("report", "--out", out) == 0
    (curve,) = results_in(out)["rules"]["shape"]["delta_kl"]
    assert curve[1] == curve[3]

    monkeypatch.setitem(d.RULES, "shape", d.RULES["contact"])
    monkeypatch.setattr(d, "PASS", 0.9)
    assert cli("report", "--out", out) == 0
    scores = d.evaluate(d.Run(out).model(0).surprise, d.make_stimuli(2))
    (edited_curve,) = results_in(out)["rules"]["shape"]["delta_kl"]
    assert edited_curve[3] == pytest.approx(scores["shape"]["delta_kl"])
    assert edited_curve[3] != curve[3]
    exported = np.load(out / "stimuli.npz")["shape_expected"]
    assert np.array_equal(exported, d.make_stimuli(2)["shape_expected"])
    assert results_in(out)["thresholds"]["pass"] == 0.9


def test_a_fifth_rule_needs_no_new_training_and_leaves_no_trace(out, finished, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(d.RULES, "drop", d.Rule(4, d.ON_TOP | {"lift": (0.4, 0.6)}, d.ON_TOP))
        assert np.isnan(d.Run(out).surprise()[0]).any(axis=(0, 2, 3)).tolist() == [0, 0, 0, 0, 1]
        assert cli("report", "--out", out) == 0
    assert results_in(out)["verdict"]["chance"] == 1 / 120
    assert (out / "figures" / "surprise_drop.png").exists()

    assert cli("report", "--out", out) == 0
    assert results_in(out) == results_in(finished)
    assert not (out / "figures" / "surprise_drop.png").exists()


def test_probing_works_whatever_precision_the_user_has_set(out, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee", raising=False)
    assert cli("probe", "--out", out) == 0


@needs_cuda
@pytest.mark.parametrize("preset", ["default", "adam", "sgd", "paper"])
def test_on_cuda_every_preset_lowers_its_loss(preset):
    config = replace(d.PRESETS[preset], epochs=3, train_size=64, stills=1)
    model = d.make_model(config)
    clips = d.film(d.sample_scenes(64))
    before = d._validate(model, clips.to("cuda"), config)
    d.learn_to_see(model, clips, replace(config, stills=int(preset == "sgd")))
    for epoch in (1, 2, 3):
        train_epoch(model, config, clips, epoch)
    assert d._validate(model, clips.to("cuda"), config) < before


@needs_cuda
@pytest.mark.parametrize("first, second", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(first, second, out, tmp_path, stimuli):
    command = [*FLAGS, "--epochs", 4, "--out", tmp_path / "moved"]
    assert cli(*command, "--until", 3, "--device", first) == 0
    kept = contents(tmp_path / "moved" / "seed-0")
    del kept[tmp_path / "moved" / "seed-0" / "resume.pt"]
    assert cli(*command, "--device", second) == 0
    assert kept.items() < contents(tmp_path / "moved" / "seed-0").items()

    model = d.Run(tmp_path / "moved").model(0)
    on_cpu = model.surprise(stimuli["shape_expected"])
    on_gpu = model.cuda().surprise(stimuli["shape_expected"])
    assert torch.allclose(on_cpu, on_gpu.cpu(), rtol=0.02)


# ==== 16. Figures


def curves_by_label(ax):
    return {line.get_label().split(" (")[0]: np.array(line.get_ydata()) for line in ax.lines}


def test_each_curve_is_drawn_under_its_own_label():
    onsets, control_onsets = [4, 8, 20, 24], [10, 14, 3, 6]
    results = d.analyse(planted([onsets], [control_onsets]), [developer(*BABIES)])
    figures = d.plot(results)

    left, right = (curves_by_label(ax) for ax in figures["accuracy"].axes)
    assert [np.argmax(left[name] == 1) for name in d.RULES] == onsets
    assert [np.argmax(right[name] == 1) for name in d.RULES] == control_onsets
    assert "than control" in figures["accuracy"].axes[1].get_title()

    lines = curves_by_label(figures["delta_kl"].axes[0])
    for name, rule in results["rules"].items():
        assert np.diff(lines[name]) == pytest.approx(rule["slope"][0])

    falls, staircase, *key = figures["development"].axes
    assert staircase.lines[0].get_ydata()[:25:5] == pytest.approx([1, 2, 3, 4, 5])  # 0 is middle
    assert [ax.get_title() for ax in key if ax.images] == list(d.PROBLEMS)
    assert ["falls" in ax.get_xlabel() for ax in key] == BABIES["shape"]
    months = [re.findall(r"([\d.]+) months", ax.get_xlabel()) for ax in key]
    assert months == [["3"], ["5"], ["6.5"], ["12.5"], [], [], ["3"]]  # hovering comes with contact
    assert left["pass mark"][0] == right["pass mark"][0] == 0.75

    falls = curves_by_label(falls)
    assert [np.argmax(falls[name]) for name in d.PROBLEMS] == [5, 10, 15, 20, 0, 15, 5]
    points = curves_by_label(figures["tipping_points"].axes[0])
    assert (points["outward L"][0], points["inward L"][0]) == (0.6, 0.4)


def test_a_runs_figures_label_its_videos_and_losses_rightly(finished):
    run, results = d.Run(finished), results_in(finished)
    figures = d.plot(results, run)
    lines = curves_by_label(figures["surprise_type"].axes[0])
    for kind in d.KINDS:
        surprise = run.model(0).surprise(d.make_stimuli(2)[f"type_{kind}"])
        assert lines[kind] == pytest.approx(surprise[0, 3:].numpy(), rel=1e-3)
    losses = curves_by_label(figures["loss"].axes[0])
    assert losses["validation"] == pytest.approx(run.losses(0)[1])

    models = [run.model(0, epoch) for epoch in range(4)]
    assert d.plot(results, models=models).keys() == figures.keys()


class Observer:
    surprise = staticmethod(sees_only_motion)


class Imaginer(Observer):
    def __init__(self, epoch):
        self.epoch = epoch

    def predict(self, held):
        return np.full((len(held), 20, 64, 64, 3), self.epoch, np.uint8)


def test_models_of_ones_own_get_every_figure_that_they_allow():
    results = d.analyse(planted([[3, 6, 9, 12]]))
    wanted = {"delta_kl", "accuracy", "rules", *(f"surprise_{name}" for name in d.RULES)}
    assert d.plot(results, models=[Observer()] * 31).keys() == wanted

    figures = d.plot(results, models=[Imaginer(epoch) for epoch in range(31)])
    assert figures.keys() == wanted | {"imagination"}
    _, *imagined = figures["imagination"].videos
    assert [int(label.split()[-1]) for label, _ in imagined] == [v.max() for _, v in imagined]
    assert imagined[-1][0].endswith("epoch 30")

    with pytest.raises(d.UserError, match="need 31 models, one an epoch; got 30"):
        d.plot(results, models=[Observer()] * 30)


def test_a_comparison_has_a_column_for_each_run_over_the_clips_seen(finished):
    own = d.analyse(planted([[3, 6, 9, 12]]))
    figures = d.plot({"rules": own, "saved": finished / "results.json"})
    assert list(figures) == ["comparison"]

    own_top, saved_top, own_bottom, saved_bottom = figures["comparison"].axes[:4]
    assert (own_top.get_title(), saved_top.get_title()) == ("rules", "saved")
    assert curves_by_label(own_top)["type"] == pytest.approx(own["rules"]["type"]["delta_kl"][0])
    assert own_bottom.get_xlabel() == "epoch" and "clips" in saved_bottom.get_xlabel()
    assert saved_bottom.lines[0].get_xdata() * 1000 == pytest.approx([0, 8, 16, 24])
    assert list(curves_by_label(saved_bottom)) == list(d.PROBLEMS)

    with pytest.raises(d.UserError, match=r"need results.*got \[1, 2\]"):
        d.plot({"mine": [1, 2]})
    assert [text.get_text() for text in own_bottom.texts] == ["no predictions"]


def test_the_path_of_results_does_as_well_as_the_results(finished):
    path, results = finished / "results.json", results_in(finished)
    assert d.summarise(path) == d.summarise(str(path)) == d.summarise(results)
    assert d.plot(path).keys() == d.plot(results).keys()
    for wrong in (finished / "config.json", finished / "stimuli.npz", finished / "none", finished):
        with pytest.raises(d.UserError, match="results.json"):
            d.summarise(wrong)


def test_a_name_has_one_colour_in_a_comparison_of_runs_with_different_rules():
    full, fewer = (d.analyse(planted([[3, 6, 9, 12]]), [developer(*BABIES)]) for _ in range(2))
    del fewer["rules"]["contact"], fewer["predictions"]["falls"]["contact"]
    axes = d.plot({"fewer": fewer, "full": full})["comparison"].axes

    legend = axes[0].get_legend()
    promised = {
        text.get_text(): line.get_color() for text, line in zip(legend.texts, legend.get_lines())
    }
    assert promised.keys() == d.RULES.keys() and len(set(promised.values())) == 4
    key = {ax.get_title(): ax.title.get_color() for ax in axes[4:]}
    for ax, colours in zip(axes, (promised, promised, key, key)):
        named = [line for line in ax.lines if line.get_label() in colours]
        assert len(named) >= 3
        assert all(line.get_color() == colours[line.get_label()] for line in named)


def test_the_gaps_that_are_drawn_are_shown_behind_the_falls():
    answers = [answer | {"draws_gap": 0.4} for answer in developer("middle")]
    falls = d.plot(d.analyse(planted([[3, 6, 9, 12]]), [answers]))["development"].axes[0]
    (shaded,) = falls.collections
    assert shaded.get_paths()[0].vertices[:, 1].max() == 0.4


def test_an_early_plunge_does_not_flatten_a_comparison():
    plain, plunging = (d.analyse(planted([[3, 6, 9, 12]])) for _ in range(2))
    highest = max(max(rule["delta_kl"][0]) for rule in plain["rules"].values())
    plunging["rules"]["type"]["delta_kl"][0][0] = -100 * highest
    after_stills = plunging | {"config": asdict(d.PRESETS["sgd"])}

    runs = {"plain": plain, "after stills": after_stills, "no stills": plunging}
    whole, cut, uncut = d.plot(runs)["comparison"].axes[:3]
    assert cut.get_ylim() == pytest.approx((-highest, highest))
    assert whole.get_ylim()[1] > highest
    assert uncut.get_ylim()[0] < -100 * highest


def test_show_writes_no_gif_under_another_formats_name(video, tmp_path):
    with pytest.raises(d.UserError, match="must end in .gif.*film.mp4"):
        d.show({"a fall": video}, tmp_path / "film.mp4")
    assert not list(tmp_path.iterdir())


def test_what_show_returns_is_strips_that_play_and_that_it_can_save(video, tmp_path):
    figure = d.show({"a fall": video[:1], "short": video[1:, :1]}, tmp_path / "film.gif")
    assert [ax.get_ylabel() for ax in figure.axes] == ["a fall", "short"]
    assert figure._repr_png_().startswith(b"\x89PNG")

    saved = (tmp_path / "film.gif").read_bytes()
    assert base64.b64encode(saved).decode() in figure._repr_html_()
    assert saved.count(b"\x21\xf9\x04") > 5  # a GIF has such a header before each new frame
    assert imread(io.BytesIO(saved), format="gif").shape[:2] == (230, 340)


# ==== 17. Command line


def test_a_run_writes_its_folder_and_nothing_else(finished):
    pictures = {"development", "tipping_points", "rules", "delta_kl", "accuracy", "loss"}
    pictures |= {"animation", "imagination", *(f"surprise_{name}" for name in d.RULES)}
    assert {path.stem for path in (finished / "figures").iterdir()} == pictures
    assert [path.name for path in finished.parent.iterdir()] == ["run"]

    results = results_in(finished)
    assert (results["epochs"], results["seeds"], results["finished"]) == ([0, 1, 2, 3], [0], True)
    assert np.shape(results["predictions"]["falls"]["balanced"]) == (1, 4)
    assert np.shape(results["predictions"]["theory"]) == np.shape(results["val_loss"]) == (1, 4)
    assert set(results["familiarity"]["shape"]) == {"delta_kl", "accuracy", "control_accuracy"}


def test_a_whole_run_measures_each_snapshot_once(out, tmp_path, monkeypatch):
    asked = []
    ask = d.ask
    monkeypatch.setattr(d, "ask", lambda *arguments: asked.append(1) or ask(*arguments))
    assert cli(*FLAGS, "--out", tmp_path / "new") == 0
    assert len(asked) == 4


@pytest.mark.parametrize("written", ["results.json", "results_adam.json"])
def test_only_a_plain_run_writes_the_projects_figures(written, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(d.PRESETS, "default" if written == "results.json" else "adam", TINY)
    shutil.copytree(out, "runs/quick")
    assert cli("report", "--quick", "--out", out) == 0
    assert not Path("figures").exists()

    assert cli("report", "--quick") == 0
    assert [path.name for path in Path("figures").glob("*.json")] == [written]
    assert Path("figures/development.png").exists() == (written == "results.json")
    copied = json.loads(Path("figures", written).read_text())
    assert copied["val_loss"][0] == pytest.approx(results_in(out)["val_loss"][0], rel=5e-4)


@pytest.mark.parametrize(
    "flags",
    ["--epochs 2", "--epochs x", "--lr nan", "--lr 0", "--beta inf", "--probes 0", "--seeds 1 1"]
    + ["--seeds -1", "--batch-size 2000", "--device cuda:99", "--device meta", "--device abacus"]
    + [
        "--stacks 1.5",
        "--hovering 2",
        "--pixel-stride 3",
        "--preset huge",
        "--until -1",
        "--colour red",
    ],
)
def test_a_bad_flag_gets_one_line_that_names_it(flags, tmp_path, refused):
    refused(flags.split()[0], *flags.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_help_gives_each_settings_comment_limits_and_default(capsys):
    with pytest.raises(SystemExit):
        d.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--beta BETA weight of the KL term in the loss: (1e-06, 10000.0) [1.0]" in text
    for setting in fields(d.Config):
        assert re.search(rf"{setting.name.upper()}( \.\.\.\])? [\w\"]", text), setting.name


@pytest.mark.parametrize("command", ["probe", "report"])
def test_probing_or_reporting_before_training_says_to_train(command, tmp_path, refused):
    refused("run `train` first", command, "--out", tmp_path / "run")
    assert cli("stimuli", *FLAGS, "--out", tmp_path / "run") == 0
    refused("run `train` first", command, "--out", tmp_path / "run")


def test_a_visible_gpu_that_does_not_work_is_named_with_the_cause(tmp_path, monkeypatch, capsys):
    def broken(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nand more")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", broken)
    assert d.main([*FLAGS, "--out", str(tmp_path)]) == 2
    assert re.search("--device cuda .*no kernel image.*--device cpu", capsys.readouterr().err)


def test_ranks_share_out_the_seeds_and_the_cards(tmp_path, monkeypatch, capsys):
    cards = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(d, "_checked_device", lambda name: cards.append(name))
    monkeypatch.setattr(d, "train", lambda run, *rest: print(cards[-1], run.seeds))
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank in "0123":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert d.main(["train", *FLAGS, "--seeds", "5", "6", "7", "--out", str(tmp_path)]) == 0
    *busy, idle = capsys.readouterr().out.splitlines()
    assert busy[1::2] == ["cuda:0 [5]", "cuda:1 [6]", "cuda:0 [7]"]
    assert busy[2] == "RANK=1 of WORLD_SIZE=4 takes the seeds [6]"
    assert "RANK=3 has nothing to do" in idle


def test_a_rank_without_a_launcher_drops_no_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert cli("train", *FLAGS, "--seeds", 0, 1, "--until", 0, "--out", tmp_path) == 0
    assert len(list(tmp_path.glob("seed-*/epoch-000.pt"))) == 2


def test_a_console_that_lacks_a_letter_still_gets_its_message(tmp_path):
    console = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = start("report", "--out", tmp_path / "Ω", env=console)
    _, errors = process.communicate()
    assert process.returncode == 2
    assert b"run `train` first" in errors


def test_importing_has_no_side_effects(tmp_path):
    script = """if True:
        import sys, torch, matplotlib
        def state():
            settings = list(dict.items(matplotlib.rcParams))
            return torch.get_rng_state().tolist(), torch.get_num_threads(), settings
        before = state()
        import dev_sgd
        assert state() == before and "matplotlib.pyplot" not in sys.modules
    """
    env = os.environ | {"PYTHONPATH": str(HERE)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert (printed, list(tmp_path.iterdir())) == (b"", [])


def test_the_readmes_code_runs_as_printed(out, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(d.PRESETS, "quick", TINY)
    d.train(d.Run("runs/quick", replace(TINY, epochs=6)), "cpu")
    readme = (HERE / "README.md").read_text(encoding="utf-8")
    notebook = {}
    for snippet in re.findall(r"```python\n(.*?)```", readme, re.DOTALL):
        exec(snippet, notebook)

    assert Path("film.gif").read_bytes().startswith(b"GIF")
    assert (notebook["fooled"]["accuracy"], notebook["fooled"]["control_accuracy"]) == (1, 0.5)
    assert capsys.readouterr().out.count("Asked what happens next") == 6

    # Each planted world obeys exactly its theory.
    for theory in ("contact", "type", "overlap"):
        answer = ask(oracle(partial(notebook["plant"], theory)))
        assert list(answer["falls"].values()) == BABIES[theory]


def column_of_the_finding(results):
    """One run's cells in the README's table, by row, worked out afresh from its curves."""
    rules, predictions = list(results["rules"].values()), results["predictions"]
    theories, draws = predictions["theory"], np.array(predictions["draws_block"])

    def count(seeds):
        return f"{sum(seeds)} of {len(seeds)}"

    def rising(by_rule):
        return count((np.diff(np.array(by_rule, dtype=float), axis=0) > 0).all(axis=0))

    def onsets(curves):
        passes = (np.array(curves) >= 0.75) & draws
        streaks = passes[:, :-2] & passes[:, 1:-1] & passes[:, 2:]
        return np.where(streaks.any(axis=1), streaks.argmax(axis=1), np.inf)

    def median(epochs):
        return f"{np.median(epochs):g}".replace("inf", "never")

    cells = {}
    for name, rule in results["rules"].items():
        cells[f"Slope: {name}"] = f"{np.mean(rule['slope']):.2f}"
        if len(theories) > 1:
            low, high = scipy.stats.ttest_1samp(rule["slope"], 0).confidence_interval()
            cells[f"Slope: {name}"] += f" ± {(high - low) / 2:.2f}"

    falls = {name: onsets(predictions["falls"][name]) for name in d.RULES}
    hovering = onsets(predictions["falls"]["hovering"])
    last = (hovering > np.max(list(falls.values()), axis=0)) & (hovering < np.inf)
    between = {"contact", "type", "overlap"}

    cells |= {f"Onset: `{name}` falls": median(epochs) for name, epochs in falls.items()}
    return cells | {
        "Slopes in the babies' order": rising([-np.array(rule["slope"]) for rule in rules]),
        "Onsets in the babies' order": rising([rule["onset"] for rule in rules]),
        "Pass all four rules at the end": count(results["verdict"]["learned"]),
        "Onset: `hovering` falls": median(hovering),
        "Onset: the gap under it is drawn": median(onsets(predictions["draws_gap"])),
        "Get `hovering` last": count(last),
        "Ever hold *contact*, *type* or *overlap*": count(
            [bool(between & set(s)) for s in theories]
        ),
        "Ever hold the shortcut, *middle*": count(["middle" in seed for seed in theories]),
        "End with all seven right (*shape*)": count([seed[-1] == "shape" for seed in theories]),
    }


def test_the_readmes_table_recomputes_from_the_committed_results():
    readme = (HERE / "README.md").read_text(encoding="utf-8")
    table = re.search(r"^\| \| The paper .*?\n\n", readme, re.DOTALL | re.MULTILINE)[0]
    header, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.strip().splitlines())
    paths = re.findall(r"\((figures/.*?)\)", " ".join(header))
    assert len(paths) == 4

    for i, path in enumerate(paths):
        printed = {row[0]: row[i - 4] for row in rows if not row[0].startswith("**")}
        assert printed == column_of_the_finding(json.loads((HERE / path).read_bytes()))
