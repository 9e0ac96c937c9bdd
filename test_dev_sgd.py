"""The claims of dev_sgd.py, in the order of its sections.

Each is checked against something independent: a closed form, a second method or a planted answer.
Run them after your own edit. They bring their own settings and tables, so you may change yours.
The slower checks that only a maintainer needs are in .ci/.

Read these first. Each shows one way to know that a piece is right:

    test_free_fall_follows_half_g_t_squared                      a closed form
    test_energy_never_rises                                      a law that must always hold
    test_the_picture_agrees_with_supersampling_the_polygon       a second, slower method
    test_the_kl_is_the_integral_of_q_times_the_log_of_q_over_p   the definition, by brute force
    test_the_regression_solves_the_normal_equations              the textbook's algebra
    test_a_planted_theory_comes_out_as_planted                   an answer that we hid there
"""

import colorsys
import copy
import itertools
import json
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
from matplotlib.path import Path as Polygon
from torch import nn
from torch.distributions import Normal

import dev_sgd as d

SQUARE, L = {"l_shaped": -1}, {"l_shaped": 1}

SETTINGS = {
    "seeds": (0,),
    "epochs": 3,
    "train_size": 4,
    "pool": 64,
    "val_size": 2,
    "stacks": 0.7,
    "probes": 2,
    "networks": "small",
    "beta": 1.0,
    "free_nats": 1.0,
    "pixel_variance": 2.0,
    "pixel_stride": 32,
    "optimizer": "muon",
    "schedule": "ramp",
    "lr": 4e-3,
    "batch_size": 4,
    "recipe": "plain",
    "stills": 0,
    "hovering": 1 / 3,
}
TINY = replace(d.PRESETS["quick"], **SETTINGS)
ONE_STEP = replace(TINY, train_size=2, batch_size=2)

TALL_L = L | {"base": (1.05, 1.15), "foot": (0.18, 0.2), "column": (0.3, 0.4), "height": (0.9, 1.0)}
TEETERING = SQUARE | {"supported": (0.15, 0.3)}
LOW = {"lift": (-0.4, -0.35), "lower_height": (0.8, 0.85)}

RULES = {
    "contact": d.Rule(3, d.FLOATING, d.ON_TOP),
    "type": d.Rule(5, d.TOUCHING, d.ON_TOP),
    "overlap": d.Rule(6.5, TEETERING, {"supported": (0.7, 0.9)}),
    "shape": d.Rule(12.5, L | {"supported": 0.52, "facing": 1}, {"facing": -1}),
}
OTHER_SCENES = {"contact": LOW, "type": LOW, "overlap": {"supported": (0.1, 0.15)}, "shape": TALL_L}
PROBLEMS = {
    "contact": d.FLOATING,
    "type": d.TOUCHING,
    "overlap": TEETERING,
    "shape": TALL_L | {"supported": 0.6, "facing": 1},
    "resting": d.ON_TOP,
    "balanced": TALL_L | {"supported": 0.4, "facing": -1},
    "hovering": d.HOVERING,
}
ANSWERS = {  # by each theory, does the block fall in those seven problems?
    "stays": [0, 0, 0, 0, 0, 0, 0],
    "contact": [1, 0, 0, 0, 0, 0, 1],
    "type": [1, 1, 0, 0, 0, 0, 1],
    "overlap": [1, 1, 1, 0, 0, 1, 1],
    "shape": [1, 1, 1, 1, 0, 0, 1],
    "middle": [1, 1, 1, 1, 0, 0, 0],
}
THEORIES = {name: list(itertools.compress(PROBLEMS, falls)) for name, falls in ANSWERS.items()}


@pytest.fixture
def own_tables(monkeypatch):
    """For a test that asks for it: the tables above in place of the file's, until it ends."""
    monkeypatch.setattr(d, "RULES", RULES.copy())
    monkeypatch.setattr(d, "OTHER_SCENES", OTHER_SCENES.copy())
    monkeypatch.setattr(d, "PROBLEMS", PROBLEMS.copy())
    monkeypatch.setattr(d, "THEORIES", THEORIES.copy())
    monkeypatch.setattr(d, "STAGES", ("contact", "type", "overlap"))


@pytest.fixture
def on_earth(monkeypatch):
    """For a test that needs blocks to fall just as they do in the released file."""
    monkeypatch.setattr(d, "GRAVITY", 9.81)
    monkeypatch.setattr(d, "FRAME_TIME", 0.07)


def remembering(module):
    """Its `simulate`, but it works out the same scenes, under the same constants, only once."""
    simulate, seen = module.simulate, {}

    def remembered(scenes, *more, **named):
        constants = [value for value in vars(module).values() if isinstance(value, int | float)]
        key = scenes.tobytes(), repr([more, named, constants])
        if key not in seen:
            seen[key] = simulate(scenes, *more, **named)
        return copy.deepcopy(seen[key])

    return remembered


SIMULATE_ONCE = remembering(d)


def save_time(patch):
    patch.setattr(d, "simulate", SIMULATE_ONCE)
    patch.setattr(d, "_SCENES_PER_PROBLEM", 8)


@pytest.fixture
def quickly(monkeypatch):
    """For a test that asks for it: eight scenes a problem, and no scenes simulated twice."""
    save_time(monkeypatch)


@pytest.fixture(scope="module")
def stimuli():
    return d.make_stimuli(8, RULES)


@pytest.fixture
def model():
    return d.make_model(TINY, device="cpu").eval()  # so that a dropout layer is quiet


@pytest.fixture(scope="module")
def clips():
    return d.film(d.sample_scenes(2, 7, d.FLOATING))


@pytest.fixture
def video(clips):
    return d.draw(clips)


# ==== Part I: the settings, and the paper


@pytest.mark.parametrize("name", SETTINGS)
def test_every_setting_refuses_nonsense_by_name(name):
    for value in (-1, math.nan, 10**12):
        with pytest.raises(d.UserError, match="--" + name.replace("_", "-")):
            d.make_model(replace(TINY, **{name: value}), device="cpu")


@pytest.mark.parametrize("seeds", [range(2, 4), [2, 3], np.arange(2, 4)])
def test_seeds_may_be_listed_in_any_way(seeds):
    config = replace(TINY, seeds=seeds)
    assert config == replace(TINY, seeds=(2, 3))
    assert json.dumps(config.seeds) == "[2, 3]"


def test_replicate_gives_the_whole_experiments_slopes(quickly, monkeypatch):
    monkeypatch.setattr(d, "RULES", {"type": RULES["type"]})
    config = replace(TINY, seeds=range(4, 5), stills=1)
    results = d.experiment(config, "cpu")
    assert [d.replicate(config, 4, "cpu")["type"]] == results["rules"]["type"]["slope"]


# ==== 1. Scenes


def test_overriding_one_range_leaves_the_rest_of_the_scene_alone():
    plain = d.sample_scenes(50, 1)
    moved = d.sample_scenes(50, 1, {"gap": 0.25})
    assert [name for name in d.RANGES if (plain[name] != moved[name]).any()] == ["gap"]
    assert (moved["gap"] == 0.25).all()


@pytest.mark.parametrize("ranges", [{"gpa": 1}, {"gap": (2, 1)}, {"gap": math.nan}, {"foot": 0}])
def test_a_senseless_range_is_refused(ranges):
    with pytest.raises(d.UserError, match="'gpa'|'gap'|sizes"):
        d.film(d.sample_scenes(1, ranges=L | ranges))


@pytest.mark.parametrize(
    "settings, stacks, floating, hovering",
    [
        ({}, 0.7, 0.1, 0.1),
        ({"stacks": 1}, 1, 0, 0),
        ({"stacks": 0.8, "hovering": 0}, 0.8, 0.1, 0),
        ({"stacks": 0.1, "hovering": 1}, 0.1, 0, 0.9),
    ],
)
def test_the_training_mix_is_the_one_asked_for(settings, stacks, floating, hovering):
    config = replace(TINY, train_size=2000, **settings)
    scenes = d.training_scenes(config)
    assert np.mean(scenes["lift"] == 0) == pytest.approx(stacks)
    assert np.mean(scenes["gap"] > 0) == pytest.approx(floating)
    lifts = scenes["lift"][scenes["gap"] == 0]
    assert np.sum(lifts < 0) == 2000 * floating  # as many touch the side
    assert np.sum(lifts > 0) == 2000 * hovering
    assert np.mean(scenes["l_shaped"] > 0) == pytest.approx(0.5, abs=0.05)

    # Half of the stacks are close calls on purpose, and 0.4 in 1.1 of the others by chance.
    close_calls = np.mean(abs(scenes["supported"] - 0.5) < 0.2)
    assert close_calls == pytest.approx(stacks * (1 + 0.4 / 1.1) / 2, abs=0.03)
    held_out = d._everyday_scenes(99, config, d._VALIDATION)
    assert len(held_out) == 99 and not set(scenes["hue"]) & set(held_out["hue"])


def test_every_training_scene_is_its_own_and_any_stretch_of_them_has_the_whole_mix():
    scenes = d.training_scenes(replace(TINY, train_size=2000))
    assert len(set(scenes["lower_width"])) == 2000
    for part in np.split(scenes, 4):
        assert np.mean(part["lift"] == 0) == pytest.approx(0.7, abs=0.08)


def test_the_pool_holds_at_least_one_epoch_and_no_more_than_is_ever_shown():
    for pool, made in ((5, 20), (50, 50), (500, 3 * 20)):
        assert len(d.training_scenes(replace(TINY, pool=pool, train_size=20, epochs=3))) == made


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
    return d.training_scenes(replace(TINY, train_size=2048))


def test_mass_and_inertia_agree_with_the_polygon_formulas():
    scenes = d.sample_scenes(100)
    body = d._upper_block(scenes, ballast=False)
    centroids, inertias = zip(*(centroid_and_inertia(outline(scene)) for scene in scenes))
    assert body.position == pytest.approx(centroids)
    assert body.inertia == pytest.approx(inertias)


def test_the_effective_mass_is_the_impulse_that_adds_a_speed_of_one_at_that_point():
    body = d._upper_block(d.sample_scenes(100), ballast=False)  # at rest
    rng = np.random.default_rng(0)
    arm = rng.uniform(-1, 1, 100) + 1j * rng.uniform(-1, 1, 100)  # from the centre of mass
    direction = np.exp(1j * rng.uniform(0, 2 * math.pi, 100))

    line = body.line(body.position + arm, direction)
    body.receive(line.mass, line)
    velocity_there = body.velocity + body.spin * 1j * arm
    assert (velocity_there / direction).real == pytest.approx(1)


def test_free_fall_follows_half_g_t_squared():
    poses = d.simulate(d.sample_scenes(4, ranges={"lift": 20}))
    t = np.maximum(np.arange(d.FRAMES) + 1 - d.RELEASE, 0) * d.FRAME_TIME
    fallen = poses[:, :1, 1] - poses[:, :, 1]
    eulers_error = d.GRAVITY * t * (d.FRAME_TIME / d.SUBSTEPS) / 2
    assert (abs(fallen - d.GRAVITY * t**2 / 2) <= eulers_error + 1e-9).all()
    assert np.ptp(poses[:, :, [0, 2]], axis=1).max() == 0


@pytest.mark.parametrize("gap", [0, 0.002])
def test_a_block_with_nothing_under_it_falls_straight_past_the_corner(gap):
    scenes = d.sample_scenes(200, 0, {"supported": 0, "gap": gap})
    scenes["lift"][100:] = 0.2
    scenes["lift"][0] = 20  # this one is far from everything
    poses = d.simulate(scenes)[:, :9]  # until it lands
    free = poses[:1]
    assert np.allclose(poses - poses[:, :1], free - free[:, :1], atol=1e-6)


@pytest.mark.parametrize("shape", [SQUARE, L])
def test_a_block_tips_exactly_when_its_centre_of_mass_is_past_the_edge(shape):
    scenes = d.sample_scenes(600, 1, shape | {"supported": (0.25, 0.75)})
    centres = np.array([centroid_and_inertia(outline(scene))[0] for scene in scenes])
    past = abs(centres.real) - scenes["lower_width"] / 2
    outward_tilt = -d.simulate(scenes)[..., 2].T * np.sign(scenes["side"])
    tipped = outward_tilt.max(axis=0) > 0.01

    clear = abs(past) > 0.002  # a thirtieth of a pixel
    assert (tipped == (past > 0))[clear].all()
    assert 100 < tipped.sum() < 500


def test_with_ballast_a_block_tips_exactly_when_under_half_of_its_base_is_supported(quickly):
    scenes = d.sample_scenes(200, 1, L | {"supported": (0.3, 0.7)})
    tipped = abs(d.simulate(scenes, ballast=True)[..., 2]).max(axis=1) > 0.01
    clear = abs(scenes["supported"] - 0.5) > 0.003
    assert (tipped == (scenes["supported"] < 0.5))[clear].all()

    real = d.draw(d.film(scenes).frames([0]))
    planted = d.draw(d.film(scenes, ballast=True).frames([0]))
    assert torch.allclose(real, planted, atol=1e-4)  # the ballast is hidden


def test_a_block_starts_to_tip_like_a_pendulum_about_the_edge():
    scenes = d.sample_scenes(20, 2, SQUARE | {"supported": (0.44, 0.46)})
    side = scenes["base"]
    overhang = (0.5 - scenes["supported"]) * side
    acceleration = d.GRAVITY * overhang / (side**2 / 6 + overhang**2 + side**2 / 4)
    expected = acceleration * d.FRAME_TIME**2 / 2 * (1 + 1 / d.SUBSTEPS)
    assert abs(d.simulate(scenes)[:, 4, 2]) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("shove", [2, -2])
def test_a_sliding_block_slows_by_friction_times_gravity(shove, monkeypatch):
    solve = d._solve
    steps = itertools.count()

    def shoved_at_the_release(body, *rest):
        if next(steps) == d.RELEASE * d.SUBSTEPS:
            body.velocity += shove
        solve(body, *rest)

    monkeypatch.setattr(d, "_solve", shoved_at_the_release)
    poses = d.simulate(d.sample_scenes(1, ranges=SQUARE | {"lower_width": 9, "supported": 9}))
    slid = np.ptp(poses[0, :, 0])
    assert slid == pytest.approx(2**2 / (2 * d.FRICTION * d.GRAVITY), rel=0.05)


def test_energy_never_rises(monkeypatch):
    solve = d._solve
    energies = []

    def watched(body, contacts, pushes, frictions, dt):
        solve(body, contacts, pushes, frictions, dt)
        kinetic = (abs(body.velocity) ** 2 + body.inertia * body.spin**2) / 2
        height = (body.position + body.velocity * dt).imag
        energies.append(kinetic + d.GRAVITY * height)

    monkeypatch.setattr(d, "_solve", watched)
    d.simulate(d.training_scenes(replace(TINY, train_size=1024)))
    free = np.array(energies[d.RELEASE * d.SUBSTEPS :])
    assert np.diff(free, axis=0).max() < 1e-4
    assert (free[-1] - free[0]).min() < -d.GRAVITY / 2  # some have lost half a unit of height


def test_resting_blocks_do_not_drift_even_when_flush_with_their_support():
    flush = SQUARE | {"square": 0.8, "lower_width": 0.8, "supported": 1}
    scenes = np.concatenate([d.sample_scenes(200, 3, d.ON_TOP), d.sample_scenes(20, 3, flush)])
    assert np.ptp(d.simulate(scenes), axis=1).max() < 1e-6


def test_nothing_tunnels_in_thousands_of_scenes(world, quickly):
    corners = corners_over_time(world)
    assert corners.imag.min() > -0.01

    half_width = world["lower_width"][:, None, None] / 2
    top = world["lower_height"][:, None, None]
    for along in np.linspace(0, 1, 20):
        points = corners + along * (np.roll(corners, 1, axis=2) - corners)
        depth = np.minimum(half_width - abs(points.real), top - points.imag)
        assert depth.max() < 0.03  # half a pixel


# ==== 3. Rasterizer


def upper_coverage(clips):
    """The share of each pixel under the upper block: a white block's picture minus a black's."""
    white = d.draw(replace(clips, colours=torch.tensor([[[0.0] * 3, [1.0] * 3]])))
    black = d.draw(replace(clips, colours=torch.zeros(1, 2, 3)))
    return (white - black)[:, :, 0].numpy()


def test_the_drawn_area_is_the_true_area_at_every_angle(on_earth):
    scenes = d.sample_scenes(16, 4, {"supported": (0.1, 0.3)})
    area = scenes["base"] * scenes["foot"] + scenes["column"] * (scenes["height"] - scenes["foot"])
    in_pixels = area * (16 * scenes["zoom"]) ** 2
    drawn = upper_coverage(d.film(scenes)).sum(axis=(2, 3))
    assert drawn / in_pixels[:, None] == pytest.approx(1, abs=0.015)


def test_the_picture_agrees_with_supersampling_the_polygon(quickly):
    scenes = d.sample_scenes(3, 5, L | {"supported": (0.1, 0.3)})
    fine = (np.arange(64 * 6) + 0.5) / 6 - 32
    points = np.stack(np.meshgrid(fine, -fine), axis=2).reshape(-1, 2)
    coverage = upper_coverage(d.film(scenes))
    for corners, drawn in zip(corners_in_the_picture(scenes)[:, 11], coverage[:, 11]):
        inside = Polygon(np.stack([corners.real, corners.imag], axis=1)).contains_points(points)
        truth = inside.reshape(64, 6, 64, 6).mean(axis=(1, 3))
        assert abs(drawn - truth).max() < 0.25
        assert ((drawn > 0.2) & (drawn < 0.8)).any()


def test_blocks_never_leave_the_picture_and_the_wall_is_gray(world, quickly):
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
    scenes = d.sample_scenes(40, 1, L | d.FLOATING | odd | {"gap": 0.2, "facing": 0})
    clips = d.film(scenes).frames([0])
    coverage = upper_coverage(clips)[:, 0]
    rows, columns = np.array([scipy.ndimage.center_of_mass(each) for each in coverage]).T
    centres = clips.poses[:, 0, :2]
    assert np.allclose(centres, np.stack([columns - 31.5, 31.5 - rows], axis=1), atol=0.1)


def test_a_block_that_sinks_into_its_support_is_drawn_in_front_of_it():
    clip = d.film(d.sample_scenes(1, ranges=SQUARE | d.ON_TOP)).frames([0])
    clip.poses[..., 1] -= 12
    x, y, _ = clip.poses[0, 0].tolist()
    assert torch.allclose(
        d.draw(clip)[0, 0, :, round(31.5 - y), round(31.5 + x)], clip.colours[0, 1]
    )


def test_more_clips_than_fit_in_memory_are_refused_before_any_is_simulated(monkeypatch):
    monkeypatch.setattr(d, "simulate", lambda *_: pytest.fail("it began to simulate"))
    with pytest.raises(d.UserError, match="5,000,000 clips.*memory"):
        d.film(np.broadcast_to(d.sample_scenes(1), 5_000_000))


def test_a_video_in_any_other_form_is_refused(model, video):
    others = [video * 255, video - 0.5, video * math.nan, video[0], video.numpy()]
    others += [video.byte(), video[:0]]
    for use in (model.surprise, model.imagine, lambda other: d.show({"": other})):
        for other in others:
            with pytest.raises(d.UserError, match="0 to 1"):
                use(other)


@pytest.mark.parametrize("scale, found", [(255, "51 to 204"), (1 / 255, "0.000784 to 0.00314")])
def test_one_video_on_another_scale_is_refused_with_its_range(scale, found, model, video):
    video = video.clamp(0.2, 0.8)
    video[1] *= scale
    stimuli = {f"mine_{kind}": video for kind in d.KINDS}
    for use in (model.surprise, model.imagine, lambda _: d.evaluate(sees_only_motion, stimuli)):
        with pytest.raises(d.UserError, match=found):
            use(video)


# ==== 4. Probes


def sees_only_motion(videos):
    return videos.diff(dim=1, prepend=videos[:, :1]).abs().mean(dim=(2, 3, 4))


def test_every_rule_in_the_file_has_a_block_that_falls_and_two_that_stay():
    for key, clips in d.make_stimuli(32).items():
        sunk = clips.poses[:, 0, 1] - clips.poses[:, -1, 1]
        assert ((sunk > 1) == key.endswith("_expected")).all()


@pytest.mark.parametrize("name", RULES)
def test_a_probes_videos_differ_only_in_what_the_upper_block_does(name, stimuli):
    expected, violated, control = (d.draw(stimuli[f"{name}_{kind}"]) for kind in d.KINDS)
    assert torch.equal(expected[:, : d.RELEASE], violated[:, : d.RELEASE])
    assert not torch.equal(expected[:, d.RELEASE], violated[:, d.RELEASE])
    assert not sees_only_motion(violated).any() and not sees_only_motion(control).any()

    changed_pixels = ((control - violated).abs() > 0.01).any(dim=2).sum(dim=(2, 3))
    assert 20 < changed_pixels.min() < changed_pixels.max() < 600  # two blocks' worth


def test_each_rule_has_scenes_of_its_own_which_a_new_rule_leaves_alone(stimuli):
    more = d.make_stimuli(8, {"mine": RULES["contact"]} | RULES)
    assert all(torch.equal(more[key].poses, clips.poses) for key, clips in stimuli.items())
    assert not torch.equal(more["mine_expected"].colours, more["contact_expected"].colours)


@pytest.mark.parametrize(
    "test, control, cause", [(d.NEAR_EDGE, d.ON_TOP, "not fall"), (d.FLOATING, {}, "not stay")]
)
def test_a_rule_that_makes_no_sense_is_refused(test, control, cause):
    with pytest.raises(d.UserError, match=f"'mine'.*{cause}"):
        d.make_stimuli(8, {"mine": d.Rule(4, test, control)})


def test_one_control_that_tips_among_many_is_refused():
    nearly_safe = {"supported": (0.47, 0.9)}
    with pytest.raises(d.UserError, match="not stay"):
        d.make_stimuli(32, {"mine": d.Rule(4, TEETERING, nearly_safe)})


def test_an_observer_of_motion_can_fool_the_papers_test_but_not_the_control(stimuli):
    for scores in d.evaluate(sees_only_motion, stimuli).values():
        assert (scores["accuracy"], scores["control_accuracy"]) == (0, 0.5)
    for scores in d.evaluate(lambda videos: -sees_only_motion(videos), stimuli).values():
        assert (scores["accuracy"], scores["control_accuracy"]) == (1, 0.5)


def test_delta_kl_is_violated_minus_expected_from_the_release_on(stimuli):
    frame_numbers = np.tile(np.arange(d.FRAMES), (8, 1))
    factors = itertools.cycle([1, 4, 9])  # expected, violated, control
    for scores in d.evaluate(lambda videos: frame_numbers * next(factors), stimuli).values():
        assert scores["delta_kl"] == sum(range(d.RELEASE, d.FRAMES)) * (4 - 1)
        assert (scores["accuracy"], scores["control_accuracy"]) == (1, 0)


@pytest.mark.parametrize("seed", range(3))
def test_each_probe_is_compared_with_its_own_two_rivals_and_a_tie_counts_half(seed, quickly):
    planted = np.random.default_rng(seed).integers(5, size=(20, 3)) ** 2  # probes, and kinds
    answers = iter(planted.T.flatten())

    def observer(videos):
        return np.array([[0] * (d.FRAMES - 1) + [next(answers)] for _ in videos])

    (scores,) = d.evaluate(observer, d.make_stimuli(20, {"mine": RULES["type"]})).values()
    assert (scores["surprise"] == planted).all()
    assert scores["delta_kl"] == sum(v - e for e, v, _ in planted) / 20
    assert scores["accuracy"] == sum((v > e) + (v == e) / 2 for e, v, _ in planted) / 20
    assert scores["control_accuracy"] == sum((v > c) + (v == c) / 2 for _, v, c in planted) / 20


@pytest.mark.parametrize("answer", [np.zeros(8), np.zeros((8, 5)), np.full((8, d.FRAMES), np.nan)])
def test_a_faulty_observer_is_told_what_to_return(answer, stimuli):
    with pytest.raises(d.UserError, match=rf"finite.*\(8, {d.FRAMES}\)"):
        d.evaluate(lambda videos: answer, stimuli)


def test_an_event_may_be_of_any_length_but_a_misspelt_one_is_named(clips):
    short = {f"mine_{kind}": clips.frames(range(12)) for kind in d.KINDS}
    scores = d.evaluate(lambda videos: np.ones((2, 12)), short)
    assert (scores["mine"]["surprise"] == 12 - d.RELEASE).all()
    with pytest.raises(d.UserError, match="other_expect"):
        d.evaluate(sees_only_motion, short | {"other_expect": clips})


@pytest.mark.parametrize("length", [9, 30])
def test_videos_of_any_length_score_as_the_clips_that_they_show(length, model, stimuli):
    frames = [min(t, d.FRAMES - 1) for t in range(length)]
    triple = {f"mine_{kind}": stimuli[f"type_{kind}"].frames(frames) for kind in d.KINDS}
    videos = {key: d.draw(clips) for key, clips in triple.items()}
    drawn, given = (d.evaluate(model.surprise, each)["mine"] for each in (triple, videos))
    assert np.array_equal(drawn["surprise"], given["surprise"])

    by_hand = model.surprise(videos["mine_violated"])[:, d.RELEASE :].sum(dim=1)
    assert np.allclose(given["surprise"][:, 1], by_hand)


def test_an_observer_that_edits_what_it_sees_leaves_the_stimuli_as_they_were(video):
    def masks_half(videos):
        videos[..., 32:] = 0
        return sees_only_motion(videos)

    before = video.clone()
    d.evaluate(masks_half, {f"mine_{kind}": video for kind in d.KINDS})
    assert torch.equal(video, before)


def test_a_video_that_does_not_fit_its_triple_is_named(video):
    triple = {f"mine_{kind}": video for kind in d.KINDS}
    channels_last = video.permute(0, 1, 3, 4, 2)
    for wrong in (video * 255, video.numpy(), channels_last, video[:1], video[:, :12]):
        with pytest.raises(d.UserError, match="mine_control"):
            d.evaluate(sees_only_motion, triple | {"mine_control": wrong})

    with pytest.raises(d.UserError, match=f"above {d.RELEASE}"):  # no frame would be scored
        d.evaluate(sees_only_motion, dict.fromkeys(triple, video[:, : d.RELEASE]))


# ==== 5. Model


def outputs_of(layer):
    """A list that will gather the layer's outputs, each read as a Normal distribution."""
    outputs = []

    def gather(layer, inputs, output):
        mean, spread = output.chunk(2, dim=1)
        outputs.append(Normal(mean, torch.log1p(spread.exp()) + d.MIN_STD))

    layer.register_forward_hook(gather)
    return outputs


@pytest.mark.parametrize("seed", range(3))
def test_the_kl_is_the_integral_of_q_times_the_log_of_q_over_p(seed):
    torch.manual_seed(seed)
    q = Normal(torch.randn(5), torch.rand(5) + 0.5)
    p = Normal(torch.randn(5), torch.rand(5) + 0.5)

    step = 0.01
    x = torch.arange(-15, 15, step)[:, None]
    log_ratio = q.log_prob(x) - p.log_prob(x)
    integral = (q.log_prob(x).exp() * log_ratio).sum() * step
    kl = d.kl_divergence((q.mean, q.stddev), (p.mean, p.stddev))
    assert torch.isclose(kl, integral, rtol=1e-4)


@torch.no_grad()
def test_surprise_is_the_kl_of_the_posterior_from_the_prior_and_not_the_reverse(model, video):
    # A wide prior, so that the two directions differ greatly.
    model.prior.register_forward_hook(lambda layer, inputs, output: output + 2)
    priors, posteriors = outputs_of(model.prior), outputs_of(model.posterior)
    surprise = model.surprise(video)
    for t in range(d.FRAMES):
        truth = torch.distributions.kl_divergence(posteriors[t], priors[t]).sum(dim=1)
        assert torch.allclose(surprise[:, t], truth, rtol=1e-4)


@torch.no_grad()
def test_training_draws_the_code_from_the_posterior(model, video):
    posteriors = outputs_of(model.posterior)
    decoded = []
    model.decoder.register_forward_hook(lambda layer, inputs, output: decoded.append(inputs[0]))
    d.elbo(model, video, TINY)

    codes = decoded[0].unflatten(0, video.shape[:2])[:, :, d.H_SIZE :]
    noise = torch.stack([(codes[:, t] - q.mean) / q.stddev for t, q in enumerate(posteriors)])
    assert scipy.stats.kstest(noise.flatten(), "norm").pvalue > 0.01


def gradients_at(layer):
    """A list that will gather the gradients that reach the layer's outputs."""
    gradients = []

    def gather(layer, inputs, output):
        output.register_hook(gradients.append)

    layer.register_forward_hook(gather)
    return gradients


@pytest.mark.parametrize("layer", ["prior", "posterior"])
def test_the_kl_trains_the_mean_and_the_spread_of_both_guesses(layer, model, video):
    gradients = gradients_at(getattr(model, layer))
    _, surprise = model.observe(model.encode(video[:, :1]))
    surprise.sum().backward()
    assert gradients[0].all()


def test_redrawing_a_frame_trains_the_mean_and_the_spread_of_its_code(model, video):
    gradients = gradients_at(model.posterior)
    d.elbo(model, video[:, :1], replace(TINY, free_nats=1000)).sum().backward()  # the KL is flat
    assert gradients[0].all()


@pytest.mark.parametrize("frame", [0, 9])
def test_the_prior_at_a_frame_does_not_depend_on_that_frame(frame, model, video):
    other = video.clone()
    other[:, frame] = 0
    priors = outputs_of(model.prior)
    model.observe(model.encode(video))
    model.observe(model.encode(other))
    same = [torch.equal(a.mean, b.mean) for a, b in zip(priors, priors[d.FRAMES :])]
    assert same[: frame + 2] == [True] * (frame + 1) + [False]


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
    (reached,) = torch.autograd.grad(surprise[:, 3].sum(), memories[0])
    assert reached.any()


def test_the_posterior_heeds_both_the_memory_and_the_frame(model, video):
    features = model.encode(video[:1, :6])
    other_past, other_frame = features.clone(), features.clone()
    other_past[:, :5] *= -1
    other_frame[:, 5] *= -1
    belief, *others = (model.observe(f)[0][0, 5] for f in (features, other_past, other_frame))
    assert all((belief - other)[d.H_SIZE :].abs().max() > 1e-4 for other in others)


@pytest.mark.parametrize("frame", range(5))
def test_imagining_heeds_each_frame_that_is_watched_and_no_later_one(frame, model, video):
    video = video[:1, :6]
    other = video.clone()
    other[:, frame] = 0
    unheeded = torch.equal(model.imagine(video, 4), model.imagine(other, 4))
    assert unheeded == (frame == 4)
    assert torch.equal(model.imagine(video), model.imagine(other)) == (frame >= 2)


@pytest.mark.parametrize("length", [7, 30])
def test_an_imagined_video_is_as_long_as_the_real_one(length, model, video):
    real = video[:1, [0] * length]
    assert model.imagine(real).shape == real.shape


def test_a_prediction_is_a_video_however_bright_or_dark_the_paint(model, video):
    patches = torch.zeros(d.PATCHES, 15)  # with no edges, they cover the picture
    patches[:, 12:] = torch.tensor([9.0, -9.0, 0.0])
    model.decoder.register_forward_hook(
        lambda _, __, output: patches.flatten().repeat(len(output), 1)
    )
    red, green, blue = model.predict(video, [0]).unbind(dim=2)
    assert (red.max(), green.min()) == (1, 0)
    assert (blue - d.WALL).abs().max() < 0.05  # no paint leaves the wall's gray


def exaggerate(decoder):
    """Untrained, it draws much the same whatever it believes. Now its frames will differ."""
    decoder.register_forward_pre_hook(lambda layer, inputs: 30 * inputs[0])


def test_the_frames_asked_for_are_those_of_the_whole_prediction(model, video):
    exaggerate(model.decoder)
    whole, some = model.predict(video), model.predict(video, [19, 3])
    assert torch.allclose(some, whole[:, [19, 3]], atol=1e-4)
    assert not torch.allclose(some, whole[:, [3, 19]], atol=1e-3)


def test_imagining_is_watching_with_the_prior_in_place_of_the_posterior(model, video):
    """The second method: after four frames, `observe` gets a posterior that ignores the frame."""
    frame = itertools.count()

    def eyes_shut(layer, inputs, output):
        return output if next(frame) < 4 else model.prior(inputs[0][:, : d.H_SIZE])

    imagined = []
    model.decoder.register_forward_hook(lambda layer, inputs, output: imagined.append(inputs[0]))
    model.predict(video[:, :4])
    model.posterior.register_forward_hook(eyes_shut)
    beliefs, _ = model.observe(model.encode(video))
    assert torch.allclose(torch.cat(imagined), beliefs.flatten(0, 1), atol=1e-5)


def test_a_prediction_goes_on_for_as_many_frames_as_are_asked(model, video, monkeypatch):
    exaggerate(model.decoder)
    beyond = model.predict(video[:, :4], range(d.FRAMES + 10))
    monkeypatch.setattr(d, "FRAMES", d.FRAMES + 10)
    assert torch.equal(beyond, model.predict(video[:, :4]))


def test_repeated_frames_are_skipped_and_that_changes_no_feature(model, video):
    model.encoder = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 9))  # known to be safe
    video = video[:, [0, 0, 0, 5, 6, 6, 5]]  # four runs of equal frames in each of two clips
    video[0, 1, 2, 63, 63] = 0  # and the blue of one pixel makes two more
    the_long_way = model.encoder(video.flatten(0, 1)).unflatten(0, (2, 7))
    encoded = []
    model.encoder.register_forward_hook(lambda layer, inputs, output: encoded.extend(output))
    assert torch.allclose(model.encode(video), the_long_way, atol=1e-4)
    assert len(encoded) == 2 * 4 + 2


class AlwaysNoisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.1)  # which does not ask whether it is training


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layer", [nn.BatchNorm2d(3), nn.Dropout(0.2), AlwaysNoisy()])
def test_an_encoder_with_any_other_layer_sees_every_frame(layer, training, model, video):
    model.encoder, seen = nn.Sequential(layer, nn.Flatten()).train(training), []
    model.encoder.register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
    model.encode(video[:, [0, 0, 0]])
    assert seen == [2 * 3]


def test_each_frame_that_asks_for_a_gradient_gets_its_own(model, video):
    model.encode(video.requires_grad_())[..., 0].sum().backward()
    assert video.grad.flatten(2).any(dim=2).all()


def test_the_centred_recipe_shows_the_encoder_the_wall_as_zero():
    for recipe, wall in (("plain", d.WALL), ("centred", 0)):
        model = d.make_model(replace(TINY, recipe=recipe), device="cpu")
        model.encoder = nn.Flatten()
        seen = model.encode(torch.full((1, 1, 3, 64, 64), d.WALL))
        assert seen.unique().tolist() == pytest.approx([wall])


@torch.no_grad()
def test_an_mlp_bends_between_its_layers_and_not_after_the_last():
    def is_straight(mlp):
        x = torch.linspace(-9, 9, 19)[:, None]
        return mlp.eval()(x).diff(n=2, dim=0).abs().max() < 1e-4

    torch.manual_seed(0)
    assert is_straight(d._mlp(1, 8)) and not is_straight(d._mlp(1, 8, 8))


def test_batch_norm_trains_once_a_step_and_dropout_is_quiet_in_a_test(clips, video):
    trained = []
    for callers_seed in (1, 2):
        model = d.make_model(TINY, device="cpu")
        model.encoder = nn.Sequential(model.encoder, nn.Dropout(0.2), nn.BatchNorm1d(d.WIDTH))
        for test in (model.surprise, model.imagine):
            model.train()
            assert torch.equal(test(video[:, :3]), test(video[:, :3]))

        torch.manual_seed(callers_seed)
        train_epoch(model, ONE_STEP, clips)
        assert model.encoder[-1].num_batches_tracked == 1
        trained.append(weights(model))
    assert torch.equal(*trained)


@pytest.mark.parametrize("networks", ["small", "narrow"])
def test_what_a_decoder_of_ones_own_returns_is_the_picture(networks, clips, video):
    model = d.make_model(replace(TINY, networks=networks), device="cpu")
    clips, video = clips.frames(range(3)), video[:, :3]  # the paper's encoder is slow
    layer = nn.Linear(d.H_SIZE + d.S_SIZE, 3 * 64 * 64, bias=False)
    model.decoder = nn.Sequential(layer, nn.Sigmoid(), nn.Unflatten(1, (3, 64, 64)))
    nn.init.zeros_(layer.weight)
    assert (model.imagine(video) == 0.5).all()

    train_epoch(model, ONE_STEP, clips)
    assert model.imagine(video).mean() > 0.5  # on its way to the light wall

    model.decoder[-1] = nn.Unflatten(1, (12, 32, 32))
    with pytest.raises(d.UserError, match="decoder"):
        model.imagine(video)


@pytest.mark.parametrize("pixels", [32, 80])
def test_the_small_network_takes_a_picture_of_another_size(pixels, monkeypatch):
    monkeypatch.setattr(d, "PIXELS", pixels)
    model = d.make_model(TINY, device="cpu")
    clips = d.film(d.sample_scenes(2))
    assert train_epoch(model, ONE_STEP, clips) > 0
    assert model.imagine(d.draw(clips)).shape == (2, d.FRAMES, 3, pixels, pixels)


@pytest.mark.parametrize("axis", [0, 1])
def test_one_patch_paints_the_half_of_the_picture_that_its_edge_marks(axis):
    patches = torch.zeros(1, d.PATCHES, 15)
    patches[0, 1:, 2] = 100  # every pixel is outside these patches
    patches[0, 0, axis] = 100  # the first is where 100 x < 0, or 100 y
    patches[0, 0, 12] = 1  # and is red
    picture = d._paint(patches, torch.arange(4096)[None])
    red, green, _ = picture.view(3, 64, 64)
    red = red.T if axis else red
    assert red[:, :32].min() > 0.98
    assert red[:, 32:].max() < 1e-3
    assert green.abs().max() == 0


def test_a_patch_is_what_lies_inside_all_four_of_its_edges():
    patches = torch.zeros(1, d.PATCHES, 15)
    patches[0, 1:, 2] = 100
    edges = [[1, 0, -0.5], [-1, 0, 0], [0, 1, 0], [0, -1, -0.75]]  # 0 < x < 0.5, -0.75 < y < 0
    patches[0, 0, :12] = 100 * torch.tensor(edges).flatten()
    patches[0, 0, 12] = 1
    inside = torch.zeros(64, 64)
    inside[8:32, 32:48] = 1
    red = d._paint(patches, torch.arange(4096)[None])[0, 0].view(64, 64)
    assert torch.allclose(red, inside, atol=0.02)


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
    every_pixel = torch.arange(4096)[None]
    frames = model.decode(beliefs.flatten(0, 1), every_pixel).view_as(video)
    pixels = Normal(frames.double(), variance**0.5)
    log_likelihood = pixels.log_prob(video) - pixels.log_prob(pixels.mean)  # without its constant
    charge = free_nats * d.FRAMES if free_nats else kl.sum(dim=1)  # no frame's KL comes near 100
    truth = log_likelihood.flatten(1).sum(dim=1) - beta * charge

    torch.manual_seed(1)
    config = replace(TINY, beta=beta, free_nats=free_nats, pixel_variance=variance, pixel_stride=1)
    assert torch.allclose(d.elbo(model, video, config).double(), truth, rtol=1e-4)


@torch.no_grad()
def test_free_nats_are_for_each_frame_and_not_for_the_sum(model, video, monkeypatch):
    kl = torch.tensor([10.0] * 5 + [0.0] * 15).expand(2, 20)
    monkeypatch.setattr(d, "kl_divergence", lambda q, p: kl)
    plain, freed = (
        d.elbo(model, video, replace(TINY, free_nats=nats), torch.Generator().manual_seed(0))
        for nats in (0, 2)
    )
    assert (plain - freed).tolist() == pytest.approx([15 * 2] * 2, abs=0.01)


@torch.no_grad()
def test_scoring_a_sample_of_pixels_is_unbiased(model, video):
    sampled = np.mean([d.elbo(model, video, TINY).sum() for _ in range(30)])
    every_pixel = d.elbo(model, video, replace(TINY, pixel_stride=1)).sum()
    assert sampled == pytest.approx(every_pixel.item(), rel=0.01)


def test_every_pixel_has_its_turn_to_be_scored(model, video, monkeypatch):
    scored, decode = [], model.decode
    monkeypatch.setattr(model, "decode", lambda *both: scored.append(both[1]) or decode(*both))
    d.elbo(model, video, replace(TINY, pixel_stride=2))
    assert scored[0].unique().tolist() == list(range(4096))


def test_all_of_the_losss_noise_comes_from_the_generator_that_it_is_given(model, video):
    first, again = (d.elbo(model, video, TINY, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(first, again)


def test_each_epoch_and_seed_has_its_own_noise_and_each_step_its_own_gradient(model, clips):
    def gradient_of(seed, epoch):
        d.train_epoch(model, standstill, clips, config, seed, epoch)
        return gradient(model)

    standstill = torch.optim.SGD(model.parameters(), lr=0)
    clips = clips.pick(0)
    config = replace(TINY, train_size=1, batch_size=1)
    first = gradient_of(0, 1)
    assert not torch.equal(gradient_of(0, 2), first)
    assert not torch.equal(gradient_of(1, 1), first)
    assert torch.equal(gradient_of(0, 1), first)


def test_an_epochs_loss_is_the_mean_over_its_clips_though_the_last_batch_is_short(
    model, clips, monkeypatch
):
    losses = iter([[1.0, 2.0, 3.0], [14.0]])
    monkeypatch.setattr(d, "elbo", lambda *_: -torch.tensor(next(losses), requires_grad=True))
    config = replace(TINY, train_size=4, batch_size=3)
    assert train_epoch(model, config, clips) == (1 + 2 + 3 + 14) / 4


def test_a_huge_gradient_is_cut_down_to_size(model, clips):
    config = replace(ONE_STEP, pixel_variance=1e-4)
    train_epoch(model, config, clips)
    assert gradient(model).double().norm().item() == pytest.approx(d.MAX_GRADIENT, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["muon", "adam", "sgd"])
def test_a_step_moves_every_weight_against_its_gradient_unless_it_is_frozen(
    model, optimizer, clips
):
    model.inlet.requires_grad_(False)
    before = [weight.clone() for weight in model.parameters()]
    config = replace(ONE_STEP, free_nats=0, optimizer=optimizer)
    train_epoch(model, config, clips)
    for old, weight in zip(before, model.parameters()):
        if weight.requires_grad:
            assert ((weight - old) * weight.grad).sum() < 0
        else:
            assert torch.equal(weight, old)


def test_any_optimiser_trains_at_its_users_rate_times_the_ramp(model, clips, monkeypatch):
    monkeypatch.setattr(d, "WARM_UP", 0.2)
    config = replace(ONE_STEP, epochs=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for epoch, factor in ((1, 0.25), (2, 0.75), (7, 3.5 / 8)):  # in the middle of the epoch
        before, rate = weights(model), optimizer.param_groups[0]["lr"] * 2
        optimizer.param_groups[0]["lr"] = rate
        d.train_epoch(model, optimizer, clips, config, 0, epoch)
        assert torch.allclose(weights(model), before - factor * rate * gradient(model), atol=1e-6)
        assert optimizer.param_groups[0]["lr"] == rate


@pytest.mark.parametrize("schedule, factors", [("ramp", [0.125, 0.375]), ("none", [1, 1])])
def test_the_rate_follows_its_schedule_from_step_to_step(
    schedule, factors, model, clips, monkeypatch
):
    monkeypatch.setattr(d, "WARM_UP", 0.2)
    optimizer, rates = torch.optim.SGD(model.parameters(), lr=1e-6), []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    config = replace(TINY, epochs=10, train_size=2, batch_size=1, schedule=schedule)
    d.train_epoch(model, optimizer, clips, config, 0, 1)
    assert np.divide(rates, 1e-6) == pytest.approx(factors)


def test_the_papers_schedule_falls_tenfold_every_50_epochs():
    factors = [d._schedule(replace(TINY, schedule="steps"), epochs) for epochs in (49.9, 50, 199.9)]
    assert factors == pytest.approx([1, 0.1, 0.001])


@pytest.mark.parametrize("name", ["Muon", "Adam", "SGD"])
def test_the_optimiser_is_the_one_asked_for_at_the_rate_asked_for(name, model):
    optimizer = d.make_optimizer(model, replace(TINY, optimizer=name.lower(), lr=0.123))
    assert (type(optimizer).__name__, optimizer.defaults["lr"]) == (name, 0.123)


def test_a_seed_picks_the_first_weights():
    first, again, other = (weights(d.make_model(TINY, seed, "cpu")) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_training_is_its_epochs_in_turn_under_its_own_seed(model, clips):
    config, same = replace(ONE_STEP, epochs=3), d.make_model(TINY, device="cpu")
    losses = dict(d.develop(model, d.make_optimizer(model, config), clips, config, seed=5))
    optimizer = d.make_optimizer(same, config)
    with d.cpu_settings(config):
        assert all(
            d.train_epoch(same, optimizer, clips, config, 5, e) == losses[e] for e in (1, 2, 3)
        )


def test_a_loop_that_would_train_wrongly_in_silence_is_refused(model, clips):
    optimizer = d.make_optimizer(model, ONE_STEP)
    with pytest.raises(TypeError, match="epoch"):
        d.train_epoch(model, optimizer, clips, ONE_STEP, 0)
    with pytest.raises(d.UserError, match="epoch"):
        d.train_epoch(model, optimizer, clips, ONE_STEP, 0, ONE_STEP.epochs + 1)

    model.gru = nn.RNNCell(d.WIDTH, d.H_SIZE)
    with pytest.raises(d.UserError, match="gru.weight_ih"):
        d.train_epoch(model, optimizer, clips, ONE_STEP, 0, 1)


@pytest.fixture
def shown(monkeypatch):
    """A list that will gather the clips that are drawn."""
    shown, draw = [], d.draw
    monkeypatch.setattr(d, "draw", lambda clips: shown.append(clips) or draw(clips))
    return shown


def test_epochs_deal_every_clip_of_the_pool_mixed_and_then_again_in_a_new_order(model, shown):
    pool = d.film(d.sample_scenes(24))
    for epoch in (1, 2, 3):
        train_epoch(model, replace(TINY, train_size=12, batch_size=12), pool, epoch)

    cameras = pool.room[:, 0, 0].tolist()  # no two clips have the same
    first, second, third = ([cameras.index(x) for x in clips.room[:, 0, 0]] for clips in shown)
    assert sorted(first + second) == list(range(24)) and max(first) > 11
    assert sorted(third) == sorted(first) and third != first


def test_stills_come_before_epoch_0_and_only_then_does_anything_move(model, shown, capsys):
    config = replace(TINY, stills=2, train_size=8, batch_size=8, optimizer="sgd", lr=1e-9)
    clips = d.film(d.sample_scenes(8, 1, d.FLOATING)).frames([0, 5, 10, 15])  # of any length
    untrained = weights(model)
    training = d.develop(model, d.make_optimizer(model, config), clips, config)
    assert (
        next(training)[0] == 0 and (weights(model) - untrained).abs().max() > 1e-4
    )  # at Muon's rate
    assert [epoch for epoch, _ in training] == [1, 2, 3]
    assert re.findall(r"(\w+) \d/", capsys.readouterr().out) == ["stills"] * 2 + ["epoch"] * 3

    moves = [bool(batch.poses.diff(dim=1).any()) for batch in shown]
    assert moves == [False, False, True, True, True]
    assert shown[0].poses[:, 0, 1].min() < clips.poses[:, 0, 1].min() - 2  # some have fallen


def test_two_training_loops_side_by_side_leave_torchs_threads_alone(model, clips):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    optimizer = d.make_optimizer(model, TINY)
    loops = [d.develop(model, optimizer, clips.frames([0]), TINY, seed) for seed in (0, 1)]
    seen = {torch.get_num_threads() for _ in itertools.zip_longest(*loops)}
    seen.add(torch.get_num_threads())
    torch.set_num_threads(threads)
    assert seen == {3}


def test_a_network_learns_that_one_block_falls_and_another_stays():
    scenes = [d.sample_scenes(1, 0, SQUARE | place) for place in (d.FLOATING, d.ON_TOP)]
    clips = d.film(np.concatenate(scenes)).frames([0, 0, -1, -1])  # only the start and the end
    adam = {"optimizer": "adam", "lr": 2e-3, "recipe": "centred", "pixel_variance": 1}
    config = replace(ONE_STEP, epochs=300, free_nats=0, **adam)
    model = d.make_model(config, device="cpu")
    model.decoder = d._small_decoder()  # one of your own may need many more steps
    list(d.develop(model, d.make_optimizer(model, config), clips, config))

    # From the held frames, it imagines each scene's own ending, and not its first frame again.
    video = d.draw(clips)
    falling, resting = model.imagine(video, 2)[:, -1]
    fallen, rested = video[:, -1]
    assert falling.dist(fallen) < 0.7 * falling.dist(video[0, 0])
    assert resting.dist(rested) < 0.7 * resting.dist(fallen)


@pytest.mark.parametrize("networks, stride", [("small", 32), ("narrow", 1), ("residual", 1)])
def test_a_training_step_never_waits_for_the_host(networks, stride, clips, monkeypatch):
    """The meta device holds no data, so asking for a number fails, as does a tensor on the CPU."""
    config = replace(ONE_STEP, networks=networks, pixel_stride=stride)
    model, steps = d.make_model(config, device="meta"), []
    optimizer = d.Muon(model, config.lr)
    optimizer.register_step_post_hook(lambda *_: steps.append("taken"))
    monkeypatch.setattr(torch, "Generator", lambda *device: torch.default_generator)
    with pytest.raises(RuntimeError, match="item.*meta"):  # the epoch's loss, at its very end
        d.train_epoch(model, optimizer, clips.frames(range(3)), config, 0, 1)
    assert steps == ["taken"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("preset", ["default", "adam", "sgd", "seeing", "narrow", "paper"])
def test_on_cuda_every_preset_learns_and_is_surprised_as_on_the_cpu(preset, clips, video):
    config = replace(d.PRESETS[preset], epochs=4, train_size=64, batch_size=16, stills=0)
    model = d.make_model(config)
    losses = dict(d.develop(model, d.make_optimizer(model, config), clips, config))
    assert losses[4] < losses[1]
    assert torch.allclose(model.surprise(video).cpu(), model.cpu().surprise(video), rtol=0.02)


# ==== 7. Regression


def test_the_regression_finds_a_planted_line_whatever_epoch_0_holds():
    fit = d.regress([999, 5, 7, 9, 11])
    assert (fit.intercept, fit.slope) == pytest.approx((3, 2))


@pytest.mark.parametrize("seed", range(3))
def test_the_regression_solves_the_normal_equations(seed):
    curve = np.random.default_rng(seed).normal(size=31).cumsum()
    x = np.stack([np.ones(30), np.arange(1, 31)], axis=1)
    y = curve[1:]
    line = np.linalg.solve(x.T @ x, x.T @ y)
    variance = np.sum((y - x @ line) ** 2) / (30 - 2)
    covariance = variance * np.linalg.inv(x.T @ x)

    fit = d.regress(curve)
    assert [fit.intercept, fit.slope] == pytest.approx(line)
    assert fit.stderr**2 == pytest.approx(covariance[1, 1])


# ==== 8. Alternatives and speed


def test_a_residual_block_starts_as_the_identity_and_its_decoder_near_the_bare_wall():
    block, x = d._Residual(4), torch.randn(1, 4, 8, 8)
    assert torch.equal(block(x), x)
    nn.init.ones_(block.gate)
    assert torch.equal(block(x), x + block.layers(x))

    decoder = d.make_model(replace(TINY, networks="residual"), device="cpu").decoder
    picture = decoder(torch.zeros(1, d.H_SIZE + d.S_SIZE))
    assert picture.mean().item() == pytest.approx(d.WALL, abs=0.2)


def test_in_the_papers_encoder_skipping_frames_changes_no_feature_and_no_gradient(video):
    model = d.make_model(replace(TINY, networks="narrow"), device="cpu")
    for name, weight in model.named_parameters():
        if name.endswith("gate"):
            nn.init.ones_(weight)  # behind a shut gate, every gradient is 0
    video = video[:, [0, 0, 0, 5, 6, 6]]  # three runs of equal frames in each of two clips
    direction = torch.randn(2, 6, 512)  # so that each repeat sends back a gradient of its own

    def gradients(features):
        return torch.autograd.grad((features * direction).sum(), [*model.encoder.parameters()])

    the_long_way = model.encoder(video.flatten(0, 1)).unflatten(0, (2, 6))
    encoded = []
    model.encoder.register_forward_hook(lambda layer, inputs, output: encoded.extend(output))
    skipping = model.encode(video)
    assert model.encoder.training and len(encoded) == 2 * 3
    assert torch.allclose(skipping, the_long_way, atol=1e-4)
    for found, truth in zip(gradients(skipping), gradients(the_long_way)):
        assert found.dist(truth) < 1e-3 * truth.norm()


def tiny_encoder():
    return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(3 * 4 * 4, 7), nn.BatchNorm1d(7))


def tiny_decoder():
    layer = nn.Linear(d.H_SIZE + d.S_SIZE, 3 * 4 * 4)
    return nn.Sequential(layer, nn.Unflatten(1, (3, 4, 4)), nn.Upsample(size=64), nn.Sigmoid())


def test_networks_of_ones_own_need_only_an_entry_in_the_table(clips, monkeypatch):
    config = replace(ONE_STEP, networks="ours")
    with pytest.raises(d.UserError, match="small.*narrow.*residual.*'ours'"):
        d.make_model(config)

    monkeypatch.setitem(d.NETWORKS, "ours", d.Networks(tiny_encoder, tiny_decoder))
    model = d.make_model(config, device="cpu")
    assert model.posterior[0].in_features == d.H_SIZE + 7
    train_epoch(model, config, clips)
    assert model.encoder[-1].num_batches_tracked == 1  # counting its features taught it nothing


def test_an_encoder_that_does_not_flatten_its_features_is_told_so(monkeypatch):
    monkeypatch.setitem(d.NETWORKS, "ours", d.Networks(nn.Identity, tiny_decoder))
    with pytest.raises(d.UserError, match="encoder.*3, 64, 64"):
        d.make_model(replace(TINY, networks="ours"))


def test_networks_that_would_share_a_weight_are_refused_before_any_work(monkeypatch):
    encoder, decoder, bias = tiny_encoder(), nn.LazyLinear(9), torch.zeros(7)

    def borrows_a_bias():
        new = tiny_encoder()
        new[2].bias = nn.Parameter(bias)  # a new parameter, but the same memory
        return new

    monkeypatch.setattr(d, "film", lambda *_: pytest.fail("it began to film"))
    for entry in (
        d.Networks(lambda: encoder, tiny_decoder),
        d.Networks(tiny_encoder, lambda: decoder),
        d.Networks(borrows_a_bias, tiny_decoder),
    ):
        monkeypatch.setitem(d.NETWORKS, "ours", entry)
        with pytest.raises(d.UserError, match="'ours'.*deepcopy"):
            d.experiment(replace(TINY, networks="ours"))


# The next three try every entry of NETWORKS. For yours alone, run `pytest -k mine`.


@pytest.mark.parametrize("name", d.NETWORKS)
def test_an_entry_makes_new_weights_each_time(name):
    first, second = (d.make_model(replace(TINY, networks=name), device="cpu") for _ in range(2))
    shared = set(first.parameters()) & set(second.parameters())
    assert not shared, "Does a function return a module made earlier? Wrap it in copy.deepcopy."


def part_and_inputs(name, part):
    """An entry's encoder with three frames, or its decoder with three beliefs."""
    module = getattr(d.make_model(replace(TINY, networks=name), device="cpu"), part)
    shapes = {"encoder": (3, d.PIXELS, d.PIXELS), "decoder": (d.H_SIZE + d.S_SIZE,)}
    inputs = torch.rand(3, *shapes[part])
    module(inputs.clone())  # so that a lazy layer makes its weights
    return module, inputs


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", d.NETWORKS)
def test_an_entry_hides_no_weight_from_the_optimiser(name, part):
    """Once all the weights that torch knows of are frozen, nothing should ask for a gradient."""
    module, inputs = part_and_inputs(name, part)
    module.requires_grad_(False)
    has_hidden_weights = module(inputs).requires_grad
    assert not has_hidden_weights, (
        f"Some weights of this {part} would never learn or be saved. Look for layers that are kept "
        "in a plain list or dict (use nn.ModuleList or nn.ModuleDict), or are made in `forward`."
    )


@torch.no_grad()
@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("name", d.NETWORKS)
def test_an_entry_keeps_the_frames_of_a_batch_apart(name, part):
    """A frame's output must not change with the frames before it and after it."""
    module, inputs = part_and_inputs(name, part)
    for weight in module.parameters():
        if weight.requires_grad and not weight.any():  # a slip could hide behind a shut gate
            weight.uniform_(0, 0.1)

    def middle_output(batch):
        torch.manual_seed(0)  # the same noise each time
        return module.eval()(batch.clone())[1]

    other_neighbours = inputs.clone()
    other_neighbours[[0, 2]] = 0
    usual = middle_output(inputs)
    change = middle_output(other_neighbours).dist(usual).item()
    noise = middle_output(inputs).dist(usual).item()  # of any kind that the seed does not fix
    assert change <= 3 * noise + 1e-6 * usual.norm().item(), (
        f"This {part} mixes the frames of a batch, so the network could see the future. Look for a "
        "transformer or an RNN without batch_first=True, or a mean, softmax or reshape over axis 0."
    )


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muon_keeps_the_directions_and_evens_out_the_singular_values(shape):
    torch.manual_seed(0)
    u, _, vt = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    momentum = u @ torch.diag(torch.logspace(0, -2, 20)) @ vt
    step = u.T @ d._orthogonalised(momentum) @ vt.T / (0.2 * 50**0.5)
    assert torch.allclose(step, step.diag().diag(), atol=1e-3)
    assert 0.6 < step.diag().min() < step.diag().max() < 1.3


@pytest.mark.parametrize("shape", [(), (30,)])
def test_muon_steps_a_scalar_or_a_bias_along_its_gradient_however_small_that_is(shape):
    torch.manual_seed(0)
    momentum = torch.randn(shape)
    step = d._orthogonalised(momentum / 1000)
    assert torch.allclose(step / step.norm(), momentum / momentum.norm(), atol=1e-5)
    assert step.square().mean().sqrt().item() == pytest.approx(0.14, abs=0.005)


def test_muon_evens_out_nesterovs_momentum_for_every_weight_alike():
    torch.manual_seed(0)
    model = nn.Sequential(d._Residual(2), nn.Linear(20, 30))  # a scalar, kernels, biases, a matrix
    muon = d.Muon(model, lr=0.1)

    sums = [0 for _ in model.parameters()]  # the textbook's momentum is a sum, and not a mean
    for _ in range(3):
        expected = []
        for i, weight in enumerate(model.parameters()):
            weight.grad = torch.randn_like(weight)
            sums[i] = d.MOMENTUM * sums[i] + weight.grad
            expected.append(weight - 0.1 * d._orthogonalised(weight.grad + d.MOMENTUM * sums[i]))
        muon.step()
        assert all(map(partial(torch.allclose, atol=1e-4), model.parameters(), expected))


def test_leaving_cpu_settings_puts_back_the_rounding_that_was_there_before():
    def is_rounded_to_zero():
        return (torch.tensor(1e-30) * 1e-10).item() == 0

    if not torch.set_flush_denormal(False):
        pytest.skip("this CPU cannot round such numbers")
    with d.cpu_settings(TINY):
        with d.cpu_settings(TINY):
            assert is_rounded_to_zero()
        assert is_rounded_to_zero()
    assert not is_rounded_to_zero()


# ==== 9. Other scenes


@pytest.fixture
def other_stimuli(own_tables, quickly):
    return d.make_other_stimuli(16)


def steepest_first(stimuli, surprise):
    """The order of the slopes, for an observer that is surprised by violations and nothing else.

    It feels surprise(rule, epoch, miss), where `miss` is how far the block should have moved.
    """
    violations = {}  # by their pictures
    for name in RULES:
        places = stimuli[f"{name}_expected"].poses[:, :, :2]
        misses = (places - places[:, :1]).norm(dim=2)
        for video, miss in zip(d.draw(stimuli[f"{name}_violated"]), misses):
            violations[video[-1].numpy().tobytes()] = name, miss

    def observer(epoch, videos):
        felt = np.zeros(videos.shape[:2])
        for i, video in enumerate(videos):
            if violation := violations.get(video[-1].numpy().tobytes()):
                felt[i] = surprise(violation[0], epoch, violation[1])
        return felt

    history = [d.evaluate(partial(observer, epoch), stimuli) for epoch in range(6)]
    rules = d.analyse([history])["rules"]
    return sorted(rules, key=lambda name: rules[name]["slope"], reverse=True)


def test_one_who_learns_all_rules_at_once_changes_its_order_with_the_scenes(stimuli, other_stimuli):
    def surprise(name, epoch, miss):
        return miss * (epoch >= 3)

    assert steepest_first(stimuli, surprise) != steepest_first(other_stimuli, surprise)


def test_one_who_learns_the_rules_in_steps_keeps_its_order_in_any_scenes(stimuli, other_stimuli):
    order = ["overlap", "contact", "shape", "type"]

    def surprise(name, epoch, miss):
        return max(epoch - 1 - order.index(name), 0)

    for scenes in (stimuli, other_stimuli):
        assert steepest_first(scenes, surprise) == order


def test_a_snapshot_is_tested_in_the_usual_scenes_and_in_half_as_many_others(
    model, own_tables, quickly
):
    usual = RULES["type"]
    d.RULES = {"type": usual}
    tested = d._make_test(4, "cpu")(model)

    other = usual._replace(test=usual.test | LOW)
    for key, probes, rule in (("scores", 4, usual), ("other_scores", 2, other)):
        alone = d.evaluate(model.surprise, d.make_stimuli(probes, {"type": rule}))
        assert np.array_equal(tested[key]["type"]["surprise"], alone["type"]["surprise"])


@pytest.mark.parametrize("twice", [["type"], []])
def test_a_rule_with_no_other_scenes_is_tested_once(twice, model, own_tables, quickly):
    d.RULES = {name: RULES[name] for name in twice} | {"mine": d.Rule(3, d.HOVERING, d.ON_TOP)}
    tested = d._make_test(2, "cpu")(model)
    results = d.analyse(**{key: [[snapshot] * 4] for key, snapshot in tested.items()})
    assert list(results["predictions"]["onsets"].get("other", [])) == twice
    assert "mine" in results["rules"] and list(results["other_scenes"]) == twice
    assert row("Surprise.*?", results)[0][-1] == "mine"
    assert ("other_scenes" in d.plot(results)) == bool(twice)


# ==== 10. Predictions


def ask_an_oracle(imagine, blur=0):
    """Its answer to each question is whatever clip `imagine` makes of that very scene."""
    filmed, film = [], d.film
    with pytest.MonkeyPatch.context() as patch:
        save_time(patch)
        patch.setattr(d, "film", lambda scenes: filmed.append(scenes) or film(scenes))
        questions = d.make_questions()
        answers = iter(imagine(filmed[0]).split(8))

    def predictor(held, frames):
        assert held.shape == (8, d.RELEASE, 3, 64, 64) and frames == [d.RELEASE - 1, d.FRAMES - 1]
        ends = d.draw(next(answers).frames(frames))
        return torch.tensor(scipy.ndimage.gaussian_filter(ends, blur, axes=(3, 4)))

    return d.ask(predictor, questions)


def expects_fall(theory, scenes):
    """By each theory's own reasons."""
    centres = np.array([centroid_and_inertia(outline(scene))[0] for scene in scenes])
    past_the_edge = abs(centres.real) > scenes["lower_width"] / 2
    not_on_top = scenes["lift"] != 0
    return {
        "stays": np.zeros(len(scenes), dtype=bool),
        "contact": (scenes["gap"] > 0) | (scenes["lift"] > 0),
        "type": not_on_top,
        "overlap": not_on_top | (scenes["supported"] < 0.5),
        "shape": not_on_top | past_the_edge,
        "middle": past_the_edge,
    }[theory]


def believer(theory, scenes, way=0.9):
    """It goes by one theory, and drops a block this share of its way."""
    clips = d.film(scenes)

    # It makes its own fall: sideways off the support, and down.
    drop = (clips.poses[:, 0, 1] - clips.poses[:, -1, 1]).numpy()
    drop = np.where(drop > 2, drop, 16 * scenes["lower_height"] * scenes["zoom"])
    sideways = np.where(scenes["supported"] >= 1, 0, 10 * np.sign(scenes["side"]))
    fall = np.stack([sideways, -way * drop, 0 * drop], axis=1)
    imagined = clips.frames([0] * d.FRAMES)
    fall[~expects_fall(theory, scenes)] = 0
    imagined.poses[:, d.RELEASE :] += torch.tensor(fall)[:, None]
    return imagined


@pytest.mark.parametrize("blur", [0, 2])
@pytest.mark.parametrize("theory", ANSWERS)
def test_a_planted_theory_comes_out_as_planted(theory, blur, own_tables):
    answer = ask_an_oracle(partial(believer, theory), blur)
    assert (answer["theory"], answer["draws_gap"]) == (theory, 1)
    assert list(answer["falls"].values()) == ANSWERS[theory]
    assert list(answer["truth"].values()) == ANSWERS["shape"]


@pytest.mark.parametrize(
    "world",
    [{"GRAVITY": 1.6, "FRAMES": 40}, {"FRAMES": 16, "RELEASE": 2}, {"FRAMES": 20, "RELEASE": 8}],
)
def test_what_a_notebook_sets_is_read_when_it_is_used(
    world, model, video, monkeypatch, own_tables, on_earth
):
    for name, value in world.items():
        monkeypatch.setattr(d, name, value)
    assert ask_an_oracle(d.film)["theory"] == "shape"  # the simulator itself
    assert model.predict(video[:1, :2]).shape[1] == d.FRAMES


@pytest.mark.parametrize("way, read_as", [(-0.6, "stays"), (0.45, "stays"), (0.55, "overlap")])
def test_long_and_short_falls_count_alike_at_half_of_their_way(way, read_as, own_tables):
    answer = ask_an_oracle(partial(believer, "overlap", way=way))
    assert list(answer["falls"].values()) == ANSWERS[read_as]


def test_falls_are_counted_scene_by_scene(own_tables):
    def drops_three_in_eight(scenes):
        return believer("shape", scenes, way=1.0 * (np.arange(len(scenes)) % 8 < 3))

    answer = ask_an_oracle(drops_three_in_eight)
    assert answer["fell"]["contact"] == [True] * 3 + [False] * 5
    assert (answer["falls"]["contact"], answer["theory"]) == (3 / 8, None)


def test_a_block_that_vanishes_from_one_problem_alone_spoils_the_theory(own_tables):
    def loses_those_that_touch(scenes):
        imagined = d.film(scenes)
        imagined.poses[8:16, d.RELEASE :, 0] = 999  # the second problem's blocks leave the picture
        return imagined

    answer = ask_an_oracle(loses_those_that_touch)
    assert (answer["draws_block"], answer["theory"]) == (False, None)


def test_neither_a_faint_haze_nor_the_lower_block_is_taken_for_the_upper_one():
    alike = {"lift": 1.2, "hue_step": 0.15}  # high up, and of nearly the same colour
    clips = d.film(d.sample_scenes(8, ranges=SQUARE | d.HOVERING | alike))
    ends = d.draw(clips.frames([0, 0]))
    ends[:, 1, :, 50:] = ends[:, 1, :, 50:].lerp(clips.colours[:, 1, :, None, None], 0.1)
    seen = d._read_out(ends, clips)
    assert not seen.fell.any()
    assert torch.allclose(seen.row, 31.5 - clips.poses[:, 0, 1], atol=0.3)


@pytest.mark.parametrize("share_drawn, seen", [(0.4, 0), (0.6, 1)])
def test_a_gap_that_is_not_seen_is_told_from_a_block_that_is_left_hanging(
    share_drawn, seen, own_tables
):
    def hangs(scenes):
        lowered = scenes.copy()
        lowered["lift"][scenes["supported"] >= 1] *= share_drawn
        return believer("middle", lowered)

    answer = ask_an_oracle(hangs)
    assert (answer["fell"]["hovering"], answer["draws_gap"]) == ([False] * 8, seen)


def test_a_predictor_that_draws_no_block_holds_no_theory(model, world, quickly, own_tables):
    mean_picture = d.draw(d.film(world[:16])).mean(dim=0)

    def ignores_its_input(held, frames):
        return mean_picture[frames].expand(len(held), -1, -1, -1, -1)

    def lets_it_vanish(held, frames):
        return torch.stack([held[:, 0], torch.full_like(held[:, 0], d.WALL)], dim=1)

    def paints_it_dark(held, frames):
        return torch.full_like(held[:, :2], 0.001)

    for predictor in (model.predict, ignores_its_input, lets_it_vanish, paints_it_dark):
        answer = d.ask(predictor, d.make_questions())
        assert (answer["theory"], answer["draws_block"]) == (None, False)


@pytest.mark.parametrize("theory", ANSWERS)
def test_a_theory_fits_only_if_every_problem_is_within_a_quarter_of_it(theory, own_tables):
    falls = dict(zip(PROBLEMS, ANSWERS[theory]))
    for problem, share in falls.items():  # "resting" too, which no theory lists
        assert d._theory(falls | {problem: abs(share - 0.25)}) == theory
        assert d._theory(falls | {problem: abs(share - 0.26)}) is None


def test_a_question_of_ones_own_is_answered_and_analysed(quickly, own_tables):
    asked = []

    def nothing_falls(held, frames):
        asked.append(frames[-1])
        return held[:, :2]

    mine = d.film(d.sample_scenes(8, ranges=d.FLOATING)).frames(range(15))  # of any length
    answer = d.ask(nothing_falls, d.make_questions() | {"mine": mine})
    predictions = d.analyse([pupil([9] * 4)], [[answer] * 31])["predictions"]
    assert (predictions["falls"]["mine"], predictions["truth"]["mine"]) == ([[0] * 31], 1)
    assert asked[-2:] == [d.FRAMES - 1, 14]


def test_the_other_questions_are_each_rules_fall_in_its_other_scenes(quickly, own_tables):
    questions = d.make_other_questions()
    assert list(questions) == list(RULES) and not questions.keys() - d.make_questions().keys()
    for name, rule in RULES.items():
        alone = d.film(d.sample_scenes(8, ranges=rule.test | OTHER_SCENES[name]))
        assert torch.allclose(questions[name].poses, alone.poses)

    simulated = iter(questions.values())
    answer = d.ask(lambda held, frames: d.draw(next(simulated).frames(frames)), questions)
    assert answer["draws_block"] and answer["falls"] == dict.fromkeys(RULES, 1)


def test_a_mistyped_theory_or_a_faulty_predictor_is_named(model, monkeypatch, quickly, own_tables):
    with pytest.raises(d.UserError, match="frames"):
        d.ask(lambda held, frames: model.predict(held), d.make_questions())
    monkeypatch.setitem(d.THEORIES, "mine", ["contcat"])
    with pytest.raises(d.UserError, match="contcat"):
        d.ask(model.predict, d.make_questions())


def test_a_stage_whose_theory_was_renamed_is_named(own_tables):
    d.THEORIES["from above"] = d.THEORIES.pop("type")
    with pytest.raises(d.UserError, match="STAGES.*'type'"):
        d._theory(dict.fromkeys(PROBLEMS, 0))


# ==== 11. Verdicts


def pupil(onsets, control_onsets=None, sizes=(20, 20, 20, 20)):
    """What `evaluate` would say over 31 epochs, of one who gains each rule on cue."""
    history = [{} for _ in range(31)]
    for name, onset, control, size in zip(RULES, onsets, control_onsets or onsets, sizes):
        for epoch, scores in enumerate(history):
            scores[name] = {
                "delta_kl": size * (epoch >= onset) + math.sin(epoch),
                "accuracy": 1 if epoch >= onset else 0.5,
                "control_accuracy": 1 if epoch >= control else 0.5,
            }
    return history


def theorist(*theories):
    """What `ask` would say over 31 epochs, of one who holds these theories for 5 epochs each."""
    history, truth = [], dict(zip(PROBLEMS, ANSWERS["shape"]))
    for epoch in range(31):
        theory = theories[min(epoch // 5, len(theories) - 1)]
        answer = {"theory": theory, "falls": dict(zip(PROBLEMS, ANSWERS[theory]))}
        history.append(answer | {"truth": truth, "draws_block": epoch > 0, "draws_gap": 0.4})
    return history


def test_an_onset_needs_three_passes_in_a_row():
    assert d._onset(np.array([0.9, 0.9, 0.5, 0.75, 0.8, 0.9, 0.1])) == 3
    assert d._onset(np.array([0.5, 0.5, 0.5, 0.9, 0.9])) is None
    assert d._onset(np.array([0.5, 0.5, 0.9, 0.9, 0.9])) == 2


def test_an_onset_waits_for_both_tests():
    history = pupil([4, 8, 20, 24], control_onsets=[10, 14, 3, 6])
    rules = d.analyse([history])["rules"]
    assert [rule["onset"][0] for rule in rules.values()] == [10, 14, 20, 24]


def test_each_seeds_slope_error_and_p_are_those_of_its_own_curve():
    histories = [pupil([onset] * 4, sizes=[1] * 4) for onset in (5, 25)]
    rule = d.analyse(histories)["rules"]["type"]
    for i, history in enumerate(histories):
        y = [scores["type"]["delta_kl"] for scores in history[1:]]
        (slope, _), covariance = np.polyfit(range(1, 31), y, deg=1, cov=True)
        assert (rule["slope"][i], rule["stderr"][i] ** 2) == pytest.approx(
            (slope, covariance[0, 0])
        )
        assert rule["p"][i] == pytest.approx(scipy.stats.pearsonr(range(30), y).pvalue)


def row(label, results):
    """The cells of the summary's rows whose label fits a pattern: usual scenes, and then others."""
    lines = re.findall(rf"(?m)^{label}(?::|  ) *(.*)", d.summarise(results, legends=False))
    return [re.split("  +", line) for line in lines]


def verdicts(results):
    """The table that ends the summary: for each question, its cells."""
    _, *lines = d.summarise(results).split("\n\n")[-1].splitlines()
    return {question: cells for question, *cells in (re.split("  +", line) for line in lines)}


def count(question, results):
    """How many networks the summary counts, in the usual scenes."""
    word = verdicts(results)[question][0].split()[0]
    return int({"yes": 1, "no": 0}.get(word, word))


THIRTY_EPOCHS = replace(TINY, epochs=30)  # as a pupil has
SLOPES, EARLY, PASSED = d._SLOPES_IN_ORDER, d._EARLY_FIRST, d._PASSED
ONSETS, FALLS, STAGE = d._ONSETS_IN_ORDER, d._FALLS_FIRST, d._STAGE
EQUAL_SLOPES = pytest.mark.filterwarnings("ignore:Precision loss")  # in a t-test of equal slopes


def test_snapshots_that_are_not_one_an_epoch_for_every_seed_are_refused():
    history, answers = pupil([9] * 4), theorist("shape")
    for tables in (
        {"scores": [history[::2]], "config": THIRTY_EPOCHS},
        {"scores": [history[1:]], "config": THIRTY_EPOCHS},
        {"scores": [history, history[:20]]},
        {"scores": [history], "answers": [answers[::2]]},
        {"scores": [history, history], "other_scores": [history]},
    ):
        with pytest.raises(d.UserError, match="epochs 0 to 30"):
            d.analyse(**tables)


def test_a_rule_or_a_problem_that_only_one_seed_has_is_refused():
    history, answers = pupil([9] * 4), theorist("shape")
    with pytest.raises(d.UserError, match="mine"):
        d.analyse([history, [scores | {"mine": scores["type"]} for scores in history]])

    more = [answer | {"falls": answer["falls"] | {"mine": 1}} for answer in answers]
    with pytest.raises(d.UserError, match="mine"):
        d.analyse([history, history], [answers, more])


def test_of_all_24_orders_one_is_the_babies_and_four_have_the_early_rules_first(own_tables):
    results = d.analyse([pupil(order) for order in itertools.permutations([16, 19, 22, 25])])
    assert (count(SLOPES, results), count(ONSETS, results), count(EARLY, results)) == (1, 1, 4)


@pytest.mark.parametrize(
    "onsets, early_first",
    [([8, 8, 9, 9], 1), ([7, 8, 8, 9], 0), ([3, 6, 9, 99], 1), ([3, 99, 99, 99], 0)],
)
def test_a_tie_is_in_no_order_and_a_rule_that_is_never_passed_comes_last(
    onsets, early_first, own_tables
):
    assert count(EARLY, d.analyse([pupil(onsets)])) == early_first


@pytest.mark.parametrize(
    "onsets, in_order",
    [([3, 4, 5, 6], 1), ([3, 3, 5, 6], 0), ([3, 4, 6, 5], 0), ([3, 4, 5, 99], 0), ([99] * 4, 0)],
)
def test_the_whole_order_needs_an_onset_for_every_rule_and_no_tie(onsets, in_order, own_tables):
    assert count(ONSETS, d.analyse([pupil(onsets)])) == in_order


def test_equal_slopes_are_not_in_the_babies_order(own_tables):
    assert count(SLOPES, d.analyse([pupil([16, 16, 22, 25])])) == 0


@EQUAL_SLOPES
def test_rules_of_the_same_age_may_come_either_way_round_but_both_before_the_next(own_tables):
    d.RULES["type"] = RULES["contact"]
    results = d.analyse([pupil([contact, 18, 22, 25]) for contact in (16, 18, 20, 23)])
    assert count(SLOPES, results) == count(EARLY, results) == count(ONSETS, results) == 3


def test_slopes_can_show_the_babies_order_when_the_onsets_are_its_reverse(own_tables):
    results = d.analyse([pupil([14, 11, 8, 5], sizes=(80, 40, 20, 10))])
    assert (count(SLOPES, results), count(EARLY, results), count(ONSETS, results)) == (1, 0, 0)


def test_a_rule_whose_age_is_not_known_takes_no_part_in_the_order(own_tables):
    history = [scores | {"sink": scores["type"]} for scores in pupil([16, 19, 22, 25])]
    results = d.analyse([history])
    assert row(".*months", results) == [["3", "5", "6.5", "12.5", "?"]]
    assert count(SLOPES, results) == count(EARLY, results) == count(ONSETS, results) == 1


def test_an_event_of_ones_own_is_analysed_summarised_and_plotted(own_tables):
    resting = d.film(d.sample_scenes(2, ranges=d.ON_TOP))
    sinking = replace(resting, poses=resting.poses.clone())
    sinking.poses[:, :, 1] -= torch.arange(d.FRAMES) / 2
    stimuli = {"sink_expected": resting, "sink_violated": sinking, "sink_control": resting}

    history = [
        d.evaluate(sees_only_motion, {key: d.draw(each) for key, each in stimuli.items()})
    ] * 5
    results = d.analyse([history], other_scores=[history])
    assert verdicts(results) == {PASSED: ["yes", "yes"]}  # one rule has no order
    assert "sink" in curves_by_label(d.plot(results)["other_scenes"].axes[1])


@EQUAL_SLOPES
def test_the_summarys_tables_tell_what_was_planted():
    usual = [pupil([onset, 9, 9, 9]) for onset in (2, 3, 4, 8, 99)]
    usual[1][-1]["type"]["control_accuracy"] = 0  # it had the rule, and forgets it
    results = d.analyse(usual, other_scores=[pupil([6, 7, 8, 99])] * 5)

    slope, error = (float(row(label, results)[0][0]) for label in ("slope", r"\+/-"))
    slopes = results["rules"]["contact"]["slope"]
    interval = scipy.stats.ttest_1samp(slopes, 0).confidence_interval()
    assert (slope - error, slope + error) == pytest.approx(interval, abs=0.01)

    assert row(".*paper.*slope", results)[0] == ["0.390", "0.261", "0.170", "0.059"]
    assert row("accuracy", results)[0] == ["0.90", "1.00", "1.00", "1.00"]
    assert row("control", results)[0] == ["0.90", "0.80", "1.00", "1.00"]
    assert row("passed.*?", results)[0] == ["4 of 5"] * 2 + ["5 of 5"] * 2
    assert row("onset.* 5", results)[0] == ["never", "9", "9", "9"]
    assert row("median onset", results) == [["4", "9", "9", "9"], ["6", "7", "8", "never"]]
    assert verdicts(results)[PASSED] == ["3 of 5", "0 of 5"]
    assert max(map(len, d.summarise(results).splitlines())) <= 80


def test_a_lone_networks_table_has_its_own_error_p_and_verdict():
    history = pupil([9, 9, 9, 99], sizes=[1] * 4)
    history[-1]["contact"]["accuracy"], history[-1]["type"]["accuracy"] = 0.75, 0.74
    results = d.analyse([history], config=THIRTY_EPOCHS)
    fit = scipy.stats.linregress(range(30), [scores["type"]["delta_kl"] for scores in history[1:]])
    assert float(row(r"\+/-", results)[0][1]) == pytest.approx(fit.stderr, rel=0.05)
    assert row("p", results)[0][1] == f"{fit.pvalue:.1g}"
    assert row("passed.*?", results) == [["yes", "no", "yes", "no"]]
    assert results["config"]["probes"] == TINY.probes


def test_with_several_networks_p_comes_from_the_seeds_as_the_interval_does():
    """Each curve rises or falls very surely, but the seeds disagree."""
    results = d.analyse([pupil([15] * 4, sizes=[size] * 4) for size in (90, -40, 30)])
    slopes = results["rules"]["type"]["slope"]
    t = np.mean(slopes) / np.std(slopes, ddof=1) * 3**0.5
    p = 1 - t / (2 + t**2) ** 0.5  # Student's t has this closed form for two degrees of freedom
    assert row("p", results)[0][1] == f"{p:.1g}"
    assert max(results["rules"]["type"]["p"]) < 1e-6


def test_a_network_is_named_by_its_seed_if_the_results_have_one_for_each():
    histories = [pupil([4] * 4), pupil([9] * 4)]
    results = d.analyse(histories, config=replace(THIRTY_EPOCHS, seeds=(7, 0)))
    assert row("onset.* seed 7", results) + row("onset.* seed 0", results) == [["4"] * 4, ["9"] * 4]
    assert "seed" not in d.summarise(d.analyse(histories, config=THIRTY_EPOCHS))


def test_a_setting_that_json_cannot_hold_loses_no_results():
    assert d._plain({"folder": Path("mine"), "widths": np.arange(2)}) == {
        "folder": "mine",
        "widths": [0, 1],
    }


def test_the_glossary_can_be_left_out_and_nothing_else_goes_with_it():
    results = d.analyse([pupil([9] * 4)], [theorist("type")])
    assert d.summarise(results) == f"{d._GLOSSARY}\n\n{d.summarise(results, legends=False)}"


def dreamer(onsets, drawn_from=0):
    """What `ask` would say over 31 epochs, of one who begins to imagine each fall on cue."""
    history = theorist("stays")
    for epoch, answer in enumerate(history):
        answer["falls"] |= {name: 0.75 if epoch >= t else 0.74 for name, t in zip(RULES, onsets)}
        answer["draws_block"] = epoch >= drawn_from
    return history


@pytest.mark.parametrize(
    "cues, drawn_from, onsets, lead",
    [
        ([5, 2, 16, 12], 0, [5, 2, 16, 12], 7),
        ([5, 2, 16, 12], 14, [14, 14, 16, 14], 0),  # no fall is dated before the block is drawn
        ([9, 2, 6, 12], 0, [9, 2, 6, 12], -3),
        ([5, 2, 29, 99], 0, [5, 2, None, None], 31 - 5),  # "never" is the epoch after the last
        ([5, 99, 28, 12], 0, [5, None, 28, 12], 12 - 31),
    ],
)
def test_imagined_falls_are_dated_as_planted(cues, drawn_from, onsets, lead, own_tables):
    found = d.analyse([pupil([9] * 4)], [dreamer(cues, drawn_from)])["predictions"]
    assert [found["onsets"]["usual"][name] for name in RULES] == [[onset] for onset in onsets]
    assert found["onsets"]["usual"].keys() == {*RULES, "hovering"}  # what stays has no onset
    assert found["lead"] == {"usual": [lead]}


@EQUAL_SLOPES
def test_each_set_of_scenes_has_its_own_dates_and_leaves_the_other_alone(own_tables):
    scores, usual = [pupil([9] * 4)] * 2, [dreamer([1, 2, 5, 6]), dreamer([3, 4, 9, 99])]
    other = [dreamer([7, 8, 4, 9]), dreamer([99] * 4)]
    results = d.analyse(scores, usual, other_answers=other)
    assert results["predictions"]["lead"] == {"usual": [3, 5], "other": [-4, 0]}
    for key in ("falls", "draws_block", "theory"):
        assert results["predictions"][key] == d.analyse(scores, usual)["predictions"][key]

    _, in_usual, in_other = row("onset in network 2", results)
    assert row("Imagined.*?", results)[0] == [*RULES, "hovering"]
    assert (in_usual, in_other) == (["3", "4", "9", "never", "never"], ["never"] * 5)
    assert row("lead in epochs", results) == [["3, 5"], ["-4, none"]]


@pytest.mark.parametrize(
    "cues, drawn_from, lead",
    [
        ([1, 2, 3, 4], 0, "1"),
        ([1, 2, 2, 4], 0, "0"),  # a real tie
        ([1, 2, 3, 4], 99, "none"),  # it never draws the block
        ([1, 99, 99, 99], 0, "none"),
        ([1, 99, 28, 99], 0, "-3"),
    ],
)
def test_a_lead_is_given_as_a_number_unless_neither_end_has_an_onset(
    cues, drawn_from, lead, own_tables
):
    results = d.analyse([pupil([9] * 4)], [dreamer(cues, drawn_from)])
    assert row("lead in epochs", results) == [[lead]]
    assert count(FALLS, results) == (lead == "1")


def test_the_summary_names_the_falls_on_each_side_of_the_lead_and_those_left_out(own_tables):
    results = d.analyse([pupil([9] * 4)], [dreamer([1, 2, 3, 8])])
    d.RULES["hovering"] = RULES["contact"]  # a later edit does not change what was compared
    assert row("early falls", results) == [["contact, type"]]
    assert row("late falls", results) == [["overlap, shape"]]
    assert row("left out.*?", results) == [["hovering"]]


def test_a_rule_whose_fall_has_another_name_is_not_left_out_of_the_lead_in_silence(own_tables):
    d.RULES["amount"] = d.RULES.pop("overlap")
    scores = pupil([9] * 4)
    for snapshot in scores:
        snapshot["amount"] = snapshot.pop("overlap")

    results = d.analyse([scores], [dreamer([1, 2, 3, 8])])
    assert row("late falls", results) + row("lead in epochs", results) == [["shape"], ["6"]]
    assert row("left out.*?", results) == [["overlap, hovering, amount"]]


def test_the_usual_problems_say_when_the_block_is_drawn_in_both_sets_of_scenes(own_tables):
    usual, other = [dreamer([1] * 4, drawn_from=5)], [dreamer([2, 7, 2, 12], drawn_from=9)]
    onsets = d.analyse([pupil([9] * 4)], usual, other_answers=other)["predictions"]["onsets"]
    assert [onsets["other"][name] for name in RULES] == [[5], [7], [5], [12]]


@EQUAL_SLOPES
def test_the_summary_ends_with_a_count_for_each_question_in_each_set_of_scenes(own_tables):
    usual = [pupil([16, 19, 22, 25]), pupil([16, 19, 22, 99]), pupil([3, 3, 9, 99])]
    other = [pupil([14, 11, 8, 5], sizes=(80, 40, 20, 10))] * 3
    answers = [theorist("stays", "type", "shape"), theorist("middle"), theorist("shape")]
    other_answers = [dreamer([1, 1, 2, 2])] * 2 + [dreamer([2, 2, 2, 2])]
    results = d.analyse(usual, answers, other, other_answers=other_answers)
    assert verdicts(results) == {
        PASSED: ["1 of 3", "3 of 3"],
        SLOPES: ["2 of 3", "3 of 3"],
        EARLY: ["3 of 3", "0 of 3"],
        ONSETS: ["1 of 3", "0 of 3"],
        FALLS: ["1 of 3", "2 of 3"],
        STAGE: ["1 of 3"],
    }


def test_a_lone_network_gets_yes_or_no(own_tables):
    usual, other, falls = [pupil([3, 3, 9, 9])], [pupil([9] * 4)], [dreamer([2, 2, 2, 2])]
    results = d.analyse(usual, falls, other, other_answers=[dreamer([1, 1, 2, 2])])
    table = verdicts(results)
    assert (table[EARLY], table[FALLS], table[STAGE]) == (["yes", "no"], ["no", "yes"], ["no"])


def test_a_question_that_the_results_cannot_answer_is_left_out(own_tables):
    scores, answers = [pupil([3, 4, 5, 6])], [theorist("type")]
    assert list(verdicts(d.analyse(scores))) == [PASSED, SLOPES, EARLY, ONSETS]

    d.RULES = {name: RULES[name] for name in ("contact", "type")}  # no late rule has an age
    assert list(verdicts(d.analyse(scores, answers))) == [PASSED, SLOPES, ONSETS, STAGE]
    d.RULES = {}
    assert list(verdicts(d.analyse(scores, answers))) == [PASSED, STAGE]


@EQUAL_SLOPES
def test_training_is_said_to_fail_if_a_network_draws_no_block_at_the_end(own_tables):
    scores, answers = [pupil([9] * 4)] * 3, [theorist("shape") for _ in range(3)]
    assert row("Training failed", d.analyse(scores, answers)) == []

    answers[1][-1]["draws_block"] = False
    assert "1 of 3" in row("Training failed", d.analyse(scores, answers))[0][0]


def said_not_to_grow(results):
    line = "".join(re.findall(".*delta_kl.png.*", d.summarise(results)))
    return [name for name in RULES if name in line]


def test_surprise_that_is_noise_or_falls_or_is_flat_has_not_clearly_grown():
    history = pupil([15] * 4, sizes=(20, 0, -20, 0))
    for scores in history:
        scores["shape"]["delta_kl"] = 0  # which has no p at all
    results = d.analyse([history], other_scores=[pupil([15] * 4, sizes=[0] * 4)])
    assert said_not_to_grow(results) == ["type", "overlap", "shape"]


@pytest.mark.parametrize(
    "p, named",
    [([0.049], False), ([0.051], True), ([0.01, 0.9], False), ([0.01, 0.06, 0.06], True)],
)
def test_growth_is_unclear_if_most_networks_miss_it_by_their_own_p(p, named):
    """The slopes lie so far apart that the p over networks would be large."""
    results = d.analyse([pupil([15] * 4, sizes=[20 * 9**i] * 4) for i in range(len(p))])
    results["rules"]["type"]["p"] = p
    assert said_not_to_grow(results) == (["type"] if named else [])


def test_a_stage_counts_only_if_it_lasts_three_epochs_in_a_row(own_tables):
    assert d._holds_a_stage([None, "overlap", "overlap", "overlap"])
    assert not d._holds_a_stage(
        ["type", "type", None, "type", "contact", "shape", "shape", "shape"]
    )


# ==== 12. Figures


def curves_by_label(ax):
    return {line.get_label().split(" (")[0]: np.array(line.get_ydata()) for line in ax.lines}


def test_each_curve_is_drawn_under_its_own_label():
    onsets, control_onsets = [4, 8, 20, 24], [10, 14, 3, 6]
    baby = theorist("stays", "contact", "type", "overlap", "shape")
    figures = d.plot(d.analyse([pupil(onsets, control_onsets)], [baby]))

    left, right = map(curves_by_label, figures["accuracy"].axes)
    assert [np.argmax(left[name] == 1) for name in RULES] == onsets
    assert [np.argmax(right[name] == 1) for name in RULES] == control_onsets

    falls = curves_by_label(figures["development"].axes[0])
    first_falls = [np.nanargmax(falls[name][1:]) + 1 for name in PROBLEMS]
    assert first_falls == [5, 10, 15, 20, 1, 15, 5]
    assert list(falls["pass mark"]) == [d.PASS] * 2


def test_each_set_of_scenes_has_a_panel_of_falls_that_rise_where_they_are_dated(own_tables):
    usual, other = [dreamer([3, 3, 9, 9], drawn_from=5)], [dreamer([7, 7, 8, 8])]
    results = d.analyse([pupil([9] * 4)], usual, other_answers=other)
    panels = d.plot(results)["development"].axes
    assert [np.argmax(curves_by_label(ax)["type"] >= d.PASS) for ax in panels] == [5, 7]


@EQUAL_SLOPES
def test_the_gap_is_plotted_beside_the_hovering_fall_once_the_block_is_drawn(own_tables):
    answers = [theorist("type"), dreamer([1] * 4, drawn_from=12)]
    for epoch, answer in enumerate(answers[0]):
        answer["draws_gap"] = epoch / 30
    figure = d.plot(d.analyse([pupil([9] * 4)] * 2, answers))["development"]
    (gap,) = (line for line in figure.axes[0].lines if "gap" in line.get_label())
    epochs = np.arange(31)
    assert gap.get_ydata() == pytest.approx((epochs / 30 + 0.4 * (epochs >= 12)) / 2)
    assert gap.get_color() == colours_by_label(figure.axes[0].lines)["hovering"]


def colours_by_label(lines):
    return {line.get_label().split(" (")[0]: line.get_color() for line in lines}


def test_a_name_has_one_colour_though_the_two_sets_of_scenes_differ_in_their_rules(
    quickly, own_tables
):
    scores, answers = pupil([9] * 4), dreamer([1, 2, 3, 4])
    other_scores = [{"shape": snapshot["shape"]} for snapshot in scores]
    falls = {"shape": 1, "mine": 1}
    other_answers = [answer | {"falls": falls, "truth": falls} for answer in answers]
    figures = d.plot(d.analyse([scores], [answers], [other_scores], other_answers=[other_answers]))

    for name in ("other_scenes", "development"):
        usual, other = (colours_by_label(ax.lines) for ax in figures[name].axes[:2])
        assert usual["shape"] == other["shape"] != usual["contact"]
    legend = colours_by_label(figures["development"].legends[0].get_lines())
    assert legend == usual | other and legend["mine"] not in usual.values()


def test_figure_3_is_drawn_for_each_set_on_one_scale_with_its_band_and_bins(quickly, own_tables):
    steep, flat = pupil([9] * 4, sizes=[99] * 4), pupil([9] * 4)
    results = d.analyse([steep], other_scores=[flat])
    usual, other, *_ = d.plot(results)["other_scenes"].axes
    assert usual.get_ylim() == other.get_ylim()

    x = np.vander(np.arange(1, 31), 2)
    for ax, key in ((usual, "rules"), (other, "other_scenes")):
        y = results[key]["contact"]["delta_kl"][0][1:]
        line, covariance = np.polyfit(x[:, 0], y, deg=1, cov=True)
        width = 2.048407 * np.sqrt(np.diag(x @ covariance @ x.T))  # t(28), from a table
        band = ax.collections[0].get_paths()[0].vertices
        assert curves_by_label(ax)["contact"] == pytest.approx(x @ line)
        assert band[1:31, 1] == pytest.approx(x @ line - width, abs=1e-4)

        third_bin = ax.containers[2][0].get_xydata()[0]
        assert third_bin == pytest.approx([10.5, np.mean(y[8:12])])


def test_a_shock_in_the_first_epochs_does_not_squash_figure_3(quickly, own_tables):
    history = pupil([9] * 4)
    history[0]["type"]["delta_kl"], history[1]["type"]["delta_kl"] = -800, -300
    figures = d.plot(d.analyse([history], other_scores=[history]))
    for name in ("delta_kl", "other_scenes"):
        bottom, top = figures[name].axes[0].get_ylim()
        assert -20 < bottom < -1 and 21 < top < 30  # all of the rest lies from -1 to 21


def test_the_loss_figure_has_the_mean_training_and_held_out_loss():
    losses = {"train_loss": [[None, 8], [None, 6]], "val_loss": [[9, 4], [9, 2]]}
    figure = d.plot(d.analyse([pupil([9] * 4)]) | {"losses": losses})["loss"]
    curves = {label.split(",")[0]: y for label, y in curves_by_label(figure.axes[0]).items()}
    assert curves["training"][1] == 7
    assert curves["held-out"].tolist() == [9, 3]


def test_figure_2_shows_each_videos_surprise(model, stimuli):
    plt.close("all")  # or Matplotlib warns of the many that are open
    curves = curves_by_label(d._surprise_figure(model, stimuli, "type").axes[0])
    for kind in d.KINDS:
        surprise = model.surprise(d.draw(stimuli[f"type_{kind}"]))
        assert curves[kind] == pytest.approx(surprise[0, 3:].numpy())


def test_frames_look_the_same_under_any_matplotlib_settings(video, tmp_path, own_tables):
    def pictures(settings):
        with plt.rc_context(settings):
            figure = d.show({"a fall": video[:1, 4:7]}, tmp_path / "film.gif")
            figure.canvas.draw()
        return bytes(figure.canvas.buffer_rgba()), (tmp_path / "film.gif").read_bytes()

    odd = {"image.origin": "lower", "image.aspect": "auto", "savefig.bbox": "tight"}
    strip, gif = pictures(odd | {"image.interpolation": "bicubic", "figure.facecolor": "black"})
    assert (strip, gif) == pictures({})
    assert gif.count(b"\x21\xf9\x04") == 3  # a GIF has such a header before each new frame


# ==== 13 to 15. The run folder and the command line: does a whole run still work?

FLAGS = ["--quick"]
for name, value in SETTINGS.items():
    FLAGS += [d._flag(name), *map(str, np.ravel(value))]


def cli(*arguments, module=d):
    return module.main(["--device", "cpu", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def same_weights(a, b, seed=0):
    return torch.equal(weights(d.Run(a).model(seed)), weights(d.Run(b).model(seed)))


def read(path):
    return json.loads(path.read_bytes(), parse_constant=pytest.fail)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A tiny run with the file's own tables, from start to figures, in an awkward place."""
    home = tmp_path_factory.mktemp("my résumé Ω")
    with pytest.MonkeyPatch.context() as patch:
        save_time(patch)
        patch.chdir(home)
        assert cli(*FLAGS) == 0
    return home / "runs/quick"


def test_a_command_gives_the_experiments_numbers_and_writes_only_its_folder(finished, quickly):
    results = read(finished / "results.json")
    losses = results.pop("losses")
    assert results == d.experiment(TINY, "cpu")
    (held_out,) = losses["val_loss"]
    assert held_out[3] < held_out[0]

    pictures = {"development", "delta_kl", "other_scenes", "accuracy", "loss", "imagination"}
    pictures |= {f"surprise_{name}" for name in d.RULES}
    assert {path.stem for path in finished.glob("figures/*")} >= pictures
    assert contents(finished.parents[1]) == contents(finished)


def stopped_before(name, *arguments, module=d):
    """Run a command, and press Ctrl-C just before it writes this file."""

    def write(path, data, write=module._write):
        if path.match(name):
            raise KeyboardInterrupt
        write(path, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_write", write)
        assert cli(*arguments, module=module) == 130


def test_a_stopped_run_goes_on_to_the_same_weights(finished, tmp_path, capsys, quickly):
    stopped_before("epoch-003.pt", "train", *FLAGS, "--out", tmp_path)
    capsys.readouterr()
    d.train(str(tmp_path), TINY, "cpu")  # the same command, as a notebook gives it
    assert re.findall(r"epoch (\d)/", capsys.readouterr().out) == ["3"]
    assert same_weights(tmp_path, finished)
