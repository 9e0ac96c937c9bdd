"""Does a network trained by gradient descent learn physics in the order that babies do?

Babies learn what holds a block up in four steps: it must touch something (contact, at 3 months),
from above (type of contact, 5), with enough of its base (overlap, 6.5), and with its weight over
the support (shape, 12.5). We know because they stare at events that break a rule they have, a
method called violation of expectation. Schulze Buschoff, Schulz and Binz (2022, arXiv 2209.12344;
"the paper") gave a network that test, as we do: film falling blocks, train a network to predict
the films, and after every epoch see whether impossible videos surprise it. We also ask it outright
what will happen, and see whether its mistakes are a baby's.

Sections 1 to 10 are the tutorial, and touch no disk. None uses a later one, but section 10 is a
good place to start: it is the whole experiment on one screen. The appendix can be skipped.

    The tutorial                                               The appendix
     1 Settings                                                11 Run folder
     2 Scenes        chance -> scenes                          12 Figures
     3 Physics       scenes -> poses                           13 Stages: train, probe, report
     4 Rasterizer    poses -> video                            14 Command line
     5 Probes        rules -> test videos -> scores
     6 Model         video -> surprise, or more video
     7 Learning      video -> weights
     8 Predictions   imagined video -> a theory
     9 Statistics    scores and theories -> the answer
    10 The whole experiment

Glossary
    scene       the numbers that describe two blocks and a camera, before anything moves
    pose        where the upper block is in one frame: x, y and angle
    clip        a scene and its 20 poses, ready to be drawn as a video
    rule        one of the things that babies learn about support
    probe       one test scene of a rule, shown as three videos (together, the stimuli):
                expected (the block falls), violated (it stays), control (it rightly stays)
    belief      the network's state after a frame: a memory h and a random code s
    prior       its guess at s before it sees the frame; the posterior is its guess after
    surprise    how far the frame moved that guess: the Kullback-Leibler divergence (KL) of
                posterior from prior, in nats (units of information, 1.44 bits each)
    observer    any function from videos to surprise per frame
    predictor   any function from the first frames of videos to the whole videos
    epoch       a fixed number of training clips; here it need not be a pass over all of them
    snapshot    the weights after an epoch; epoch 0 is the untrained network
    delta KL    the paper's score: surprise at violated minus surprise at expected
    accuracy    the share of probes where violated surprises more than expected;
                control accuracy is the share where it surprises more than the control
    theory      the pattern of falls that a baby of one age would predict

Shapes are written (n, T, 3): n scenes or clips, T = 20 frames. Names that start with an underscore
are private.
"""

import argparse
import csv
import io
import itertools
import json
import math
import numbers
import os
import re
import sys
import textwrap
import time
import traceback
import zipfile
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import Field, asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import matplotlib
import numpy as np
import scipy.stats
import torch
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

__version__ = "1.1.0"
Array = np.ndarray
Results = dict[str, Any]

# ==== 1. Settings =================================================================================
# One Config is one experiment, on any hardware. Each field is also a command-line flag. Skim them:
# the sections that use them explain them.


class UserError(ValueError):
    """A problem that the user can mend. The command line shows it as one line."""


def _setting(default: Any, allowed: tuple[float, float] | list[Any], text: str) -> Any:
    """A Config field with its help text. `allowed` is a (lowest, highest) pair or a list."""
    return field(default=default, metadata={"allowed": allowed, "help": text})


@dataclass(frozen=True)
class Config:
    """The settings. The defaults are the experiment that the README reports."""

    seeds: tuple[int, ...] = _setting((0, 1, 2, 3, 4), (0, 10**9), "one network for each")
    epochs: int = _setting(80, (3, 5000), "snapshots to take; a regression needs three")

    # The data
    train_size: int = _setting(1024, (1, 5 * 10**6), "clips in one epoch")
    pool: int = _setting(32768, (1, 5 * 10**6), "distinct clips, which the epochs take in turn")
    val_size: int = _setting(256, (1, 10**5), "held-out clips")
    stacks: float = _setting(0.8, (0, 1), "share of clips that start with the block on top")
    probes: int = _setting(128, (1, 2048), "test scenes per rule")

    # The network and its loss
    networks: str = _setting("small", ["small", "residual"], "the encoder and decoder")
    beta: float = _setting(1.0, (1e-6, 1e4), "weight of the KL term in the loss")
    free_nats: float = _setting(1.0, (0, 1e4), "KL per frame below which the loss is flat")
    pixel_variance: float = _setting(2.0, (1e-4, 1e4), "the noise that the loss assumes in a pixel")
    pixel_stride: int = _setting(32, [1, 2, 4, 8, 16, 32, 64], "the loss scores 1 pixel in N")

    # The descent
    optimizer: str = _setting("muon", ["muon", "adam"], "the kind of gradient step")
    schedule: str = _setting("ramp", ["ramp", "steps"], "lr up then down, or / 10 every 50 epochs")
    lr: float = _setting(4e-3, (1e-9, 1e3), "highest learning rate")
    batch_size: int = _setting(16, (1, 4096), "clips in one gradient step")
    recipe: str = _setting("plain", ["plain", "centred"], "centred frames and a quicker Adam")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = _checked_setting(setting, getattr(self, setting.name))
            object.__setattr__(self, setting.name, value)  # the way to write to a frozen dataclass
        if self.batch_size > self.train_size:
            raise UserError(
                f"--batch-size {self.batch_size} is more than --train-size {self.train_size}"
            )


def _checked_setting(setting: Field, value: Any) -> Any:
    """The value in plain Python types (NumPy's are welcome), or an error that names the flag."""
    allowed = setting.metadata["allowed"]
    if setting.name != "seeds":
        return _checked_value(setting.name, value, type(setting.default), allowed)

    given = value if np.iterable(value) else [value]
    seeds = [_checked_value("seeds", seed, int, allowed) for seed in given]
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"--seeds needs one or more, without repeats, not {value}")
    return tuple(sorted(seeds))


def _checked_value(name: str, value: Any, kind: type, allowed: Any) -> Any:
    family = {int: numbers.Integral, float: numbers.Real, str: str}[kind]
    right_kind = isinstance(value, family) and not isinstance(value, bool)
    if isinstance(allowed, list):
        valid = right_kind and value in allowed
        wanted = f"one of {allowed}"
    else:
        lowest, highest = allowed
        valid = right_kind and lowest <= value <= highest
        wanted = f"{lowest} to {highest} ({kind.__name__})"
    if not valid:
        raise UserError(f"{_flag(name)} must be {wanted}, not {value!r}")
    return kind(value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


PRESETS = {
    "quick": Config(seeds=(0,), epochs=12, pool=16384, val_size=128, probes=64),
    "default": Config(),
    # The small network, with the paper's optimiser and its loss as written.
    "adam": Config(
        epochs=120,
        train_size=512,
        val_size=128,
        probes=64,
        free_nats=0.0,
        pixel_variance=1.0,
        optimizer="adam",
        lr=2e-3,
        recipe="centred",
    ),
    # The paper's network and sizes too (its appendix A.2).
    "paper": Config(
        seeds=(0,),
        epochs=200,
        train_size=99_000,
        val_size=1000,
        networks="residual",
        free_nats=0.0,
        pixel_variance=1.0,
        pixel_stride=1,
        optimizer="adam",
        schedule="steps",
        lr=1e-3,
        batch_size=32,
    ),
}

# ==== 2. Scenes (the paper's A.1) =================================================================
# A scene is one row of random numbers, each uniform in its range, so narrowing a few ranges picks
# out a situation. Lengths are in units of about a metre. A choice between two things is a number
# from -1 to 1, of which only the sign counts; here `l_shaped`, `side` and `facing` are positive.
#
#                    column
#                     +--+ ^         `side`: the block is over the right edge, not the left.
#                     |  | height    `facing`: the column is at the outer end, not the inner.
#      foot { +-------+  | v         `supported`: the share of the base over the lower block. Past
#          +--+-----+----+               1, the block sits further in, at most in the middle.
#          |  <-- base -->           `gap` moves the block further out, and `lift` moves it up.
#          | lower  |                `foot` is a thickness and `column` a width. A square is an L
#       ---+--------+--------            whose foot and column both fill it.

Ranges = dict[str, tuple[float, float] | float]  # (lowest, highest), or a number to fix the value
RANGES: Ranges = {
    "lower_width": (0.7, 1.2),
    "lower_height": (0.8, 1.2),
    "l_shaped": (-1, 1),
    "square": (0.55, 0.85),  # the side of the block, if it is not an L
    "base": (0.8, 1.15),  # this and the next three, if it is
    "foot": (0.18, 0.28),
    "column": (0.3, 0.45),
    "height": (0.65, 1.0),
    "side": (-1, 1),
    "facing": (-1, 1),
    "supported": (0.1, 1.2),
    "gap": (0, 0),
    "lift": (0, 0),
    "hue": (0, 1),  # of the lower block, in turns of the colour wheel
    "hue_step": (0.15, 0.85),  # from there to the upper block's, so that the two always differ
    "pan_x": (-0.1, 0.1),  # the camera
    "pan_y": (-0.1, 0.1),
    "zoom": (0.95, 1.05),
    "roll": (-0.04, 0.04),  # radians
}
FLOATING: Ranges = {"supported": (0, 0), "gap": (0.15, 0.4), "lift": (-0.4, 0.3)}  # in mid-air
TOUCHING: Ranges = {"supported": (0, 0), "lift": (-0.4, -0.15)}  # against the lower block's side
NEAR_EDGE: Ranges = {"supported": (0.3, 0.7)}  # close calls, which teach the most

# Each use of scenes has its own fixed stream of random numbers: every network meets the same data.
_TRAINING, _VALIDATION, _PROBES, _QUESTIONS = 1, 2, 3, 4


def sample_scenes(n: int, seed: int | list[int] = 0, ranges: Ranges | None = None) -> Array:
    """n scenes, as a structured array: scenes["gap"] holds the n gaps.

    With one seed, only what `ranges` overrides can differ.
    """
    rng = np.random.default_rng(seed)
    scenes = np.zeros(n, dtype=[(name, float) for name in RANGES])
    for name, limits in (RANGES | (ranges or {})).items():
        lowest, highest = _checked_range(name, limits)
        scenes[name] = rng.uniform(lowest, highest, n)

    is_l = scenes["l_shaped"] > 0
    for name in ("base", "foot", "column", "height"):
        scenes[name] = np.where(is_l, scenes[name], scenes["square"])
    return scenes


def training_scenes(config: Config) -> Array:
    """The pool of scenes that a network learns from, in the order that the epochs take them."""
    # Short epochs give frequent snapshots; a pool larger than one epoch prevents rote learning.
    pool = max(config.pool, config.train_size)
    ever_shown = config.epochs * config.train_size
    return _everyday_scenes(min(pool, ever_shown), config.stacks, _TRAINING)


def validation_scenes(config: Config) -> Array:
    """Scenes of the same mix, which no network learns from."""
    return _everyday_scenes(config.val_size, config.stacks, _VALIDATION)


def _everyday_scenes(n: int, stacks: float, stream: int) -> Array:
    """A shuffled mix: mostly stacks (the block on top), and the rest beside the support."""
    # The four kinds divide the stretch from 0 to 1; by default they get 40%, 40%, 10% and 10%.
    kinds: list[Ranges] = [{}, NEAR_EDGE, FLOATING, TOUCHING]
    borders = np.array([0, stacks / 2, stacks, (1 + stacks) / 2, 1])
    counts = np.diff(np.round(n * borders)).astype(int)

    parts = [sample_scenes(counts[i], [stream, i], ranges) for i, ranges in enumerate(kinds)]
    return np.random.default_rng(stream).permutation(np.concatenate(parts))


def _checked_range(name: str, limits: Any) -> tuple[float, float]:
    if name not in RANGES:
        raise UserError(f"scenes have no {name!r}; they have {list(RANGES)}")
    try:
        lowest, highest = np.broadcast_to(np.array(limits, dtype=float), 2)
    except (TypeError, ValueError):
        lowest = highest = math.nan
    if not -math.inf < lowest <= highest < math.inf:
        raise UserError(f"{name!r} must be a number or (lowest, highest), not {limits!r}")

    sizes = ("lower_width", "lower_height", "square", "base", "foot", "column", "height", "zoom")
    if name in sizes and (lowest < 0 or highest == 0):
        raise UserError(f"{name!r} is a size, and must be above 0, not {limits!r}")
    return lowest, highest


# ==== 3. Physics ==================================================================================
# The upper block is a rigid body of mass 1. Each small time step adds gravity to its velocity,
# finds where it touches something, gives it an impulse (a sudden kick) there just hard enough to
# stop it sinking in, and moves it. Resting, tipping and sliding all follow.
#
# A point or vector (x, y) is the complex number x + iy, because that makes turning easy:
#     a * exp(1j * angle)   is a turned anticlockwise by the angle, so 1j * a is a quarter turn;
#     a * u.conj()          is a as seen from a unit vector u: .real along u, and .imag across it.
# Every array here has shape (n,), an entry for each scene: all of them are simulated at once.

FRAMES = 20
RELEASE = 4  # the block is held in frames 0 to 3, so that an observer can take the scene in
FRAME_TIME = 0.07  # seconds: a tumble just fits in a clip
GRAVITY = 9.81  # units / s^2
FRICTION = 0.7  # the most friction per unit of push: enough that a block tips before it slides
SUBSTEPS = 8  # time steps a frame: the fastest corner moves under a pixel in each
SWEEPS = 8  # passes over the contacts in a time step, since each impulse upsets the others
TOUCH = 1e-3  # units: surfaces this close count as touching
_CONTACTS = 8  # two points, for each of foot and column, against each of floor and lower block


class _Box(NamedTuple):
    centre: Array
    half_width: Array
    half_height: Array
    turn: Array  # exp(1j * angle): the unit vector along its width


class _Contact(NamedTuple):
    """A place where the block touches something, or soon may."""

    point: Array
    normal: Array  # the unit vector along which the surface pushes the block
    clearance: Array  # the distance still to go


class _Line(NamedTuple):
    """A direction through a point of the block, along which an impulse can act."""

    direction: Array  # a unit vector
    lever: Array  # how far the line passes from the centre of mass; positive turns anticlockwise
    mass: Array  # how heavy the block feels when pushed along it: 1 at most, since it may also turn


@dataclass
class _Body:
    """The upper block."""

    boxes: list[_Box]  # the foot and the column, upright, measured from the centre of mass
    inertia: Array  # the moment of inertia, which is to spin what mass is to velocity
    position: Array  # of the centre of mass
    angle: Array
    velocity: Array
    spin: Array  # radians a second

    def speed(self, line: _Line) -> Array:
        """How fast the block's point on the line is moving along it."""
        return _dot(self.velocity, line.direction) + self.spin * line.lever

    def receive(self, impulse: Array, line: _Line) -> None:
        """An impulse moves the block and, unless it is aimed at the centre of mass, turns it."""
        self.velocity += impulse * line.direction
        self.spin += impulse * line.lever / self.inertia

    def line(self, point: Array, direction: Array) -> _Line:
        # By the last two methods, an impulse of 1 adds 1 + lever^2 / inertia to the speed along
        # the line. Mass is impulse per speed gained, so it is the inverse of that.
        arm = point - self.position
        lever = _dot(1j * arm, direction)  # the cross product of arm and direction
        return _Line(direction, lever, mass=1 / (1 + lever**2 / self.inertia))


def simulate(scenes: Array) -> Array:
    """Let go of the upper block. Returns poses (n, T, 3): centre of mass x and y, and angle."""
    body = _upper_block(scenes)
    obstacles = _fixed_boxes(scenes)
    dt = FRAME_TIME / SUBSTEPS

    # The impulses at each contact, which one time step hands to the next as a first guess.
    pushes = np.zeros((_CONTACTS, len(scenes)))
    frictions = np.zeros((_CONTACTS, len(scenes)))

    poses = []
    for frame in range(FRAMES):
        for _ in range(SUBSTEPS):
            # First the velocity, and then the position from the new velocity: semi-implicit Euler.
            body.velocity -= 1j * GRAVITY * dt
            _solve(body, _find_contacts(body, obstacles), pushes, frictions, dt)

            if frame < RELEASE:  # held still, while the first guesses settle
                body.velocity[:] = 0
                body.spin[:] = 0
            body.position += body.velocity * dt
            body.angle += body.spin * dt

        poses.append(np.stack([body.position.real, body.position.imag, body.angle], axis=1))
    return np.stack(poses, axis=1)


def _solve(
    body: _Body, contacts: list[_Contact], pushes: Array, frictions: Array, dt: float
) -> None:
    """Give the body the impulses that stop it sinking in, and those of friction.

    One contact alone is easy: its impulse is the mass felt there times the speed to be removed.
    But that upsets the other contacts, so they take turns, SWEEPS times ("sequential impulses").
    `pushes` and `frictions`, (contacts, n), hold each contact's total so far, and change in place.
    """
    normals = [body.line(contact.point, contact.normal) for contact in contacts]
    tangents = [body.line(contact.point, 1j * contact.normal) for contact in contacts]

    # A contact may close its clearance in this step, and no more. So nothing ever has to be pushed
    # back out, which would add energy.
    speed_limits = [np.maximum(contact.clearance, 0) / dt for contact in contacts]

    # Warm start: where contact lasts, the last step's impulses are nearly right again. But not
    # after an impact. At rest, a scene's pushes just cancel one step of gravity on a mass of 1,
    # which is GRAVITY * dt; twice that marks an impact.
    no_impact = pushes.sum(axis=0) < 2 * GRAVITY * dt
    for i, contact in enumerate(contacts):
        lasting = no_impact & (contact.clearance < TOUCH)
        pushes[i] = np.where(lasting, pushes[i], 0)
        frictions[i] = np.where(lasting, frictions[i], 0)
        body.receive(pushes[i], normals[i])
        body.receive(frictions[i], tangents[i])

    for _ in range(SWEEPS):
        for i, (normal, tangent) in enumerate(zip(normals, tangents)):
            # The push removes any approach beyond the limit. A surface cannot pull, so the total
            # stays at 0 or more, though one sweep may take back some of what the last one gave.
            too_fast = -body.speed(normal) - speed_limits[i]
            push = np.maximum(pushes[i] + normal.mass * too_fast, 0)
            body.receive(push - pushes[i], normal)
            pushes[i] = push

            # Friction stops the sliding, but its total is at most FRICTION times the push's
            # (Coulomb's law).
            sliding = body.speed(tangent)
            grip = FRICTION * push
            friction = np.clip(frictions[i] - tangent.mass * sliding, -grip, grip)
            body.receive(friction - frictions[i], tangent)
            frictions[i] = friction


def _find_contacts(body: _Body, obstacles: list[_Box]) -> list[_Contact]:
    """Every place where the block may touch an obstacle. Any order would do, if it is fixed."""
    turn = np.exp(1j * body.angle)
    firsts, lasts = [], []
    for obstacle in obstacles:
        for box in body.boxes:
            moved = box._replace(centre=body.position + box.centre * turn, turn=turn)
            first, last = _contacts_between(moved, obstacle)
            firsts.append(first)
            lasts.append(last)
    return firsts + lasts


def _contacts_between(a: _Box, b: _Box) -> list[_Contact]:
    """The two points (*) where box a may touch box b: the ends of the stretch their sides share.

    normal, height    +---------+
         ^            |    a    |       Testing corners instead would let flush blocks
         |         +--*----*----+       of equal width slip through each other.
    <----+         |   b   |
    place          +-------+

    We turn the page until the normal points up, and give each point a height and a place. The
    pair is kept as height + i * place; times `normal`, that is the point in the world again.
    """
    normal = _separating_axis(a, b)
    side_a = _facing_side(a, -normal, up=normal)
    side_b = _facing_side(b, normal, up=normal)
    first = np.maximum(side_a.first, side_b.first)
    last = np.minimum(side_a.last, side_b.last)

    contacts = []
    for place in (first, last):
        height = side_a.height_at(place)
        clearance = height - side_b.height_at(place)
        clearance = np.where(first < last, clearance, np.inf)  # with no shared stretch, no touch
        point = (height + 1j * place) * normal  # back in the world's axes
        contacts.append(_Contact(point, normal, clearance))
    return contacts


def _separating_axis(a: _Box, b: _Box) -> Array:
    """The direction from b to a along which they are furthest apart, or overlap least.

    If two boxes are apart, the space between them shows along one of their four edge directions.
    """
    offset = a.centre - b.centre
    axes = [1j * b.turn, b.turn, 1j * a.turn, a.turn]
    spaces = [abs(_dot(offset, axis)) - _reach(a, axis) - _reach(b, axis) for axis in axes]
    best = np.choose(np.argmax(spaces, axis=0), axes)
    return best * np.copysign(1, _dot(offset, best))


def _reach(box: _Box, direction: Array) -> Array:
    """How far the box extends from its centre along a unit direction."""
    seen = direction * box.turn.conj()
    return box.half_width * abs(seen.real) + box.half_height * abs(seen.imag)


class _Side(NamedTuple):
    """One side of a box, measured as heights along a normal and places across it."""

    first: Array  # the places where it starts and ends
    last: Array
    middle: Array  # its midpoint: height + i * place
    slope: Array  # height per place

    def height_at(self, place: Array) -> Array:
        return self.middle.real + (place - self.middle.imag) * self.slope


def _facing_side(box: _Box, direction: Array, up: Array) -> _Side:
    """The side of the box that looks most nearly along `direction`, with heights along `up`."""
    seen = direction * box.turn.conj()
    left_or_right = abs(seen.real) > abs(seen.imag)  # else it is the top or the bottom
    outward = np.where(left_or_right, np.sign(seen.real), 1j * np.sign(seen.imag))
    outward = box.turn * outward  # from the box's own axes back to the world's
    depth = np.where(left_or_right, box.half_width, box.half_height)
    half_length = np.where(left_or_right, box.half_height, box.half_width)

    # Times up.conj(), a point's .real is along `up` (its height), and .imag across it (its place).
    middle = (box.centre + outward * depth) * up.conj()
    to_end = 1j * outward * half_length * up.conj()
    spread = abs(to_end.imag)
    return _Side(middle.imag - spread, middle.imag + spread, middle, to_end.real / to_end.imag)


def _dot(a: Array, b: Array) -> Array:
    return a.real * b.real + a.imag * b.imag


def _upright_box(centre: Array, width: Array, height: Array) -> _Box:
    return _Box(centre, width / 2, height / 2, turn=np.ones_like(centre))


def _fixed_boxes(scenes: Array) -> list[_Box]:
    """The floor, whose top is y = 0, and the lower block, which stands on it at x = 0."""
    vast = np.full(len(scenes), 20.0)  # far more than the camera sees
    width, height = scenes["lower_width"], scenes["lower_height"]
    return [_upright_box(-0.5j * vast, vast, vast), _upright_box(0.5j * height, width, height)]


def _upper_block(scenes: Array) -> _Body:
    """The block as the sketch in section 2 has it, at rest."""
    base = scenes["base"]

    # The foot and the column overlap, which leaves no seam to catch on. So the corner that they
    # share enters the sums as a third box, of negative mass. These arrays are (3 boxes, n).
    widths = np.stack([base, scenes["column"], scenes["column"]])
    heights = np.stack([scenes["foot"], scenes["height"], scenes["foot"]])
    areas = widths * heights * np.array([[1], [1], [-1]])
    masses = areas / areas.sum(axis=0)

    # Each box is flush with the column's end of the base. Measure from the middle of the base.
    column_end = np.copysign(1, scenes["side"] * scenes["facing"])  # 1 is right, -1 is left
    centres = column_end * (base - widths) / 2 + 0.5j * heights
    centre_of_mass = (masses * centres).sum(axis=0)
    centres = centres - centre_of_mass

    # A box's inertia about its own centre, plus its distance squared (the parallel axis theorem).
    own_inertia = (widths**2 + heights**2) / 12
    inertia = (masses * (own_inertia + abs(centres) ** 2)).sum(axis=0)

    # The base's inner end is base * supported inside the edge, and its middle is base / 2 further
    # out. That never passes the lower block's middle, so a wide base may get less than it asked.
    edge = scenes["lower_width"] / 2
    distance = np.maximum(0, edge + scenes["gap"] + base * (0.5 - scenes["supported"]))
    x = np.copysign(distance, scenes["side"])
    y = scenes["lower_height"] + scenes["lift"]

    return _Body(
        boxes=[_upright_box(centres[i], widths[i], heights[i]) for i in range(2)],
        inertia=inertia,
        position=x + 1j * y + centre_of_mass,
        angle=np.zeros(len(scenes)),
        velocity=np.zeros(len(scenes), dtype=complex),
        spin=np.zeros(len(scenes)),
    )


# ==== 4. Rasterizer ===============================================================================
# As video, 100,000 clips fill 25 GB; as poses, 24 MB. So we keep poses, on the training device, and
# draw each batch when it is needed. Everything in the picture is a box.

PIXELS = 64
VIEW = 4.0  # units across the picture
AIM = 0.8 + 1.4j  # the camera looks to the side where the block may fall, to keep it in view
WALL, FLOOR = 0.9, 0.7  # grays; against a light wall every hue stands out, which speeds learning
SATURATION, BRIGHTNESS = 0.85, 0.8  # of both blocks: vivid, and darker than the wall
_SCENES_AT_ONCE = 4096  # so that the simulator's working memory does not grow with n


class Clips(NamedTuple):
    """All that is needed to draw, in pixels from the middle of the picture, with y upwards."""

    room: Tensor  # (n, 1, 3) a pose for the room: where the world's origin lands, and its tilt
    poses: Tensor  # (n, T, 3) of the upper block
    boxes: Tensor  # (n, 4, 4) floor, lower block, foot, column: x, y, half width, half height
    colours: Tensor  # (n, 2, 3) lower and upper block: red, green, blue

    def pick(self, index: slice | Tensor) -> "Clips":
        """Some of the clips."""
        return Clips(*(part[index] for part in self))


def film(scenes: Array, device: str | torch.device = "cpu") -> Clips:
    """Simulate the scenes and look at them through their cameras."""
    if len(scenes) > _SCENES_AT_ONCE:
        return _joined([film(part, device) for part in _in_parts(scenes, _SCENES_AT_ONCE)])

    aim_x = np.copysign(AIM.real, scenes["side"]) + scenes["pan_x"]
    aim = aim_x + 1j * (AIM.imag + scenes["pan_y"])
    scale = scenes["zoom"] * PIXELS / VIEW  # pixels per unit
    roll = scenes["roll"]

    def to_camera(poses: Array) -> Array:
        """Poses (n, T, 3) in the world, as the camera sees them."""
        position = poses[..., 0] + 1j * poses[..., 1]
        position = (position - aim[:, None]) * scale[:, None]  # pan and zoom
        position = position * np.exp(1j * roll[:, None])
        angle = poses[..., 2] + roll[:, None]
        return np.stack([position.real, position.imag, angle], axis=-1)

    poses = to_camera(simulate(scenes))
    room = to_camera(np.zeros((len(scenes), 1, 3)))  # a body at rest at the origin

    boxes = []
    for box in _fixed_boxes(scenes) + _upper_block(scenes).boxes:
        row = [box.centre.real, box.centre.imag, box.half_width, box.half_height]
        boxes.append(np.stack(row, axis=1) * scale[:, None])

    hsv = np.full((len(scenes), 2, 3), [0, SATURATION, BRIGHTNESS])
    hsv[:, 0, 0] = scenes["hue"] % 1
    hsv[:, 1, 0] = (scenes["hue"] + scenes["hue_step"]) % 1
    colours = matplotlib.colors.hsv_to_rgb(hsv)

    parts = (room, poses, np.stack(boxes, axis=1), colours)
    return Clips(*(torch.tensor(part, dtype=torch.float32, device=device) for part in parts))


class _Reel(NamedTuple):
    """Videos without their repeats. Two frames in three repeat the last, so this saves much work.

    To apply f to every frame of the videos, compute f(reel.frames)[reel.shown].
    """

    frames: Tensor  # (N, ...) those that differ from the one before
    shown: Tensor  # (n, T) which of them each video shows at each time


def draw(clips: Clips) -> Tensor:
    """The videos, (n, T, 3, 64, 64) in 0 to 1."""
    n = len(clips.poses)
    reel = _draw_reel(Clips(*(part.expand(n, -1, -1) for part in clips)))  # one row can serve all
    return reel.frames[reel.shown]


def _draw_reel(clips: Clips) -> _Reel:
    """Paint from back to front. Each layer blends into the last by the share that it covers."""
    # The wall, the floor and the lower block are painted once for a whole clip.
    floor, lower = _room_coverage(clips)
    lower_colour, upper_colour = clips.colours.reshape(-1, 2, 3, 1, 1).unbind(dim=1)
    rooms = WALL + floor * (FLOOR - WALL)
    rooms = torch.lerp(rooms, lower_colour, lower)  # (n, 3, 64, 64)

    # A frame is settled by its clip's number and the block's pose. `_reel` drops the repeats from
    # any sequence, so we can find the new frames before drawing them.
    n, length, _ = clips.poses.shape
    clip_numbers = torch.arange(n, device=rooms.device).reshape(n, 1, 1).expand(n, length, 1)
    rows, shown = _reel(torch.cat([clip_numbers, clips.poses], dim=2))
    clip = rows[:, 0].long()  # rows is (N, 4): the clip's number, x, y and angle
    pose = rows[:, 1:]

    block = _block_coverage(pose, clips.boxes[clip])
    frames = rooms.index_select(0, clip).lerp_(upper_colour[clip], block)
    return _Reel(frames, shown)


def _room_coverage(clips: Clips) -> tuple[Tensor, Tensor]:
    """The share of each pixel under the floor, and under the lower block."""
    pose = clips.room[:, 0]
    return _coverage(pose, clips.boxes[:, 0]), _coverage(pose, clips.boxes[:, 1])


def _block_coverage(pose: Tensor, boxes: Tensor) -> Tensor:
    """The share of each pixel under the upper block: its foot or its column."""
    return torch.maximum(_coverage(pose, boxes[:, 2]), _coverage(pose, boxes[:, 3]))


def _coverage(pose: Tensor, box: Tensor) -> Tensor:
    """The share of each pixel, (N, 1, 64, 64), inside a box (N, 4) of a body at a pose (N, 3)."""
    x, y, angle = pose.reshape(-1, 3, 1, 1, 1).unbind(dim=1)
    box_x, box_y, half_width, half_height = box.reshape(-1, 4, 1, 1, 1).unbind(dim=1)

    # Where each pixel lies from the body: a row of offsets, and a column (rows count downwards).
    grid = torch.arange(PIXELS, device=pose.device) - (PIXELS - 1) / 2
    right = grid[None, :] - x
    up = -grid[:, None] - y

    # The same from the box's centre, along the box's own two axes.
    along_width = (right * angle.cos() - box_x) + up * angle.sin()
    along_height = (up * angle.cos() - box_y) - right * angle.sin()

    # Anti-aliasing: the share fades from 1 to 0 over the one pixel at each edge.
    within_width = (half_width + 0.5 - along_width.abs()).clamp(0, 1)
    within_height = (half_height + 0.5 - along_height.abs()).clamp(0, 1)
    return within_width * within_height


def _reel(videos: Tensor) -> _Reel:
    """Take the repeats out of videos, or out of any sequences (n, T, ...)."""
    frames = videos.flatten(0, 1)
    is_new = torch.ones(len(frames), dtype=torch.bool, device=frames.device)
    if frames.device.type == "cpu":  # a GPU keeps them all: it would have to stop and count them
        rows = frames.detach().flatten(1).numpy()
        is_new[1:] = torch.from_numpy((rows[1:] != rows[:-1]).any(axis=1))
        frames = frames.index_select(0, is_new.nonzero()[:, 0])

    latest_new = is_new.cumsum(dim=0) - 1
    return _Reel(frames, latest_new.reshape(videos.shape[:2]))


def _in_parts(items: Any, size: int) -> list[Any]:
    """An array, or Clips, cut into parts of at most that size."""
    if isinstance(items, Clips):
        return [items.pick(slice(i, i + size)) for i in range(0, len(items.poses), size)]
    return [items[i : i + size] for i in range(0, len(items), size)]


def _joined(parts: list[Clips]) -> Clips:
    return Clips(*(torch.cat(tensors) for tensors in zip(*parts)))


# Video comes in two forms, and every public function takes either, as an array or a tensor:
#     floats from 0 to 1, (n, T, 3, 64, 64), which `draw` makes and networks work on;
#     uint8 from 0 to 255, (n, T, 64, 64, 3), which image tools expect.

Video = Array | Tensor


def _as_floats(video: Video, any_leading_axes: bool = False) -> Tensor:
    video = _checked_video(video, any_leading_axes)
    if video.dtype == torch.uint8:
        return video.movedim(-1, -3) / 255
    return video


def _as_uint8(video: Video) -> Array:
    video = _checked_video(video)
    if video.dtype != torch.uint8:
        video = _quantised(video.detach())
    return video.cpu().numpy()


def _quantised(frames: Tensor) -> Tensor:
    """Floats as uint8, with the channels moved to the end."""
    levels = (frames.clamp(0, 1) * 255).round().byte()
    return levels.movedim(-3, -1).contiguous()


def _checked_video(video: Any, any_leading_axes: bool = False) -> Tensor:
    """The video as a tensor, in the form that it came in, or an error if it is in neither."""
    wanted = "video must be uint8 (n, T, 64, 64, 3), or floats from 0 to 1 (n, T, 3, 64, 64)"
    if isinstance(video, np.ndarray) and video.dtype.kind in "buif":
        video = torch.from_numpy(np.require(video, requirements=["C", "WRITEABLE"]))
    if not isinstance(video, Tensor):
        raise UserError(f"{wanted}; got {type(video).__name__}")

    is_uint8 = video.dtype == torch.uint8 and video.shape[-3:] == (PIXELS, PIXELS, 3)
    is_floats = video.is_floating_point() and video.shape[-3:] == (3, PIXELS, PIXELS)
    enough_axes = video.ndim == 5 or (any_leading_axes and video.ndim > 3)
    if not (is_uint8 or is_floats) or not enough_axes or video.numel() == 0:
        raise UserError(f"{wanted}; got {video.dtype} {tuple(video.shape)}")
    if is_uint8:
        return video

    lowest, highest = video.detach().aminmax()
    if not -0.5 <= lowest <= highest <= 1.5:  # noise may overshoot a little; another scale may not
        raise UserError(f"{wanted}; got floats from {lowest:g} to {highest:g}")
    return video.float()


# ==== 5. Probes (the paper's 2.1 and 2.3) =========================================================
# Each rule has a scene in which the block must fall, though every earlier rule would let it stay.
#       contact          type           overlap          shape
#                                                                [#]
#                                           [###]            [#####]    expected: it falls
#       +---+  [###]     +---+[###]     +----+           +------+       violated: it stays
#       |   |            |   |          |    |           |      |
#
# The paper asks whether violated surprises more than expected. But only one of the two moves, and
# motion is surprising in itself. So we add a control: the same blocks, as still as in the
# violation, but placed where staying is lawful. An observer that sees only motion fails it.


class Rule(NamedTuple):
    months: float  # the age at which babies have it
    test: Ranges  # scenes in which the block falls
    control: Ranges  # changes to `test` that make it stay
    situation: Callable[[Array], Array] | None = None  # see `_exposure`, in the appendix


ON_TOP: Ranges = {"supported": (1.0, 1.2), "gap": (0, 0), "lift": (0, 0)}
TEETERING: Ranges = {"l_shaped": (-1, -1), "supported": (0.15, 0.3)}  # (-1, -1) is the same as -1
LOPSIDED: Ranges = {"l_shaped": (1, 1), "supported": (0.52, 0.52), "facing": (1, 1)}
RULES = {  # add an entry here, and the statistics and figures follow
    "contact": Rule(
        months=3,
        test=FLOATING,
        control=ON_TOP,
        situation=lambda scenes: scenes["gap"] > 0,
    ),
    "type": Rule(
        months=5,
        test=TOUCHING,
        control=ON_TOP,
        situation=lambda scenes: (scenes["gap"] == 0) & (scenes["lift"] < 0),
    ),
    "overlap": Rule(
        months=6.5,
        test=TEETERING,
        control={"supported": (0.7, 0.9)},
        situation=lambda scenes: (scenes["lift"] == 0) & (scenes["supported"] < 0.5),
    ),
    "shape": Rule(
        months=12.5,
        test=LOPSIDED,  # over half of its base is supported, and yet it tips
        control={"facing": (-1, -1)},
        situation=lambda scenes: scenes["supported"] >= 0.5,  # of these, only an L can fall
    ),
}
KINDS = ("expected", "violated", "control")
Stimuli = dict[str, Array]
Observer = Callable[[Array], Any]


def make_stimuli(probes: int = 128) -> Stimuli:
    """The test videos by "{rule}_{kind}", each uint8 (probes, T, 64, 64, 3)."""
    return dict(_each_stimulus(probes))


def _each_stimulus(probes: int) -> Iterator[tuple[str, Array]]:
    """The same, one kind of video at a time, for a caller who is short of memory."""
    if probes < 1:
        raise UserError(f"a rule needs 1 or more probes, not {probes}")

    # The simulator is quickest with all the scenes at once.
    scenes = np.concatenate([_probe_scenes(name, probes) for name in RULES])
    filmed = _in_parts(film(scenes), probes)  # tests, controls, tests, controls, ...

    for name, expected, control in zip(RULES, filmed[0::2], filmed[1::2]):
        _check_rule(name, expected, control)

        # The violation is the one video that is not simulated: the first pose, over and over.
        violated = expected._replace(poses=expected.poses[:, [0] * FRAMES])

        for kind, clips in zip(KINDS, (expected, violated, control)):
            reels = map(_draw_reel, _in_parts(clips, 16))
            videos = [_quantised(reel.frames).numpy()[reel.shown] for reel in reels]
            yield f"{name}_{kind}", np.concatenate(videos)


def _probe_scenes(name: str, probes: int) -> Array:
    """One rule's test scenes, followed by their controls."""
    rule = RULES[name]
    seed = [_PROBES, *name.encode()]  # by name, so that a new rule leaves the old probes alone
    tests = sample_scenes(probes, seed, rule.test)
    controls = sample_scenes(probes, seed, rule.test | rule.control)
    return np.concatenate([tests, controls])


def evaluate(observer: Observer, stimuli: Stimuli | None = None) -> Results:
    """Test any observer: a function from uint8 videos (n, T, 64, 64, 3) to surprise (n, T).

    Returns for each rule `delta_kl`, `accuracy`, `control_accuracy`, and behind them `surprise`
    (probes, 3 kinds), summed from the release on: earlier frames hold no physics.
    """
    stimuli = stimuli or make_stimuli()
    results = {}
    for name in RULES:
        totals = []
        for kind in KINDS:
            if f"{name}_{kind}" not in stimuli:
                raise UserError(f"the stimuli lack {name}_{kind}: make them after adding a rule")
            per_frame = _watch(observer, stimuli[f"{name}_{kind}"])
            totals.append(per_frame[:, RELEASE:].sum(axis=1))

        surprise = np.stack(totals, axis=1)
        scores = {key: float(score) for key, score in _scores(surprise).items()}
        results[name] = scores | {"surprise": surprise}
    return results


def _scores(surprise: Array) -> dict[str, Array]:
    """Sum up one rule's surprise, (..., probes, 3 kinds), over its probes."""
    expected, violated, control = np.moveaxis(surprise, -1, 0)
    tie = 0.5  # heaviside(x, tie) is 1 above zero, 0 below, and `tie` at zero
    return {
        "delta_kl": (violated - expected).mean(axis=-1),
        "accuracy": np.heaviside(violated - expected, tie).mean(axis=-1),
        "control_accuracy": np.heaviside(violated - control, tie).mean(axis=-1),
    }


def familiarity(clips: Clips) -> Observer:
    """An observer that knows no physics: a frame surprises it if few like it were in the clips.

    It scores each frame alone, so it cannot know what follows what. But a block that hangs in
    mid-air is a rare picture, and the control is a common one. Whatever this observer passes, a
    network can pass without understanding anything.
    """

    def sketch(frames: Tensor) -> Tensor:
        """Where frames have colour, of whatever hue, on a 16 x 16 grid: (N, 256)."""
        frames = _as_floats(frames, any_leading_axes=True)
        red, green, blue = frames.unbind(dim=1)
        colourfulness = red.maximum(green).maximum(blue) - red.minimum(green).minimum(blue)
        return F.avg_pool2d(colourfulness, 4).flatten(1).cpu()

    # A sample is plenty: one frame in four, of 2,048 clips.
    sample = clips._replace(poses=clips.poses[:, 1::4]).pick(slice(2048))
    sketches = [sketch(draw(part).flatten(0, 1)) for part in _in_parts(sample, 16)]
    memory = torch.cat(sketches)
    neighbours = min(25, len(memory))

    def observer(videos: Video) -> Tensor:
        """The squared distance from each frame to its 25th nearest in memory."""
        surprise = []
        for part in _checked_video(videos).cpu().split(16):
            reel = _reel(part)
            distances = torch.cdist(sketch(reel.frames), memory)
            nearest = distances.topk(neighbours, largest=False).values
            surprise.append(nearest[reel.shown, -1] ** 2)
        return torch.cat(surprise)

    return observer


def _watch(observer: Observer, videos: Video) -> Array:
    """An observer's surprise (n, T), checked. It gets a copy of the videos, which it may spoil."""
    videos = _as_uint8(videos)
    answer = observer(videos.copy())
    if isinstance(answer, Tensor):
        answer = answer.detach().cpu().double()  # in this order: some GPUs have no float64
    surprise = np.asarray(answer, dtype=float)

    wanted = f"an observer must return finite numbers in shape {videos.shape[:2]}"
    if surprise.shape != videos.shape[:2]:
        raise UserError(f"{wanted}; got shape {surprise.shape}")
    if not np.isfinite(surprise).all():
        raise UserError(f"{wanted}; got NaN or infinity")
    return surprise


def _really_falls(clips: Clips) -> Tensor:
    """Does the simulator's block end more than two pixels lower than it began? (n,)"""
    height = clips.poses[:, :, 1]
    return height[:, -1] < height[:, 0] - 2


def _check_rule(name: str, expected: Clips, control: Clips) -> None:
    """Refuse a rule whose videos do not show what they claim to: the observer would be blamed."""
    months = RULES[name].months
    if not isinstance(months, numbers.Real) or not math.isfinite(months):
        raise UserError(f"rule {name!r}: its age must be a number of months, not {months!r}")
    if re.search(r"[/\\]", name):
        raise UserError(f"rule {name!r}: its name goes into file names, and can have no slash")

    wobble = (control.poses - control.poses[:, :1]).abs().amax(dim=(1, 2))
    faults = {}
    for kind, clips in (("test", expected), ("control", control)):
        solid = torch.maximum(*_room_coverage(clips))
        block = _block_coverage(clips.poses[:, 0], clips.boxes)
        buried = (block + solid - 1).clamp(min=0).flatten(1).sum(dim=1)
        faults[f"starts inside something in its {kind} scenes"] = buried > 2  # pixels
        faults[f"starts out of sight in its {kind} scenes"] = block.flatten(1).sum(dim=1) < 2
    faults["does not fall in its test scenes"] = ~_really_falls(expected)
    faults["does not stay in its control scenes"] = wobble > 0.1  # pixels or radians

    for fault, found in faults.items():
        if found.any():
            raise UserError(f"rule {name!r}: the block {fault} ({found.sum()} of {len(found)})")


# ==== 6. Model (the paper's 2.2 and A.2) ==========================================================
# A recurrent state-space model (RSSM; Hafner et al., 2019) is a variational autoencoder for video.
# It carries a memory h from frame to frame, in a gated recurrent unit (GRU). From h alone it
# guesses a code s for the coming frame o; then it looks, and corrects the guess. Each guess is a
# Gaussian, and the KL between the two says what the frame added.
#
#     last h, s ----- GRU ---> h ---> prior                     h_t = f(h_{t-1}, s_{t-1})
#                              |        :  KL = surprise        prior      p(s_t | h_t)
#     frame o --> encoder -----+--> posterior --> s             posterior  q(s_t | h_t, o_t)
#                              h, s --> decoder --> frame       decoder    p(o_t | h_t, s_t)
#
# Pixels reach h only through s, and training charges for the KL. So whatever the network can
# foresee, it learns to put in the prior, where it is free. Nobody tells it about physics.

H_SIZE, S_SIZE, WIDTH = 200, 20, 200  # the memory, the code, and the hidden layers
MIN_STD = 0.01  # no guess is ever certain, which keeps the KL finite


class _Gaussian(NamedTuple):
    """A guess at s: a mean and a standard deviation for each of its entries."""

    mean: Tensor
    std: Tensor


def _gaussian(output: Tensor) -> _Gaussian:
    """Read a layer's output, (n, 2 * S_SIZE), as a guess. Softplus makes a number positive."""
    mean, spread = output.chunk(2, dim=-1)
    return _Gaussian(mean, F.softplus(spread) + MIN_STD)


def _over_time(guesses: list[_Gaussian]) -> _Gaussian:
    """T guesses of shape (n, S_SIZE) as one of shape (n, T, S_SIZE)."""
    means, stds = zip(*guesses)
    return _Gaussian(torch.stack(means, dim=1), torch.stack(stds, dim=1))


def kl_divergence(q: tuple[Tensor, Tensor], p: tuple[Tensor, Tensor]) -> Tensor:
    """KL(q || p) in nats, of two Gaussians given as (mean, std), summed over the last axis.

    It is 0 if they are the same, and large if q lies where p was sure that nothing would.
    """
    q_mean, q_std = q
    p_mean, p_std = p
    narrowing = torch.log(p_std / q_std)
    miss = (q_std**2 + (q_mean - p_mean) ** 2) / (2 * p_std**2)
    return (narrowing + miss - 0.5).sum(dim=-1)


class RSSM(nn.Module):
    """The network. `mixed` and `centred` are aids to training, explained where they act."""

    def __init__(self, networks: str = "small", mixed: bool = False, centred: bool = False) -> None:
        super().__init__()
        self.small = Config(networks=networks).networks == "small"  # Config checks the name
        self.mixed = mixed
        self.centred = centred

        self.encoder = _small_encoder() if self.small else _residual_encoder()
        self.decoder = _small_decoder() if self.small else _residual_decoder()
        n_features = WIDTH if self.small else _RESIDUAL_FEATURES

        self.inlet = nn.Sequential(nn.Linear(S_SIZE, WIDTH), nn.SiLU())  # widens s for the GRU
        self.gru = nn.GRUCell(WIDTH, H_SIZE)
        self.prior = _mlp(H_SIZE, WIDTH, 2 * S_SIZE)
        self.posterior = _mlp(H_SIZE + n_features, WIDTH, 2 * S_SIZE)

    def observe(
        self, features: Tensor, sample: bool = False, rng: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Follow encoded videos (n, T, D). Returns beliefs (n, T, 220) and surprise (n, T).

        Training samples s from the posterior. Testing takes its mean, so that it has no noise.
        """
        h = features.new_zeros(len(features), H_SIZE)
        s = features.new_zeros(len(features), S_SIZE)
        beliefs, priors, posteriors = [], [], []
        for feature in features.unbind(dim=1):
            # Predict: guess the code before seeing the frame.
            h, prior = self._step(h, s)
            priors.append(prior)

            # Correct: guess again, with the frame.
            posterior = _gaussian(self.posterior(torch.cat([h, feature], dim=1)))
            posteriors.append(posterior)

            # The reparameterisation trick: the noise is an input, so gradients reach mean and std.
            s = posterior.mean
            if sample:
                s = s + posterior.std * torch.randn(s.shape, generator=rng, device=s.device)
            beliefs.append(torch.cat([h, s], dim=1))

        surprise = kl_divergence(_over_time(posteriors), _over_time(priors))
        return torch.stack(beliefs, dim=1), surprise

    def _step(self, h: Tensor, s: Tensor) -> tuple[Tensor, _Gaussian]:
        """Move the memory on by a frame, and guess that frame's code from it."""
        h = self.gru(self.inlet(s), h)
        return h, _gaussian(self.prior(h))

    @torch.no_grad()
    def surprise(self, videos: Video) -> Tensor:
        """The network as an observer: the KL at each frame, (n, T)."""
        _, surprise = self.observe(self._features(_checked_video(videos)))
        return surprise

    @torch.no_grad()
    def imagine(self, video: Video, watched: int = 2) -> Any:
        """Watch the first frames, then go on by the prior alone ("open loop").

        Returns video in the form that it was given, and as long, but of 20 frames at least.
        """
        given = _checked_video(video)
        if not isinstance(watched, numbers.Integral) or watched < 1:
            raise UserError(f"`watched` must be a number of frames, 1 or more, not {watched!r}")
        beliefs = self._roll_out(given[:, :watched], length=max(given.shape[1], FRAMES))
        imagined = self._render(beliefs)
        return _as_uint8(imagined) if given.dtype == torch.uint8 else imagined

    def predict(self, held: Video) -> Any:
        """The network as a predictor: it watches all of these frames, and imagines the rest."""
        return self.imagine(held, watched=_checked_video(held).shape[1])

    def _roll_out(self, seen: Tensor, length: int) -> Tensor:
        """Beliefs (n, length, 220): first from the frames seen, and then from no frames at all."""
        observed, _ = self.observe(self._features(seen))
        beliefs = list(observed.unbind(dim=1))
        h, s = beliefs[-1].split([H_SIZE, S_SIZE], dim=1)
        while len(beliefs) < length:
            h, prior = self._step(h, s)
            s = prior.mean  # its best guess stands in for the frame
            beliefs.append(torch.cat([h, s], dim=1))
        return torch.stack(beliefs, dim=1)

    def _render(self, beliefs: Tensor) -> Tensor:
        """Beliefs (n, T, 220) as video (n, T, 3, 64, 64)."""
        every_pixel = torch.arange(PIXELS**2, device=beliefs.device)[None]
        frames = []
        for part in beliefs.flatten(0, 1).split(8):  # few enough to stay in a CPU's cache
            frames.append(self.decode(part, every_pixel.expand(len(part), -1)))
        return torch.cat(frames).reshape(*beliefs.shape[:2], 3, PIXELS, PIXELS).clamp(0, 1)

    def _features(self, videos: Tensor) -> Tensor:
        """`encode` for many videos: each new frame once, and a few at a time to save memory."""
        reel = _reel(videos)
        features = torch.cat([self.encode(part) for part in reel.frames.split(128)])
        return features[reel.shown.to(features.device)]

    def encode(self, frames: Video) -> Tensor:
        """Frames to features (..., D), whatever axes come before a frame's three."""
        frames = _as_floats(frames, any_leading_axes=True).to(self.gru.weight_hh.device)
        return self._encode(frames.flatten(0, -4)).unflatten(0, frames.shape[:-3])

    def _encode(self, frames: Tensor) -> Tensor:
        if self.centred:  # the wall becomes 0 and the blocks stand out, which speeds up Adam
            frames = 4 * (frames - WALL)
        with _bfloat16(frames, self.mixed and torch.is_grad_enabled()):
            return self.encoder(frames).float()

    def decode(self, beliefs: Tensor, pixels: Tensor) -> Tensor:
        """Beliefs (N, 220) to the colours (N, 3, P) of P pixels each, numbered row by row."""
        with _bfloat16(beliefs, self.mixed and torch.is_grad_enabled()):
            output = self.decoder(beliefs).float()
        if self.small:
            return WALL + _paint(output, pixels)
        return WALL + _look_up(output, torch.arange(len(output), device=output.device), pixels)


def _bfloat16(x: Tensor, enabled: bool) -> torch.autocast:
    """Multiply matrices in 16 bits ("mixed precision"), which some hardware does much faster.

    It is for training the encoder and decoder only: a KL, or a measurement, needs more digits.
    """
    return torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, enabled=enabled)


def _mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these sizes, with an activation between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def _look_up(frames: Tensor, which: Tensor, pixels: Tensor) -> Tensor:
    """The colours (N, 3, P) at pixels (N, P) of the whole frames numbered in `which` (N,)."""
    # colours[i, p] is the three channels of frame which[i], at pixel pixels[i, p].
    colours = frames.flatten(2)[which[:, None], :, pixels]  # (N, P, 3): indexed axes come first
    return colours.transpose(1, 2)


def _small_encoder() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(3, 64, kernel_size=8, stride=8),  # (3, 64, 64) -> (64, 8, 8)
        nn.ReLU(),
        nn.Conv2d(64, 64, kernel_size=2, stride=2),  # -> (64, 4, 4)
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, WIDTH),
        nn.LayerNorm(WIDTH),
    )


# The small decoder does not output pixels. It describes a few four-sided patches of colour, which
# are then painted. It knows straight edges, but nothing of blocks or motion, and gets sharp far
# sooner than a small convolutional decoder. An edge is three numbers: a point (x, y) is outside it
# by a x + b y + c. A patch is four edges and a colour.

PATCHES, SHARPNESS, OPACITY = 12, 12, 4  # how many patches, how crisp, and how solid
_PATCH_SIZE = 4 * 3 + 3


def _paint(patches: Tensor, pixels: Tensor) -> Tensor:
    """Paint N pictures at P pixels each, (N, P). Returns their colours minus the wall's."""
    patches = patches.reshape(-1, PATCHES, _PATCH_SIZE)
    edges = patches[:, :, :-3].reshape(-1, PATCHES * 4, 3)
    colours = patches[:, :, -3:]

    # Each pixel as (x, y, 1), with x and y from -1 to 1, so that one product tests every edge.
    x = 2 * (pixels % PIXELS) / (PIXELS - 1) - 1
    y = 2 * (pixels // PIXELS) / (PIXELS - 1) - 1
    points = torch.stack([x, y, torch.ones_like(x)], dim=1)  # (N, 3, P)

    # How far each pixel is outside each edge, or 0 if it is inside: (N, PATCHES, 4, P).
    outside = (SHARPNESS * edges @ points).relu_().unflatten(1, (PATCHES, 4))

    # A patch's claim on a pixel is full within all four edges, and fades beyond them. The wall
    # claims 0 everywhere. Softmax divides each pixel among the claims: 4 against 0 takes 98%.
    # Colours here are differences from the wall's, so its own share adds nothing.
    claims = OPACITY - outside.sum(dim=2)  # (N, PATCHES, P)
    wall = torch.zeros_like(claims[:, :1])
    shares = torch.cat([claims, wall], dim=1).softmax(dim=1)[:, :PATCHES]
    return colours.transpose(1, 2) @ shares  # (N, 3, P)


def _small_decoder() -> nn.Sequential:
    decoder = _mlp(H_SIZE + S_SIZE, 256, 256, PATCHES * _PATCH_SIZE)

    # The patches start as small, wall-coloured squares, tilted and scattered at random.
    tilt = 0.3 * torch.rand(PATCHES, 1)
    centre = torch.rand(PATCHES, 1, 2) - 0.5
    half_side = 0.1
    angles = torch.arange(4) * math.pi / 2 + tilt  # (PATCHES, 4): the way that each edge faces
    a_and_b = torch.stack([angles.cos(), angles.sin()], dim=2)
    c = -half_side - (a_and_b * centre).sum(dim=2, keepdim=True)
    edges = torch.cat([a_and_b, c], dim=2).flatten(1)
    patches = torch.cat([edges, torch.zeros(PATCHES, 3)], dim=1)

    # They are the last layer's bias, and its weights are small, so that the bias rules at first.
    decoder[-1].bias = nn.Parameter(patches.flatten())
    nn.init.normal_(decoder[-1].get_parameter("weight"), std=0.004)
    return decoder


# An aside, to the end of the section: the paper's encoder and decoder (A.2), which only
# `--preset paper` uses. Where the paper gives no widths, they are those of Dittadi et al. (2020).

_RESIDUAL_WIDTHS = [64, 128, 128, 256, 256]  # channels at 32, 16, 8, 4 and 2 pixels across
_RESIDUAL_FEATURES = 512


class _Residual(nn.Module):
    """x + gate * layers(x). The gate starts shut, so that a deep stack starts out shallow."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LeakyReLU(),
            nn.Conv2d(width, width, kernel_size=3, padding=1),
            nn.LeakyReLU(),
            nn.Conv2d(width, width, kernel_size=3, padding=1),
        )
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate * self.layers(x)


class _Upsample(nn.Module):
    """Double a picture's size. CUDA is slow at that unless the channels lie last in memory."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return F.interpolate(x, scale_factor=2, mode="bilinear")


def _residual_encoder() -> nn.Sequential:
    layers = [nn.Conv2d(3, 64, kernel_size=5, stride=2, padding=2), nn.LeakyReLU()]
    layers += [_Residual(64), _Residual(64)]
    for old, new in itertools.pairwise(_RESIDUAL_WIDTHS):
        if old != new:
            layers.append(nn.Conv2d(old, new, kernel_size=1))
        layers += [nn.AvgPool2d(2), _Residual(new), _Residual(new)]
    layers += [nn.Flatten(), nn.LeakyReLU(), nn.Linear(256 * 2 * 2, _RESIDUAL_FEATURES)]
    layers += [nn.LeakyReLU(), nn.LayerNorm(_RESIDUAL_FEATURES)]
    return nn.Sequential(*layers)


def _residual_decoder() -> nn.Sequential:
    layers = [nn.Linear(H_SIZE + S_SIZE, _RESIDUAL_FEATURES), nn.LeakyReLU()]
    layers += [nn.Linear(_RESIDUAL_FEATURES, 256 * 2 * 2), nn.Unflatten(1, (256, 2, 2))]
    for old, new in itertools.pairwise([*reversed(_RESIDUAL_WIDTHS), 64]):
        layers += [_Residual(old), _Residual(old)]
        if old != new:
            layers.append(nn.ConvTranspose2d(old, new, kernel_size=1))
        layers.append(_Upsample())
    layers += [nn.LeakyReLU(), nn.ConvTranspose2d(64, 3, kernel_size=5, padding=2)]
    return nn.Sequential(*layers)


# ==== 7. Learning (the paper's Eq. 1) =============================================================
# We would like to maximise the probability of the videos, but that is a sum over every code that
# could have made them, which nobody can compute. So we let the posterior q propose likely codes:
#
#     ln p(o)  =  mean over q of ln p(o | s)  -  KL( q || prior )  +  KL( q || the ideal posterior )
#
# Here o is the whole video, s is all its codes (h follows from them), and the ideal posterior is
# p(s | o), as Bayes' rule would give it. The last term is unknown, but no KL is negative, so the
# first two are a lower bound on ln p(o): the evidence lower bound (ELBO). One sampled s stands in
# for the mean. The loss is minus the ELBO, frame by frame:
#
#     sum over t of   -ln p(o_t | h_t, s_t)  +  beta * KL( q(s_t | h_t, o_t) || p(s_t | h_t) ).
#
# If pixels have Gaussian noise, the first term is the squared error over twice its variance, plus
# a constant that we drop. It rewards seeing, and the second term rewards foreseeing. In the ELBO
# proper, beta is 1. It limits how much s carries, so it stays fixed through a run: a growing
# capacity would be a second cause of development, beside the one on trial, which is optimisation.

WARM_UP = 0.2  # share of the "ramp" spent rising; it also spreads early learning over snapshots
MOMENTUM = 0.95  # under Muon, a step follows the mean gradient of the last 20 or so batches
MAX_GRADIENT = 1000.0  # norm; tames the rare huge KL of a confident, wrong prior


class _Loss(NamedTuple):
    total: Tensor
    kl: Tensor  # for the log


def _loss(model: RSSM, reel: _Reel, config: Config, rng: torch.Generator | None) -> _Loss:
    """Each clip's loss, (n,)."""
    features = model._encode(reel.frames)[reel.shown]  # (n, T, D)
    beliefs, kl = model.observe(features, sample=True, rng=rng)
    beliefs = beliefs.flatten(0, 1)  # (N, 220), a row for each of the n * T frames

    # Decoding every pixel is slow. The error at one random pixel in each run of `stride`, times
    # the stride, is right on average.
    stride = config.pixel_stride
    starts = torch.arange(0, PIXELS**2, stride, device=kl.device)
    offsets = torch.randint(stride, (len(beliefs), len(starts)), generator=rng, device=kl.device)
    pixels = starts + offsets  # (N, P)

    decoded = model.decode(beliefs, pixels)  # (N, 3, P)
    seen = _look_up(reel.frames, reel.shown.flatten(), pixels)
    squared_error = stride * (decoded - seen).square().reshape(len(kl), -1).sum(dim=1)
    reconstruction = squared_error / (2 * config.pixel_variance)

    # Below the free nats the charge is flat, so s may carry a little at no cost. Without them, a
    # young network can do best by sending nothing, and be slow to find out what s is good for.
    charged_kl = kl.clamp(min=config.free_nats).sum(dim=1)
    return _Loss(total=reconstruction + config.beta * charged_kl, kl=kl.sum(dim=1))


def elbo(model: RSSM, video: Video, config: Config = PRESETS["paper"]) -> Tensor:
    """Each clip's ELBO in nats, (n,), from one sample of s, and without its constant.

    By default it is Eq. 1 as written. With another config, it is minus that config's loss.
    """
    video = _as_floats(video).to(model.gru.weight_hh.device)
    return -_loss(model, _reel(video), config, rng=None).total


def _train_epoch(
    model: RSSM, adam: torch.optim.Adam, pool: Clips, config: Config, seed: int, epoch: int
) -> Iterator[Tensor]:
    """Learn from the clips of one epoch (1, 2, ...), pausing after each gradient step.

    Each pause yields the batch's summed loss and KL, and lets other seeds have a turn.
    """
    # An epoch has its own random numbers, so a stopped run can go on exactly as it would have.
    # Anything random that you add should draw from `rng` too.
    device = pool.poses.device
    rng = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {epoch}".encode()))

    # Take the pool's next clips, shuffled, and start again from its beginning when it runs out.
    already_shown = (epoch - 1) * config.train_size
    order = already_shown + torch.randperm(config.train_size, generator=rng, device=device)
    batches = (order % len(pool.poses)).split(config.batch_size)

    for step, batch in enumerate(batches):
        # A large batch goes through in parts, whose gradients add up to the whole one's.
        model.zero_grad()
        sums = torch.zeros(2, device=device)
        for reel in _reels(model, pool.pick(batch)):
            loss = _loss(model, reel, config, rng)
            (loss.total.sum() / len(batch)).backward()
            sums += torch.stack([loss.total.sum(), loss.kl.sum()]).detach()

        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT)
        epochs_done = epoch - 1 + (step + 0.5) / len(batches)
        _descend(adam, _learning_rate(config, epochs_done), model.mixed)
        yield sums


@torch.no_grad()
def _validate(model: RSSM, held_out: Clips, config: Config) -> Iterator[Tensor]:
    """Yields the loss of each held-out clip, a few at a time, with the same noise every time."""
    rng = torch.Generator(held_out.poses.device).manual_seed(0)
    for reel in _reels(model, held_out):
        yield _loss(model, reel, config, rng).total


def _reels(model: RSSM, clips: Clips) -> Iterator[_Reel]:
    """Draw the clips a few at a time, as many as the device handles with ease."""
    if clips.poses.is_cuda:
        size = 64
    else:
        size = 16 if model.small else 4
    return (_draw_reel(part) for part in _in_parts(clips, size))


def _learning_rate(config: Config, epochs_done: float) -> float:
    if config.schedule == "steps":
        return config.lr / 10 ** (epochs_done // 50)

    # The "ramp": straight up from 0, and then straight down to 0.
    done = epochs_done / config.epochs
    rising = done / WARM_UP
    falling = (1 - done) / (1 - WARM_UP)
    return config.lr * min(rising, falling)


def _untrained(config: Config, seed: int, device: torch.device, float32: bool = False) -> RSSM:
    """A seed's network at epoch 0. It uses bfloat16 only where the hardware has it built in."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        cpu_has_it = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        fast = device.type == "cpu" and cpu_has_it()

    with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers as they were
        torch.default_generator.manual_seed(seed)
        model = RSSM(config.networks, fast and not float32, config.recipe == "centred")
    return model.to(device)


# An aside, to the end of the section: the optimiser. Adam evens out a step entry by entry. Muon
# (Jordan et al., 2024) evens out its singular values, so that faint directions, such as the tilt of
# a small block, are not left until last. That makes it quick, but it could also hide stages, which
# is why `--preset adam` exists. Both follow a running mean of the gradient: the momentum.


def _optimizer(model: RSSM, config: Config) -> torch.optim.Adam:
    """Adam, with two groups of weights: its own, and the matrices that Muon moves.

    Adam keeps the momentum of both groups, but its learning rate for Muon's is 0.
    """
    output_weights = list(model.decoder.parameters())[-2]  # the last two are weights and bias
    for_adam, for_muon = [], []
    for weight in model.parameters():
        is_hidden_matrix = weight.ndim > 1 and weight is not output_weights
        if config.optimizer == "muon" and is_hidden_matrix:
            for_muon.append(weight)
        else:
            for_adam.append(weight)

    # Adam's betas: how slowly it forgets past gradients, and their past sizes.
    beta1 = MOMENTUM if config.optimizer == "muon" else 0.9
    beta2 = 0.95 if config.optimizer == "muon" or config.recipe == "centred" else 0.999
    groups: list[dict] = [{"params": for_adam}, {"params": for_muon, "lr": 0.0}]
    return torch.optim.Adam(groups, betas=(beta1, beta2), fused=True)  # fused is the quick one


@torch.no_grad()
def _descend(adam: torch.optim.Adam, lr: float, mixed: bool) -> None:
    """Take one step down the gradient."""
    adams_group, muons_group = adam.param_groups
    adams_group["lr"] = lr
    adam.step()  # this moves none of Muon's group, but updates their momentum, "exp_avg"

    for weight in muons_group["params"]:
        momentum = adam.state[weight]["exp_avg"]
        look_ahead = momentum.lerp(weight.grad, 1 - MOMENTUM)  # leans to the newest (Nesterov)
        weight.sub_(_muon_step(look_ahead, mixed), alpha=lr)


def _muon_step(momentum: Tensor, mixed: bool) -> Tensor:
    """A step with the momentum's directions, but about equally long in each."""
    x = momentum.flatten(1) / (momentum.norm() + 1e-7)  # no singular value is now above 1
    tall = x.shape[0] > x.shape[1]
    if tall:
        x = x.T  # keeps x @ x.T small

    # Newton-Schulz iteration: each pass turns every singular value v into a v + b v^3 + c v^5,
    # which takes it to about 1. addmm(p, q, r, beta, alpha) is beta * p + alpha * q @ r.
    a, b, c = 3.44, -4.78, 2.03
    with _bfloat16(x, mixed):
        for _ in range(5):
            square = x @ x.T
            higher_terms = torch.addmm(square, square, square, beta=b, alpha=c)
            x = torch.addmm(x, higher_terms, x, beta=a)

    x = x.float() * (0.2 * x.shape[1] ** 0.5)  # about as long as Adam's step, so one lr serves both
    if tall:
        x = x.T
    return x.reshape_as(momentum)


# ==== 8. Predictions (Siegler's rule assessment, 1976) ============================================
# Surprise cannot settle the order: it mixes what is impossible with what is rare, and with what
# moves. But a stage of development shows in its mistakes. So we pose problems on which the babies'
# theories disagree, let the network imagine how each ends, and see whose answers come back.

PROBLEMS: dict[str, Ranges] = {
    "contact": FLOATING,
    "type": TOUCHING,
    "overlap": TEETERING,
    "shape": LOPSIDED,
    "resting": ON_TOP,
    # Under half of this L's base is supported, yet it stays, because its column is at the inner
    # end. A baby who goes by overlap expects a fall: a mistake that a younger one does not make.
    "balanced": {"l_shaped": 1, "supported": (0.44, 0.47), "facing": -1},
}
THEORIES = {  # youngest first, with the problems in which each expects a fall; the last is true
    "stays": [],
    "contact": ["contact"],
    "type": ["contact", "type"],
    "overlap": ["contact", "type", "overlap", "balanced"],
    "shape": ["contact", "type", "overlap", "shape"],
}
TOLERANCE = 0.25  # a theory fits if every problem's share of falls is this close to its 0 or 1

# A second view needs no tolerance: slide a block inwards, and find the share of its base that must
# be supported before it is expected to stay. A baby who goes by overlap says a half for all three.
_TIPPING_BLOCKS: dict[str, Ranges] = {
    "square": {"l_shaped": -1},
    "outward L": {"l_shaped": 1, "facing": 1},
    "inward L": {"l_shaped": 1, "facing": -1},
}
_LEAST_SUPPORT, _MOST_SUPPORT = 0.1, 1.0  # the ends of that slide
_SCENES_PER_PROBLEM, _SCENES_PER_SLIDE = 48, 30

_MIN_DROP = 3  # pixels by which the imagined block must sink to count as falling
_MIN_DRAWN = 0.1  # share of the block that must be there, on average, to count as drawn
_ENDS = [RELEASE - 1, FRAMES - 1]  # the two frames that are compared: the last held, and the last


def ask(predictor: Callable[[Array], Video]) -> Results:
    """Test any predictor: a function from held frames, uint8 (n, 4, 64, 64, 3), to whole videos.

    Returns `falls`, the share of predicted falls on each problem; `theory`, the one that they fit,
    or None; `tipping_points`; and `draws_block`, without which the rest means nothing.
    """

    def first_and_last(held: Array) -> Video:
        videos = _checked_video(predictor(held))
        if videos.shape[:2] != (len(held), FRAMES):
            raise UserError(
                f"a predictor must return {len(held)} videos of {FRAMES} frames; "
                f"got {len(videos)} of {videos.shape[1]}"
            )
        return videos[:, _ENDS]

    return _examine(first_and_last, _questions())


@torch.no_grad()
def _ask_network(model: RSSM, questions: dict[str, Clips]) -> Results:
    """The same as ask(model.predict), but it paints only the two frames that will be read."""

    def first_and_last(held: Array) -> Video:
        beliefs = model._roll_out(torch.from_numpy(held), FRAMES)
        return _quantised(model._render(beliefs[:, _ENDS]))

    return _examine(first_and_last, questions)


def _questions() -> dict[str, Clips]:
    """The clips of each problem, and of each block's slide."""
    scenes = {}
    for name, ranges in PROBLEMS.items():
        scenes[name] = sample_scenes(_SCENES_PER_PROBLEM, [_QUESTIONS, *name.encode()], ranges)

    steps = (np.arange(_SCENES_PER_SLIDE) + 0.5) / _SCENES_PER_SLIDE  # evenly from 0 to 1
    for name, ranges in _TIPPING_BLOCKS.items():
        scenes[name] = sample_scenes(_SCENES_PER_SLIDE, [_QUESTIONS, *name.encode()], ranges)
        scenes[name]["supported"] = _LEAST_SUPPORT + steps * (_MOST_SUPPORT - _LEAST_SUPPORT)

    # The simulator is quickest with all the scenes at once.
    clips = film(np.concatenate(list(scenes.values())))
    places = torch.arange(len(clips.poses)).split([len(part) for part in scenes.values()])
    return {name: clips.pick(place) for name, place in zip(scenes, places)}


def _examine(first_and_last: Callable[[Array], Video], questions: dict[str, Clips]) -> Results:
    """Put every question to a predictor, and sum up its answers."""
    shares, drawn_held, drawn_last = {}, [], []
    for name, clips in questions.items():
        reel = _draw_reel(clips._replace(poses=clips.poses[:, :RELEASE]))
        held = _quantised(reel.frames).numpy()[reel.shown]
        fell, at_first, at_last = _read_out(first_and_last(held), clips)
        shares[name] = fell.sum().item() / len(fell)
        drawn_held.append(at_first.mean().item())
        drawn_last.append(at_last.mean().item())

    # The block must be seen on the whole, and must not simply vanish from any kind of scene.
    draws_block = bool(np.mean(drawn_held) >= _MIN_DRAWN and min(drawn_last) >= _MIN_DRAWN)
    falls = {name: shares[name] for name in PROBLEMS}
    tipping_points = {name: _tipping_point(shares[name]) for name in _TIPPING_BLOCKS}
    return {
        "falls": falls,
        "theory": _theory(falls, TOLERANCE) if draws_block else None,
        "tipping_points": tipping_points if draws_block else dict.fromkeys(tipping_points),
        "draws_block": draws_block,
    }


def _read_out(ends: Video, clips: Clips) -> tuple[Tensor, Tensor, Tensor]:
    """Find the block in two frames of each video, from the pixels alone.

    Returns whether it fell between them, and how much of it each frame shows: each (n,). Both
    frames are the predictor's own, so neither blur nor a misplaced block is taken for a fall.
    """
    frames = _as_floats(ends).detach().cpu()  # (n, 2, 3, 64, 64)

    # How far has each pixel gone from the empty room's gray towards the block's colour? A young
    # network's dark smudge of the wrong hue counts too. The lower block is left out.
    floor, lower = _room_coverage(clips)  # each (n, 1, 64, 64)
    room = WALL + floor * (FLOOR - WALL)
    towards = clips.colours[:, 1, :, None, None] - room  # (n, 3, 64, 64)
    towards = towards / towards.square().sum(dim=1, keepdim=True)  # so that all the way is 1
    share = ((frames - room[:, None]) * towards[:, None]).sum(dim=2)  # (n, 2, 64, 64)
    share = share.clamp(0, 1) * (lower == 0)

    # The block's height is its mean row. Squaring lets a block outweigh a faint haze.
    weights = share.square().sum(dim=3)  # (n, 2, 64 rows)
    row = (weights * torch.arange(PIXELS)).sum(dim=2) / (weights.sum(dim=2) + 1e-9)
    fell = row[:, 1] > row[:, 0] + _MIN_DROP

    # While held, the block must stand out where it really is: above the picture's mean, so that
    # an even haze scores 0. At the end, it may be anywhere.
    held, last = share.flatten(2).unbind(dim=1)
    place = _block_coverage(clips.poses[:, 0], clips.boxes).flatten(1)
    area = place.sum(dim=1)
    drawn_held = (held * place).sum(dim=1) / area - held.mean(dim=1)
    drawn_last = last.sum(dim=1) / area
    return fell, drawn_held, drawn_last


def _theory(falls: dict[str, float], tolerance: float) -> str | None:
    """The theory that these shares of falls fit, if there is one."""
    for theory, expects_fall in THEORIES.items():
        ideal = {problem: 1 if problem in expects_fall else 0 for problem in falls}
        if all(abs(falls[problem] - ideal[problem]) <= tolerance for problem in falls):
            return theory
    return None


def _tipping_point(share_of_falls: float) -> float:
    """If the first third of a slide's scenes fall, the tipping point is a third of the way in."""
    return _LEAST_SUPPORT + share_of_falls * (_MOST_SUPPORT - _LEAST_SUPPORT)


# ==== 9. Statistics (the paper's section 3, and checks on it) =====================================
# The paper fits a line to each rule's delta KL over epochs, and reads steeper as earlier. But a
# slope is not an onset: a rule that comes late and costs many nats is steeper than one that comes
# first and costs few. Nor are epochs independent samples, so the p-values flatter. We report that
# regression as it is, and beside it onsets and theories, with the seed as the unit of evidence.
#
#     onset           the first of three epochs in a row at which both accuracies pass
#     control onset   the same, for the control accuracy alone
#     learned         both accuracies pass at the last epoch, and delta KL is positive

PASS = 0.75  # the accuracy that counts as having a rule: halfway from chance to perfect
STREAK = 3  # snapshots in a row, so that a lucky one is no onset
MIN_DELTA_KL = 0.0  # at the last epoch; any other value would depend on an observer's units
MEASURES = {"slope": -1, "onset": 1, "control_onset": 1}  # the sign that makes smaller earlier
PAPER_SLOPES = {"contact": 0.390, "type": 0.261, "overlap": 0.170, "shape": 0.059}
_MIN_EPOCHS = 3  # a line through fewer points has no error

# PASS and TOLERANCE are choices, so the results also say what other choices would have given.
_OTHER_PASS_MARKS = (0.6, 0.7, 0.75, 0.8, 0.9)
_OTHER_TOLERANCES = (0.15, 0.25, 0.35)


def analyse(
    surprise: Any,
    predictions: Sequence[Sequence[Results]] | None = None,
    familiar: Results | None = None,
) -> Results:
    """Scores, fits, onsets and verdicts, as plain lists and dictionaries.

    surprise      what `evaluate` returned, by [seed][epoch], with the untrained model at epoch 0;
                  or the same as an array (seeds, epochs, rules, probes, 3 kinds)
    predictions   what `ask` returned, by [seed][epoch]
    familiar      what `evaluate` returned for the `familiarity` observer
    """
    table = _surprise_table(surprise)
    rules = {name: _analyse_rule(name, table[:, :, i]) for i, name in enumerate(RULES)}
    results: Results = {
        "epochs": list(range(table.shape[1])),
        "rules": rules,
        "verdict": _verdict(rules),
        "thresholds": {"pass": PASS, "streak": STREAK, "min_delta_kl": MIN_DELTA_KL},
    }
    if predictions is not None:
        results["predictions"] = _analyse_predictions(predictions, *table.shape[:2])
        results["thresholds"] |= {
            "tolerance": TOLERANCE,
            "min_drop": _MIN_DROP,
            "min_drawn": _MIN_DRAWN,
        }
    if familiar is not None:
        means = {name: _scores(familiar[name]["surprise"]) for name in RULES}
        results["familiarity"] = means
    return _plain(results)


def _analyse_rule(name: str, surprise: Array) -> Results:
    """One rule's curves and, for each seed, its line and its onsets."""
    curves = _scores(surprise)  # each (seeds, epochs)
    rule: Results = dict(curves)

    # The paper's measure. The untrained network is left out.
    fits = [_fit(curve[1:]) for curve in curves["delta_kl"]]
    for key in fits[0]:
        rule[key] = [fit[key] for fit in fits]

    both = _both_accuracies(rule)
    rule["onset"] = [_onset(curve, PASS) for curve in both]
    rule["control_onset"] = [_onset(curve, PASS) for curve in curves["control_accuracy"]]
    rule["learned"] = (both[:, -1] >= PASS) & (curves["delta_kl"][:, -1] > MIN_DELTA_KL)

    rule["months"] = RULES[name].months
    rule["intervals"] = {key: _interval(rule[key]) for key in (*curves, *MEASURES)}
    return rule


def _fit(y: Array) -> Results:
    """Ordinary least squares (OLS) of y on the epoch x = 1 ... n, with the line's 95% band.

    slope = sum (x - mean x)(y - mean y) / sum (x - mean x)^2,    line = intercept + slope x,
    band = line +- t(n - 2) * stderr(slope) * sqrt(variance x + (x - mean x)^2),
    which is the textbook's band, since the residual variance / n = stderr(slope)^2 * variance x.
    """
    x = np.arange(1, len(y) + 1)
    fit = scipy.stats.linregress(x, y)
    line = fit.intercept + fit.slope * x
    t = scipy.stats.t.ppf(0.975, len(y) - 2)
    width = t * fit.stderr * np.sqrt(x.var() + (x - x.mean()) ** 2)
    return {
        "slope": fit.slope,
        "intercept": fit.intercept,
        "stderr": fit.stderr,
        "p": fit.pvalue,
        "band": np.stack([line - width, line + width]),
    }


def _both_accuracies(rule: Results) -> Array:
    """The lower of the two, since either test alone can be fooled."""
    return np.minimum(rule["accuracy"], rule["control_accuracy"])


def _onset(curve: Array, mark: float) -> int | None:
    """The first epoch that starts a streak at or above the mark."""
    for epoch in range(len(curve) - STREAK + 1):
        if min(curve[epoch : epoch + STREAK]) >= mark:
            return epoch
    return None


def _interval(samples: Any) -> Array:
    """The 95% interval of the mean over the first axis: low, high. NaN from a single sample."""
    x = np.array(samples, dtype=float)
    mean = x.mean(axis=0)
    error = scipy.stats.sem(x, axis=0) if len(x) > 1 else np.nan
    width = scipy.stats.t.ppf(0.975, len(x) - 1) * error
    return np.stack([mean - width, mean + width])


def _verdict(rules: Results) -> Results:
    """The order by each measure. A seed that ends without every rule has no order to speak of."""
    months = [rule["months"] for rule in rules.values()]
    learned = np.all([rule["learned"] for rule in rules.values()], axis=0)
    verdict: Results = {"learned": learned, "chance": 1 / math.factorial(len(rules))}

    for measure, sign in MEASURES.items():  # a steeper slope counts as an earlier time
        values = np.array([rule[measure] for rule in rules.values()], dtype=float)
        by_seed = values.T  # (seeds, rules), with NaN for no onset
        times = sign * by_seed[learned]
        verdict[measure] = {
            "order": _order(times, list(rules)),
            "by_learned_seed": [_order(row[None], list(rules)) for row in times],
            "seeds_in_childrens_order": sum(_in_childrens_order(row, months) for row in times),
        }

    both = np.stack([_both_accuracies(rule) for rule in rules.values()], axis=1)[learned]
    counts = {}
    for mark in _OTHER_PASS_MARKS:
        onsets = [[_onset(curve, mark) for curve in seed] for seed in both]
        counts[mark] = sum(_in_childrens_order(row, months) for row in onsets)
    verdict["onset"]["seeds_in_childrens_order_by_pass_mark"] = counts
    return verdict


def _in_childrens_order(times: Any, months: Sequence[float]) -> bool:
    """Does every rule have a time, strictly before those of the rules that babies learn later?"""
    times = np.array(times, dtype=float)  # None becomes NaN
    pairs = itertools.permutations(range(len(months)), 2)
    in_order = all(times[a] < times[b] for a, b in pairs if months[a] < months[b])
    return in_order and not np.isnan(times).any()


def _order(times: Array, names: list[str]) -> str:
    """Rules from early to late, given times (seeds, rules).

    "<" needs every seed to agree, so "=" means a tie or a disagreement.
    """
    if len(times) == 0:
        return "not learned"
    times = np.nan_to_num(times, nan=np.inf)  # never is later than any time
    mean_ranks = scipy.stats.rankdata(times, axis=1).mean(axis=0)
    ranked = mean_ranks.argsort(kind="stable")

    # A "<" goes where, in every seed, all the rules to its left precede all those to its right.
    text = names[ranked[0]]
    for k in range(1, len(ranked)):
        last_before = times[:, ranked[:k]].max(axis=1)
        first_after = times[:, ranked[k:]].min(axis=1)
        sign = "<" if (last_before < first_after).all() else "="
        text += f" {sign} {names[ranked[k]]}"
    return text if "<" in text else "no order"


def _analyse_predictions(answers: Sequence[Sequence[Results]], seeds: int, epochs: int) -> Results:
    """`ask`'s answers as curves by [seed][epoch], and the stages that they show."""
    if [len(seed) for seed in answers] != [epochs] * seeds:
        raise UserError(f"need predictions by [seed][epoch], {seeds} by {epochs} like the surprise")

    def curves(key: str, name: str) -> list[list[Any]]:
        return [[answer[key][name] for answer in seed] for seed in answers]

    def theories(tolerance: float) -> list[list[str | None]]:
        def theory(answer: Results) -> str | None:
            return _theory(answer["falls"], tolerance) if answer["draws_block"] else None

        return [[theory(answer) for answer in seed] for seed in answers]

    questions = _questions()
    true_falls = {name: _really_falls(questions[name]).numpy().mean() for name in _TIPPING_BLOCKS}
    return {
        "falls": {name: curves("falls", name) for name in PROBLEMS},
        "draws_block": [[answer["draws_block"] for answer in seed] for seed in answers],
        "theory": theories(TOLERANCE),
        "tipping_points": {name: curves("tipping_points", name) for name in _TIPPING_BLOCKS},
        "true_tipping_points": {name: _tipping_point(share) for name, share in true_falls.items()},
        "verdict": _stages(theories(TOLERANCE)),
        "verdict_by_tolerance": {t: _stages(theories(t)) for t in _OTHER_TOLERANCES},
    }


def _stages(theories: list[list[str | None]]) -> Results:
    """Which theories did each seed hold, and did they arrive as a baby's do?

    This is generous to the paper: one snapshot counts as a stage, and a relapse is forgiven.
    """
    four_stages = list(THEORIES)[1:]  # after "stays"
    first_held = []
    for seed in theories:
        held = [theory for theory in seed if theory is not None]
        first_held.append(list(dict.fromkeys(held)))  # in order, without repeats

    in_order = [[t for t in seed if t in four_stages] == four_stages for seed in first_held]
    return {
        "first_held": first_held,
        "snapshots": {name: [seed.count(name) for seed in theories] for name in THEORIES},
        "seeds_in_childrens_order": sum(in_order),
    }


def summarise(results: Results) -> str:
    """What `analyse` found, as a small table and a few sentences."""
    rules, verdict = results["rules"], results["verdict"]
    seeds = len(verdict["learned"])

    lines = ["rule        months    slope   stderr  worst p    paper  accuracy  control"]
    for name, rule in rules.items():
        slope, stderr, p = (np.array(rule[key], dtype=float) for key in ("slope", "stderr", "p"))
        paper = f"{PAPER_SLOPES[name]:.3f}" if name in PAPER_SLOPES else "-"
        accuracy = np.mean(rule["accuracy"], axis=0)[-1]
        control = np.mean(rule["control_accuracy"], axis=0)[-1]
        lines.append(
            f"{name:10} {rule['months']:7g} {slope.mean():8.3g} {stderr.mean():8.2g} "
            f"{p.max():8.0e} {paper:>8} {accuracy:9.2f} {control:8.2f}"
        )
    lines.append("(Means over seeds. Slopes are per epoch, and the paper's epochs were longer.)")

    learned = sum(verdict["learned"])
    if learned:
        slope = verdict["slope"]
        sentences = [
            f"{learned} of {seeds} seeds learned every rule. By the paper's measure, steeper is "
            f"earlier: {slope['order']}. That is the children's order in "
            f"{slope['seeds_in_childrens_order']} of those {learned}."
        ]
    else:
        sentences = ["The paper's measure gives no order: no seed ended with every rule learned."]

    if "familiarity" in results:
        times = np.array([-results["familiarity"][name]["delta_kl"] for name in rules])
        matches = _in_childrens_order(times, [rule["months"] for rule in rules.values()])
        sentences.append(
            "An observer that knows no physics, only which pictures are familiar, ranks them by "
            f"the size of its surprise: {_order(times[None], list(rules))}. That "
            f"{'is' if matches else 'is not'} the children's order."
        )

    if "predictions" in results:
        stages = results["predictions"]["verdict"]
        paths = Counter(" then ".join(path) or "no theory" for path in stages["first_held"])
        held = "; ".join(f"{path} ({count} of {seeds})" for path, count in paths.most_common())
        sentences.append(
            f"Asked what happens next, {stages['seeds_in_childrens_order']} of {seeds} seeds went "
            f"through a baby's four stages in order. The theories held were: {held}."
        )
    return "\n\n".join(["\n".join(lines), *(textwrap.fill(text, 80) for text in sentences)])


def _surprise_table(surprise: Any) -> Array:
    """`analyse`'s first argument as an array, checked."""
    wanted = (
        "need `evaluate`'s results by [seed][epoch], or an array (seeds, epochs, "
        f"{len(RULES)} rules, probes, 3), with {_MIN_EPOCHS + 1} or more epochs from 0"
    )

    def stacked(scores: Any) -> Any:
        return [scores[name]["surprise"] for name in RULES] if isinstance(scores, dict) else scores

    try:
        table = np.array([[stacked(scores) for scores in seed] for seed in surprise], dtype=float)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{wanted}; got {error!r}") from None

    if table.ndim != 5 or table.size == 0:
        raise UserError(f"{wanted}; got shape {table.shape}")
    _, epochs, rules, _, kinds = table.shape
    if epochs <= _MIN_EPOCHS or rules != len(RULES) or kinds != len(KINDS):
        raise UserError(f"{wanted}; got shape {table.shape}")

    gaps = np.argwhere(~np.isfinite(table))
    if len(gaps):
        seed, epoch, rule, probe, _ = gaps[0]
        where = f"seed index {seed}, epoch {epoch}, rule {list(RULES)[rule]!r}, probe {probe}"
        raise UserError(f"the surprise has NaN or infinity, first at {where}")
    return table


def _plain(data: Any) -> Any:
    """The same data as strict JSON wants it: lists for arrays, and None for NaN."""
    text = json.dumps(data, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda _: None)


# ==== 10. The whole experiment ====================================================================


def experiment(config: Config = PRESETS["quick"], device: str = "cpu") -> Results:
    """Everything above, in memory: print(summarise(experiment())) takes a few minutes.

    The command line gives the same numbers. It only adds saving, more cores, and pictures.
    """
    # A world to learn from, and two kinds of test.
    clips = film(training_scenes(config), device)
    stimuli = make_stimuli(config.probes)
    questions = _questions()

    surprise, predictions = [], []
    with _threads(_threads_per_network(config)):
        for seed in config.seeds:
            model = _untrained(config, seed, torch.device(device))
            adam = _optimizer(model, config)

            # Test the newborn, and then test again after each epoch of watching blocks.
            scores = [evaluate(model.surprise, stimuli)]
            answers = [_ask_network(model, questions)]
            for epoch in range(1, config.epochs + 1):
                for _ in _train_epoch(model, adam, clips, config, seed, epoch):
                    pass  # each turn of this loop is one gradient step
                scores.append(evaluate(model.surprise, stimuli))
                answers.append(_ask_network(model, questions))

            surprise.append(scores)
            predictions.append(answers)

        # What would an observer with no physics have scored?
        familiar = evaluate(familiarity(clips), stimuli)

    # Fit the paper's lines, and find the stages.
    return analyse(surprise, predictions, familiar)


def _threads_per_network(config: Config) -> int:
    """The small network gains little from a second thread, and crawls if that one's core is busy.

    One thread also gives the same digits however many cores there are.
    """
    return 1 if config.networks == "small" else torch.get_num_threads()


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """For a while, let torch use this many threads, and round numbers below 1e-38 to zero.

    A dead unit's momentum fades to such "denormal" numbers, which can halve a CPU's speed.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        torch.set_flush_denormal(False)


# ==== 11. Run folder ==============================================================================
# The tutorial ends here. The appendix makes the same experiment safe to stop, and quick to repeat.
# Files appear whole or not at all, a seed has one trainer, and whatever is read back is checked.

FORMAT = 2  # format 1 had no `recipe` and no cache
_QUICK_OF_FORMAT_1: dict[str, Any] = {"epochs": 20, "probes": 128}
_COLUMNS = ["seed", "epoch", "rule", "pair", *KINDS]
_TRAINING_CODE = ("2.", "3.", "4.", "6.", "7.")  # the sections that decide a network's weights
_MEASURING_CODE = ("2.", "3.", "4.", "5.", "6.", "8.")  # and those that decide its measurements


class Run:
    """A run folder. Given a config, it is begun, or checked and extended by any new seeds."""

    def __init__(self, out: str | Path, config: Config | None = None) -> None:
        self.out = Path(out).expanduser()
        if config is not None:
            with _locked(self.out, patience=30):
                self._agree_on(config)
        self._record, self.config = _read_config(self.out / "config.json")
        self.seeds = list(self.config.seeds)  # that the stages work on; narrow it to work on fewer

    def snapshots(self, seed: int) -> list[Path]:
        """Where the seed's snapshots go, from epoch 0."""
        epochs = range(self.config.epochs + 1)
        return [self.out / f"seed-{seed}" / f"epoch-{epoch:03}.pt" for epoch in epochs]

    def model(self, seed: int, epoch: int = -1) -> RSSM:
        """A snapshot as a network on the CPU; by default the last that there is."""
        if seed not in self.config.seeds:
            raise UserError(f"{self.out} has no seed {seed}; it has {list(self.config.seeds)}")
        saved = {e: path for e, path in enumerate(self.snapshots(seed)) if path.exists()}
        if not saved:
            raise UserError(f"seed {seed} of {self.out} has no snapshots: run `train` first")
        path = saved.get(epoch if epoch >= 0 else max(saved) + 1 + epoch)
        if path is None:
            raise UserError(f"seed {seed} has no epoch {epoch}; it has {list(saved)}")

        model = RSSM(self.config.networks, centred=self.config.recipe == "centred")
        _restore(model, path)
        return model

    def losses(self, seed: int) -> Array:
        """Training and validation loss (2, epochs so far). Reading them checks every snapshot."""
        snapshots = map(_load, self.snapshots(seed)[: max(self._reached(seed), 0) + 1])
        return np.array([(s["train_loss"], s["val_loss"]) for s in snapshots], dtype=float).T

    def surprise(self) -> dict[int, Array]:
        """By seed, (epochs from 0, rules, probes, 3 kinds), with NaN where `probe` has not been."""
        shape = (self.config.epochs + 1, len(RULES), self.config.probes, len(KINDS))
        table = {seed: np.full(shape, np.nan) for seed in self.config.seeds}
        for seed in table:
            if self._record["format"] == 1 and not (self.out / "cache" / f"seed-{seed}").exists():
                _read_old_table(self.out / "surprise.csv", seed, table[seed])
            for epoch in range(self._reached(seed) + 1):
                measured = self._cached(seed, epoch)
                if measured is not None:
                    table[seed][epoch] = measured["surprise"].numpy()
        return table

    def _reached(self, seed: int) -> int:
        """The epoch up to which the seed has every snapshot; -1 if it has none."""
        return len(list(itertools.takewhile(Path.exists, self.snapshots(seed)))) - 1

    def _cache_entry(self, seed: int, epoch: int) -> tuple[Path, list[int]]:
        """Where a snapshot's measurements go, and checksums of all that they depend on."""
        snapshot = self.snapshots(seed)[epoch]
        key = [zlib.crc32(snapshot.read_bytes()), _checksum(_MEASURING_CODE), self.config.probes]
        return self.out / "cache" / snapshot.relative_to(self.out), key

    def _cached(self, seed: int, epoch: int) -> Results | None:
        """A snapshot's measurements, unless they are missing, damaged or out of date."""
        path, key = self._cache_entry(seed, epoch)
        try:
            measured = _load(path)
        except UserError:
            return None
        return measured if measured["key"] == key else None

    def _agree_on(self, config: Config) -> None:
        """Write the settings, or hold them against the folder's and add any new seeds."""
        path = self.out / "config.json"
        trained = any(file.stem != "epoch-000" for file in self.out.glob("seed-*/epoch-*.pt"))
        record = {"format": FORMAT, **asdict(config)}
        seeds = set(config.seeds)

        if path.exists():
            old_record, old = _read_config(path)
            if old_record["format"] == 1:
                config = _as_quick_was(config, old)
            if trained:
                _require(self.out, old, config)
            if _differences(old, config):
                self._forget_untrained()
            else:
                record = old_record
                seeds |= {seed for seed in old.seeds if (self.out / f"seed-{seed}").exists()}
        elif trained:
            raise UserError(f"there are snapshots but no {path}: restore it, or choose a new --out")

        for seed in seeds:  # a seed belongs to the run for as long as it has a folder
            (self.out / f"seed-{seed}").mkdir(exist_ok=True)
        _write(path, _json(record | {"seeds": sorted(seeds)}))

    def _forget_untrained(self) -> None:
        """Remove what earlier settings left, in a folder where nothing has been learned."""
        for folder in self.out.glob("seed-*/"):
            with _locked(folder):
                (folder / "epoch-000.pt").unlink(missing_ok=True)
                (folder / "resume.pt").unlink(missing_ok=True)
        (self.out / "stimuli.npz").unlink(missing_ok=True)


def _as_quick_was(config: Config, old: Config) -> Config:
    """Where `config` has today's quick setting and `old` has that of format 1, keep the old."""
    for name, was in _QUICK_OF_FORMAT_1.items():
        asks_for_quick = getattr(config, name) == getattr(PRESETS["quick"], name)
        if asks_for_quick and getattr(old, name) == was:
            config = replace(config, **{name: was})
    return config


def _require(out: Path, old: Config, new: Config) -> None:
    differences = _differences(old, new)
    if differences:
        raise UserError(f"{out} was made with {differences}: keep that, or use a new --out")


def _differences(old: Config, new: Config) -> str:
    """How two configs differ, apart from their seeds."""
    names = [f.name for f in fields(Config) if f.name != "seeds"]
    values = [(_flag(name), getattr(old, name), getattr(new, name)) for name in names]
    return ", ".join(f"{flag} {was} (not {now})" for flag, was, now in values if was != now)


def _read_config(path: Path) -> tuple[Results, Config]:
    if not path.exists():
        raise UserError(f"there is no {path}: run `train` first")
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise UserError(
                f"its format {record['format']} is newer than {FORMAT}; upgrade dev_sgd"
            )
        if record["format"] == 1:
            record["recipe"] = "plain"
        return record, Config(**{setting.name: record[setting.name] for setting in fields(Config)})
    except KeyError as error:
        raise UserError(f"cannot use {path}: it lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot use {path}: {error}") from None


def _read_old_table(path: Path, seed: int, table: Array) -> None:
    """Fill in a seed's surprise from surprise.csv, the only place where format 1 kept it."""
    if not path.exists():
        return
    try:
        for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
            if int(row["seed"]) == seed and row["rule"] in RULES:
                place = int(row["epoch"]), list(RULES).index(row["rule"]), int(row["pair"])
                table[place] = [float(row[kind]) for kind in KINDS]
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"cannot read {path} ({error!r}): delete it, and run `probe`") from None


def _without_comments(source: str) -> str:
    """Code without docstrings, comments and blank lines, but with its sections' titles."""
    source = re.sub(r'(?s:""".*?""")|#(?! ====).*', "", source)
    return "\n".join(line.rstrip() for line in source.splitlines() if line.strip())


_CODE = _without_comments(Path(__file__).read_text(encoding="utf-8"))  # as it was when imported


def _checksum(sections: tuple[str, ...]) -> int:
    """A number that changes with the code of these sections."""
    code = "".join(text for text in _CODE.split("# ==== ") if text.startswith(sections))

    # A notebook can change a constant without touching the file, so their values count too.
    assigned = re.findall(r"^([A-Z_, ]+)[:=]", code, re.MULTILINE)
    constants = [globals().get(name) for name in re.findall(r"\w+", " ".join(assigned))]
    values = json.dumps(constants, default=lambda value: "" if callable(value) else str(value))
    return zlib.crc32((code + values).encode())


def _write(path: Path, data: bytes) -> None:
    """Write under another name, and then rename, which is one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with part.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; earlier files are safe") from None
    finally:
        part.unlink(missing_ok=True)


def _json(content: Results) -> bytes:
    return json.dumps(content, indent=1).encode()


def _save(path: Path, content: Results) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    _write(path, buffer.getvalue())


def _load(path: Path) -> Results:
    """What a .pt file holds, on the CPU. Loading runs no pickled code."""
    if not path.exists():
        raise UserError(f"there is no {path}: run `train` first")
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip() is None:  # torch.load would miss a flipped bit
                return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # damage can show as an error of any class
            if _out_of_memory(error):
                raise
    raise UserError(f"{path} is damaged: delete it, and run `train` to make it again")


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error)


def _restore(model: RSSM, path: Path) -> None:
    weights = _load(path)["model"]
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        raise UserError(f"the model has been edited since {path}: use a new --out") from None


@contextmanager
def _locked(folder: Path, patience: float = 0) -> Iterator[None]:
    """Be the only process at work in a folder. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience
    with (folder / ".lock").open("a") as file:
        while not _take_lock(file):
            if time.monotonic() >= deadline:
                raise UserError(f"another process is at work in {folder}")
            time.sleep(0.1)
        yield


def _take_lock(file: IO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass  # some cluster file systems have no locks, and there we go without
    return True


# ==== 12. Figures =================================================================================
# Nothing here uses pyplot, so no display is needed. Wherever a figure shows a network, it is the
# first seed's, and a rule's videos are those of its first probe.

_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9"]  # colour-blind safe


class _Picture(Figure):
    """A figure that Jupyter can show by itself."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self, dpi: int = 100) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=dpi)
        return buffer.getvalue()


def show(videos: dict[str, Video]) -> Figure:
    """Labelled videos as film strips, one above another, with every second frame."""
    strips = [(label, video) for label, batch in videos.items() for video in _as_uint8(batch)]
    figure = _Picture(10, 0.2 + len(strips))
    for row, (label, video) in enumerate(strips):
        _strip(figure.add_subplot(len(strips), 1, row + 1), video[1::2], label)
    return figure


def plot(results: Results, run: Run | None = None) -> dict[str, Figure]:
    """The figures of `analyse`'s or `report`'s results, by name. A run adds those with video."""
    stimuli = make_stimuli(run.config.probes) if run else {}
    return dict(_figures(results, run, stimuli))


def _figures(results: Results, run: Run | None, stimuli: Stimuli) -> dict[str, _Picture]:
    figures = {"delta_kl": _delta_kl_figure(results), "accuracy": _accuracy_figure(results)}
    if "val_loss" in results:
        figures["loss"] = _loss_figure(results)
    if "predictions" in results:
        imagined = _imagined_at_five_ages(results, run) if run else {}
        figures["development"] = _development_figure(results, imagined)
        figures["tipping_points"] = _tipping_figure(results)
    if run:
        model = _first_model(results, run)
        figures["rules"] = _rules_figure(results, stimuli)
        for name, title, colour in _styles(results):
            videos = _first_probe(stimuli, name)
            figures[f"surprise_{name}"] = _surprise_figure(model, videos, title, colour)
    return figures


def _development_figure(results: Results, imagined: dict[str, Array]) -> _Picture:
    """What the network imagines, how often it expects a fall, and which theory that is."""
    layout = [["films", "falls"], ["films", "theory"]] if imagined else [["falls"], ["theory"]]
    figure = _Picture(10 if imagined else 6, 5.6)
    axes: Any = figure.subplot_mosaic(layout)  # type: ignore[arg-type]
    _falls_panel(axes["falls"], results)
    _theory_panel(axes["theory"], results)

    if imagined:
        rows = [_side_by_side(video[3::4]) for video in imagined.values()]
        axes["films"].imshow(np.vstack(rows))
        middles = (np.arange(len(rows)) + 0.5) * len(rows[0])
        axes["films"].set_yticks(middles, list(imagined))
        axes["films"].tick_params(length=0)
        axes["films"].set(title="What it imagines", xticks=[], xlabel="time →", frame_on=False)
    return figure


def _falls_panel(ax: Axes, results: Results) -> None:
    predictions = results["predictions"]
    no_block = np.logical_not(predictions["draws_block"])
    for (name, falls), colour in zip(predictions["falls"].items(), itertools.cycle(_COLOURS)):
        mean = np.ma.array(falls, mask=no_block).mean(axis=0)
        really_falls = name in list(THEORIES.values())[-1]
        style = "-" if really_falls else "--"
        ax.plot(results["epochs"], mean, style, color=colour, linewidth=2, label=name)
    ax.set(title="How often it expects a fall", ylabel="mean over seeds", ylim=(-0.03, 1.03))
    ax.legend(title="dashed: should stay", fontsize="small")
    _epoch_axis(ax, results)


def _theory_panel(ax: Axes, results: Results) -> None:
    colours = dict(zip(THEORIES, itertools.cycle(["darkgray", *_COLOURS])))
    theories = results["predictions"]["theory"]
    for row, seed in enumerate(theories):
        fills = [colours.get(theory, "whitesmoke") for theory in seed]
        ax.barh(row, 1, left=np.array(results["epochs"]) - 0.5, color=fills)

    # A baby's stages, at equal widths, are also the key to the colours.
    across = ax.get_yaxis_transform()  # x from 0 to 1, and y in rows
    width = 1 / len(colours)
    for i, (theory, colour) in enumerate(colours.items()):
        ax.barh(-1.2, width, left=i * width, color=colour, transform=across)
        ax.text((i + 0.5) * width, -1.2, theory, ha="center", va="center", transform=across)

    seeds = results.get("seeds", range(len(theories)))
    ax.set_yticks([-1.2, *range(len(theories))], ["a baby", *(f"seed {seed}" for seed in seeds)])
    ax.set(title="The theory that fits (pale: none)", ylim=(len(theories) - 0.5, -1.7))
    _epoch_axis(ax, results)


def _tipping_figure(results: Results) -> _Picture:
    figure = _Picture(7.5, 4.2)
    ax = figure.subplots()
    predictions = results["predictions"]
    for (name, points), colour in zip(predictions["tipping_points"].items(), _COLOURS):
        points = np.ma.masked_invalid(np.array(points, dtype=float))
        _seed_curves(ax, results["epochs"], points, colour, name)
        ax.axhline(predictions["true_tipping_points"][name], color=colour, linestyle="--")
    ax.set_title("Support that a block is thought to need (dashed: the truth; faint: seeds)")
    ax.set(ylabel=f"share of the base ({_LEAST_SUPPORT}: it never falls)", ylim=(0.05, 1))
    ax.legend(loc="upper right", ncols=3)
    _epoch_axis(ax, results)
    return figure


def _delta_kl_figure(results: Results) -> _Picture:
    """The paper's Fig. 3: a line through the mean over seeds, and around it the seeds."""
    figure = _Picture(7.5, 4.6)
    ax = figure.subplots()
    epochs = results["epochs"][1:]
    for name, title, colour in _styles(results):
        curves = np.array(results["rules"][name]["delta_kl"])[:, 1:]
        fit = _fit(curves.mean(axis=0))
        ax.plot(epochs, curves.T, color=colour, alpha=0.4, linewidth=0.7)
        label = f"{title}: slope {fit['slope']:.3g}"
        ax.plot(epochs, fit["band"].mean(axis=0), color=colour, linewidth=2, label=label)
        ax.fill_between(epochs, *fit["band"], color=colour, alpha=0.25, linewidth=0)
    ax.set(xlabel="epoch", ylabel="delta KL: violated - expected")
    ax.locator_params(axis="x", integer=True)
    ax.set_title("OLS fits with their 95% bands (thin: each seed)")
    ax.legend(loc="upper left")
    return figure


def _accuracy_figure(results: Results) -> _Picture:
    figure = _Picture(10, 4.2)
    left, right = figure.subplots(1, 2, sharey=True)
    for ax, key, rival in ((left, "accuracy", "expected"), (right, "control_accuracy", "control")):
        for name, title, colour in _styles(results):
            _seed_curves(
                ax, results["epochs"], np.array(results["rules"][name][key]), colour, title
            )
        ax.axhline(0.5, color="gray", linestyle=":", label="chance")
        ax.set(title=f"Violated surprises more than {rival}", ylim=(-0.02, 1.02))
        _epoch_axis(ax, results)
    left.set_ylabel("share of probes (faint: each seed)")
    right.legend(loc="lower right")
    return figure


def _loss_figure(results: Results) -> _Picture:
    figure = _Picture(7, 4)
    ax = figure.subplots()
    epochs = results["epochs"]
    _seed_curves(ax, epochs, np.array(results["train_loss"], dtype=float), "silver", "training")
    _seed_curves(ax, epochs, np.array(results["val_loss"]), "black", "validation")
    ax.set(xlabel="epoch", ylabel="loss per clip (nats; faint: each seed)", yscale="log")
    ax.legend()
    return figure


def _rules_figure(results: Results, stimuli: Stimuli) -> _Picture:
    """The paper's Fig. 1A: each scene as it starts, and how its three videos end."""
    styles = _styles(results)
    figure = _Picture(2.2 * len(styles), 6.8)
    columns = figure.subplots(4, len(styles), squeeze=False).T
    for (top, *rest), (name, title, colour) in zip(columns, styles):
        videos = _first_probe(stimuli, name)
        top.set_title(title, color=colour, weight="bold")
        _strip(top, videos[0, :1], "start")
        for ax, video, kind in zip(rest, videos, KINDS):
            _strip(ax, video[-1:], f"{kind} end")
    return figure


def _surprise_figure(model: RSSM, videos: Array, title: str, colour: str) -> _Picture:
    """The paper's Figs. 2, 4, 5 and 6. Like them, it leaves out the first three frames."""
    first = 3
    figure = _Picture(11, 5)
    top, *rows = figure.subplots(4, height_ratios=[3, 1, 1, 1])
    for surprise, kind, ink in zip(model.surprise(videos), KINDS, ("black", colour, "silver")):
        top.plot(range(first, FRAMES), surprise[first:], "o-", color=ink, label=kind)
    top.axvline(RELEASE - 0.5, color="gray", linestyle=":", label="the block is let go")
    top.set(title=title, xlabel="frame", ylabel="surprise (nats)")
    top.set(xticks=range(FRAMES), xlim=(first - 0.5, FRAMES - 0.5))
    top.legend(ncols=2)

    expected, violated, _ = videos
    imagined = model.imagine(violated[None])[0]
    _strip(rows[0], expected[first:], "expected")
    _strip(rows[1], violated[first:], "violated")
    _strip(rows[2], imagined[first:], "imagined")
    return figure


def _animation(results: Results, model: RSSM, stimuli: Stimuli) -> bytes:
    """A GIF of expected beside violated, with the surprise adding up as they play."""
    styles = _styles(results)
    figure = _Picture(2.6 * len(styles), 3.2)
    tops, bottoms = figure.subplots(2, len(styles), squeeze=False, sharey="row")

    panels = []
    for top, bottom, (name, title, colour) in zip(tops, bottoms, styles):
        pair = _first_probe(stimuli, name)[:2]
        surprise = model.surprise(pair).numpy()
        surprise[:, :RELEASE] = 0
        totals = surprise.cumsum(axis=1)

        top.set_title(title, color=colour, weight="bold")
        image = _strip(top, pair[:, 0], "")
        bars = bottom.bar(KINDS[:2], totals[:, -1], color=["black", colour])
        bottom.margins(y=0.2)  # room for the numbers
        panels.append((pair, totals, image, bars, bottom.bar_label(bars, fmt="%.0f")))
    bottoms[0].set_ylabel("surprise (nats)")

    def play(frame: int) -> list:
        for pair, totals, image, bars, labels in panels:
            image.set_data(_side_by_side(pair[:, frame]))
            for bar, label, total in zip(bars, labels, totals[:, frame]):
                bar.set_height(total)
                label.set_text(f"{total:.0f}")
                label.xy = (label.xy[0], total)
        return []

    figure.draw_without_rendering()  # lay it out once, not for every frame
    figure.set_layout_engine(None)
    with TemporaryDirectory() as folder:  # an animation can be saved only to a file
        path = Path(folder, "animation.gif")
        FuncAnimation(figure, play, frames=FRAMES).save(path, writer="pillow", fps=6, dpi=100)
        return path.read_bytes()


def _imagined_at_five_ages(results: Results, run: Run) -> dict[str, Array]:
    """One lopsided block, as the first seed imagines it over training, and as it really falls."""
    truth = _as_uint8(draw(film(sample_scenes(1, ranges=LOPSIDED))))
    last = results["epochs"][-1]
    ages = [0, *(round(last**power) for power in (0.3, 0.5, 0.7, 1))]  # even on a log scale
    videos = {}
    for epoch in ages:
        model = _first_model(results, run, epoch)
        videos[f"epoch {epoch}"] = model.predict(truth[:, :RELEASE])[0]
    return videos | {"truth": truth[0]}


def _first_model(results: Results, run: Run, epoch: int = -1) -> RSSM:
    return run.model(results.get("seeds", run.seeds)[0], results["epochs"][epoch])


def _first_probe(stimuli: Stimuli, name: str) -> Array:
    return np.stack([stimuli[f"{name}_{kind}"][0] for kind in KINDS])


def _styles(results: Results) -> list[tuple[str, str, str]]:
    """Each rule's name, title and colour."""
    pairs = zip(results["rules"].items(), itertools.cycle(_COLOURS))
    return [(name, f"{name} ({rule['months']:g} months)", colour) for (name, rule), colour in pairs]


def _seed_curves(ax: Axes, epochs: list[int], curves: Array, colour: str, label: str) -> None:
    """Curves (seeds, epochs), faintly, and their mean."""
    ax.plot(epochs, curves.T, color=colour, alpha=0.25, linewidth=0.7)
    ax.plot(epochs, curves.mean(axis=0), color=colour, linewidth=2, label=label)


def _epoch_axis(ax: Axes, results: Results) -> None:
    """Most happens early, so the early epochs get more room."""
    last = results["epochs"][-1]
    planned = results["config"]["epochs"] if "config" in results else last
    ticks = [0, 2, 5, 10, 20, 40, 80, 200, 500, 1000, 2000, 5000]
    ticks = [tick for tick in ticks if tick == 0 or tick >= last / 40]
    ax.set_xscale("asinh", linear_width=max(planned / 10, 4))
    ax.set_xticks(ticks, [str(tick) for tick in ticks])
    ax.set_xticks([], minor=True)
    ax.set(xlim=(0, last), xlabel="epoch (early ones stretched)")


def _strip(ax: Axes, frames: Array, label: str) -> Any:
    ax.set(xticks=[], yticks=[], ylabel=label, frame_on=False)
    return ax.imshow(_side_by_side(frames))


def _side_by_side(frames: Array) -> Array:
    """Frames (T, 64, 64, 3) as one wide picture, each in a white border."""
    border = [(0, 0), (1, 1), (1, 1), (0, 0)]  # a pixel before and after the rows and the columns
    bordered = np.pad(frames, border, constant_values=255)
    return np.hstack(list(bordered))


# ==== 13. Stages ==================================================================================
# `train` saves the snapshots, `probe` measures them, and `report` sums up. Each goes on from
# wherever it was stopped. Their work is cut into jobs that take turns on a few threads. Torch
# computes outside Python's global lock, so threads use every core; and unlike processes, they share
# the clips and cannot outlive the program.

_MOST_WORKERS = 8  # more would add memory, and mostly wait for Python's lock
_PATIENCE = 6  # seconds of silence before a line of progress
_OLDER = "These networks are older than the code: its world, model or training has been edited."


def train(
    run: Run,
    device: str | None = None,
    float32: bool = False,
    compile: bool = False,
    until: int | None = None,
) -> None:
    """Train whichever of the run's seeds are not finished, or only up to the epoch `until`."""
    _train(_Lab(run, device), float32, compile, until, and_measure=False)


def probe(run: Run, device: str | None = None) -> None:
    """Measure every snapshot that needs it, and export surprise.csv."""
    _probe(_Lab(run, device))


def report(run: Run, copy_to: str | Path | None = None, device: str | None = None) -> Results:
    """Probe, and write results.json and the figures, in the run folder and perhaps `copy_to`."""
    return _report(_Lab(run, device), copy_to)


class _Step(NamedTuple):
    """What a job says when it pauses."""

    work: float  # done since it last paused
    news: str = ""


class _Lab:
    """What the stages share: a run, a device, the workers, and materials that are made once."""

    def __init__(self, run: Run, device: str | None) -> None:
        self.run = run
        self.device = _use_device(device)
        self.threads = _threads_per_network(run.config)
        cores = torch.get_num_threads() if self.device.type == "cpu" else self.threads
        self.workers = min(cores // self.threads, _MOST_WORKERS)
        if hasattr(os, "sysconf"):  # not on Windows
            gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 10**9
            self.workers = max(min(self.workers, gigabytes - 1), 1)  # one each, and one to share
        torch.empty(8_000_000)  # once 32 MB is freed, Linux's malloc reuses its pages

    @cached_property
    def tests(self) -> tuple[Stimuli, dict[str, Clips]]:
        tasks: list[Callable] = [partial(_compact_stimuli, self.run.config.probes), _questions]
        stimuli, questions = self.do("drawing the test videos", tasks, one_by_one=True)
        return stimuli, questions

    @cached_property
    def clips(self) -> tuple[Clips, Clips]:
        """For training, and for validation."""
        parts = _in_parts(training_scenes(self.run.config), _SCENES_AT_ONCE)
        parts.append(validation_scenes(self.run.config))
        tasks = [partial(film, part) for part in parts]
        *pool, held_out = self.do("simulating", tasks, one_by_one=True)
        return _joined(pool), held_out

    def do(self, label: str, tasks: Sequence[Callable], one_by_one: bool = False) -> Any:
        """Call the functions, side by side or one by one. Returns their results in a list.

        Simulations go one by one: in their many small steps, two would fight for Python's lock.
        """
        results = [None] * len(tasks)

        def job(i: int) -> Iterator[_Step]:
            results[i] = tasks[i]()
            yield _Step(work=1)

        jobs = [job(i) for i in range(len(tasks))]
        if one_by_one:
            jobs = [itertools.chain(*jobs)]
        self.take_turns(label, deque(jobs), work=len(tasks))
        return results

    def take_turns(self, label: str, waiting: deque[Iterator[_Step]], work: float) -> None:
        """Advance the jobs a step at a time, until all have ended. A job may add others."""
        progress = _Progress(label, work)
        running: dict[futures.Future, Iterator[_Step]] = {}
        pool = futures.ThreadPoolExecutor(self.workers, initializer=self._start_worker)
        with _threads(self.threads), pool:
            while waiting or running:
                while waiting and len(running) < self.workers:
                    job = waiting.popleft()
                    running[pool.submit(next, job, None)] = job

                paused, _ = futures.wait(running, timeout=1, return_when=futures.FIRST_COMPLETED)
                progress.add(_Step(work=0))
                for future in paused:
                    job = running.pop(future)
                    step = future.result()  # a job's error is raised here
                    if step is not None:
                        progress.add(step)
                        waiting.append(job)

    def _start_worker(self) -> None:
        """Each thread has its own copy of these settings."""
        torch.set_num_threads(self.threads)
        torch.set_flush_denormal(True)
        _use_device(str(self.device))


class _Progress:
    """Prints the jobs' news with the time left, and a line of its own if they are long silent."""

    def __init__(self, label: str, work: float) -> None:
        self.label = label
        self.work = work
        self.done = 0.0
        self.began = self.last_line = time.monotonic()
        print(f"{label} ...", flush=True)

    def add(self, step: _Step) -> None:
        self.done += step.work
        now = time.monotonic()
        if step.news or now > self.last_line + _PATIENCE:
            line = step.news or f"{self.label} ..."
            if self.done:
                left = (now - self.began) * max(self.work / self.done - 1, 0)
                line += f"  {timedelta(seconds=round(left))} left"
            print(line, flush=True)
            self.last_line = now


def _compact_stimuli(probes: int) -> Stimuli:
    """`make_stimuli` in a third of the memory: a still video keeps only one frame."""
    stimuli = {}
    for name, videos in _each_stimulus(probes):
        if (videos == videos[:, :1]).all():
            videos = np.broadcast_to(videos[:, :1].copy(), videos.shape)
        stimuli[name] = videos
    return stimuli


def _use_device(name: str | None) -> torch.device:
    """Choose the device, and see that it works."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.ones(1, device=name).device  # "cuda" gets its number here
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = _first_line(error)
        raise UserError(f"--device {name} does not work here ({cause}); try --device cpu") from None
    return device


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _train(lab: _Lab, float32: bool, compile: bool, until: int | None, and_measure: bool) -> None:
    """Train the seeds side by side. With `and_measure`, each new snapshot is measured at once."""
    run, config = lab.run, lab.run.config
    last = config.epochs if until is None else min(until, config.epochs)
    if last < 0:
        raise UserError(f"--until must be an epoch, 0 or more, not {until}")
    if compile:
        _check_compiler(lab.device)
        lab.workers = 1  # the compiler works in one thread at a time

    jobs: deque[Iterator[_Step]] = deque()
    work = 0.0  # counted in training clips; a validation clip is about a third of one
    measuring_work = 2 * config.probes if and_measure else 0

    def measure(seed: int, epoch: int) -> Iterator[_Step]:
        _measure(lab, *lab.tests, seed, epoch)
        yield _Step(measuring_work)

    def train_seed(seed: int, model: RSSM, adam: Any, epochs: range) -> Iterator[_Step]:
        for epoch in epochs:
            yield from _train_and_save(run, seed, epoch, model, adam, *clips)
            if and_measure:
                jobs.append(measure(seed, epoch))

    with ExitStack() as locks:
        for seed in run.seeds:
            locks.enter_context(_locked(run.snapshots(seed)[0].parent))
            model = _untrained(config, seed, lab.device, float32)
            adam = _optimizer(model, config)
            epochs = range(_resume(run, seed, model, adam), last + 1)
            if not epochs:
                print(f"seed {seed} is already trained", flush=True)
                continue

            print(f"seed {seed} is being trained on {lab.device}, from epoch {epochs[0]}")
            if compile:
                model._encode = torch.compile(model._encode)  # type: ignore[method-assign]
                model.decode = torch.compile(model.decode)  # type: ignore[method-assign]
            jobs.append(train_seed(seed, model, adam, epochs))
            work += config.train_size * sum(epoch > 0 for epoch in epochs)
            work += (config.val_size / 3 + measuring_work) * len(epochs)

        _require(run.out, Run(run.out).config, config)  # they could change until we held the locks
        if jobs:
            clips = [Clips(*(x.to(lab.device) for x in part)) for part in lab.clips]
            lab.take_turns("training", jobs, work)

    # This reads every snapshot, and so also names a damaged one. Measuring does both by itself.
    if not and_measure:
        paths = [path for seed in run.seeds for path in run.snapshots(seed) if path.exists()]
        tasks = [partial(_is_older, path) for path in paths]
        if any(lab.do("checking the snapshots", tasks)):
            print(_OLDER)


def _resume(run: Run, seed: int, model: RSSM, adam: torch.optim.Adam) -> int:
    """Put model and optimizer back as the seed left them. Returns the next epoch."""
    folder = run.snapshots(seed)[0].parent
    for leftover in folder.glob("*.part"):
        leftover.unlink()

    # resume.pt holds the optimizer's state, and goes when the seed is finished.
    reached = run._reached(seed)
    if not (folder / "resume.pt").exists():
        return reached + 1 if reached == run.config.epochs else 0
    saved = _load(folder / "resume.pt")
    if saved["epoch"] > reached:  # an earlier snapshot has been deleted
        return 0

    _restore(model, run.snapshots(seed)[saved["epoch"]])
    adam.load_state_dict(adam.state_dict() | {"state": saved["state"]})
    return saved["epoch"] + 1


def _train_and_save(
    run: Run, seed: int, epoch: int, model: RSSM, adam: Any, pool: Clips, held_out: Clips
) -> Iterator[_Step]:
    """One epoch: train, validate and save. Epoch 0 has no training."""
    config = run.config
    sums = pool.poses.new_zeros(2)  # kept on the device, so that no step waits for it
    if epoch > 0:
        steps = math.ceil(config.train_size / config.batch_size)
        for batch_sums in _train_epoch(model, adam, pool, config, seed, epoch):
            sums += batch_sums
            yield _Step(config.train_size / steps)
    loss, kl = (sums / config.train_size).tolist()

    val_loss = 0.0
    for losses in _validate(model, held_out, config):
        val_loss += losses.sum().item() / config.val_size
        yield _Step(len(losses) / 3)
    if not math.isfinite(loss + val_loss):
        raise UserError(
            f"seed {seed}'s loss is not finite in epoch {epoch}, which is not saved: "
            "try a lower --lr, with a new --out if any epoch was saved"
        )

    path = run.snapshots(seed)[epoch]
    snapshot = {
        "model": {name: weight.cpu() for name, weight in model.state_dict().items()},
        "train_loss": loss if epoch > 0 else None,
        "val_loss": val_loss,
        "code": _checksum(_TRAINING_CODE),
    }
    _save(path, snapshot)
    if epoch < config.epochs:
        _save(path.with_name("resume.pt"), {"epoch": epoch, "state": adam.state_dict()["state"]})
    else:
        path.with_name("resume.pt").unlink(missing_ok=True)

    if epoch > 0:
        scores = f"loss {loss:.0f}  KL {kl:.1f}  validation {val_loss:.0f}"
        yield _Step(0, news=f"seed {seed}  epoch {epoch}/{config.epochs}  {scores}")


def _is_older(snapshot: Path) -> bool:
    return _load(snapshot).get("code") != _checksum(_TRAINING_CODE)


def _check_compiler(device: torch.device) -> None:
    print("trying the compiler", flush=True)
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        raise UserError(f"--compile does not work here ({_first_line(error)})") from None


def _measure(lab: _Lab, stimuli: Stimuli, questions: dict, seed: int, epoch: int) -> Results:
    """Give one snapshot both tests, and cache all that a report needs of it."""
    path, key = lab.run._cache_entry(seed, epoch)
    snapshot = _load(lab.run.snapshots(seed)[epoch])
    model = lab.run.model(seed, epoch).to(lab.device)

    scores = evaluate(model.surprise, stimuli)
    measured = {name: snapshot.get(name) for name in ("train_loss", "val_loss", "code")}
    measured["surprise"] = torch.tensor(np.stack([rule["surprise"] for rule in scores.values()]))
    measured["answers"] = _ask_network(model, questions)
    _save(path, measured | {"key": key})
    return measured


def _probe(lab: _Lab) -> dict[tuple[int, int], Results]:
    """Returns every snapshot's measurements, by seed and epoch."""
    run = lab.run
    snapshots = [(seed, epoch) for seed in run.seeds for epoch in range(run._reached(seed) + 1)]
    if not snapshots:
        raise UserError(f"{run.out} has no snapshots: run `train` first")

    cached = lab.do("reading the cache", [partial(run._cached, *which) for which in snapshots])
    measured = dict(zip(snapshots, cached))
    missing = [which for which in snapshots if measured[which] is None]
    if missing:
        tasks = [partial(_measure, lab, *lab.tests, *which) for which in missing]
        measured.update(zip(missing, lab.do(f"probing {len(missing)} snapshots", tasks)))

    lab.do("writing surprise.csv", [partial(_export_surprise, run)])
    return measured


def _export_surprise(run: Run) -> None:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(_COLUMNS)
    names = list(RULES)
    for seed, table in run.surprise().items():
        for epoch, rule, pair in np.argwhere(~np.isnan(table[..., 0])).tolist():
            nats = [f"{total:.6f}" for total in table[epoch, rule, pair].tolist()]
            rows.writerow([seed, epoch, names[rule], pair, *nats])
    _write(run.out / "surprise.csv", text.getvalue().encode())


def _report(lab: _Lab, copy_to: str | Path | None) -> Results:
    run = lab.run
    reached = {seed: run._reached(seed) for seed in run.seeds}  # as of now: training may go on
    seeds = [seed for seed in run.seeds if reached[seed] >= _MIN_EPOCHS]
    if not seeds:
        raise UserError(f"no seed of {run.out} has {_MIN_EPOCHS} epochs yet: run `train` first")
    results = _results(lab, seeds, last=min(reached[seed] for seed in seeds))

    stimuli, _ = lab.tests
    (pictures,) = lab.do("drawing the figures", [lambda: _picture_files(results, run, stimuli)])
    _publish(run.out / "figures", pictures)
    _write(run.out / "results.json", _json(results))
    if copy_to:
        _publish(Path(copy_to).expanduser(), pictures | {"results.json": _json(results)})

    print(f"\nThe figures are in {run.out / 'figures'}, and all the numbers in results.json.\n")
    print(summarise(results))
    if not results["finished"]:
        print(f"\nUnfinished: this is up to epoch {results['epochs'][-1]} of {run.config.epochs}.")
    if results["left_out"]:
        print(f"\nLeft out, with fewer than {_MIN_EPOCHS} epochs: seeds {results['left_out']}.")
    if results["older_than_code"]:
        print(f"\n{_OLDER}")
    return results


def _results(lab: _Lab, seeds: list[int], last: int) -> Results:
    """All that goes into results.json."""
    run = lab.run
    measured = _probe(lab)
    stimuli, _ = lab.tests
    pool, held_out = lab.clips

    def by_seed_and_epoch(key: str) -> list[list[Any]]:
        return [[measured[seed, epoch][key] for epoch in range(last + 1)] for seed in seeds]

    models = [run.model(seed, last).to(lab.device) for seed in seeds]
    tasks: list[Callable] = [lambda: evaluate(familiarity(pool), stimuli)]
    tasks += [partial(_open_loop, model, held_out) for model in models]
    familiar, *open_loop = lab.do("testing familiarity and foresight", tasks)

    surprise = [torch.stack(seed).numpy() for seed in by_seed_and_epoch("surprise")]
    analysis = analyse(surprise, by_seed_and_epoch("answers"), familiar)
    for name, share in _exposure(training_scenes(run.config), pool).items():
        analysis["rules"][name]["exposure"] = share

    versions = {module.__name__: module.__version__ for module in (torch, np, scipy, matplotlib)}
    codes = set(itertools.chain(*by_seed_and_epoch("code")))
    results = {
        "format": FORMAT,
        "config": asdict(run.config),
        "versions": {"dev_sgd": __version__, **versions},
        "seeds": seeds,
        "left_out": [seed for seed in run.seeds if seed not in seeds],
        "finished": last == run.config.epochs,
        "older_than_code": codes != {_checksum(_TRAINING_CODE)},
        **analysis,
        "train_loss": by_seed_and_epoch("train_loss"),
        "val_loss": by_seed_and_epoch("val_loss"),
        "open_loop": open_loop,
    }
    return _plain(results)


def _open_loop(model: RSSM, clips: Clips) -> dict[str, float]:
    """How well the network predicts 18 frames from 2, beside copying the last frame seen."""
    watched = 2
    sums: dict[str, float] = defaultdict(float)
    for part in _in_parts(clips, 8):
        video = draw(part)
        network = model.imagine(video, watched).cpu()
        copy = video[:, [watched - 1] * FRAMES]
        really_fell, _, _ = _read_out(video[:, _ENDS], part)

        for prefix, guess in (("", network), ("copy_", copy)):
            error = (guess - video)[:, watched:].square().flatten(1).mean(dim=1)
            fell, _, _ = _read_out(guess[:, _ENDS], part)
            sums[prefix + "pixel_error"] += error.sum().item()
            sums[prefix + "stay_or_fall"] += (fell == really_fell).sum().item()
    return {name: total / len(clips.poses) for name, total in sums.items()}


def _exposure(scenes: Array, clips: Clips) -> dict[str, float | None]:
    """The share of the clips that teach each rule. Frequency alone could explain an order."""
    falls = _really_falls(clips).numpy()
    return {
        name: float(np.mean(rule.situation(scenes) & falls)) if rule.situation else None
        for name, rule in RULES.items()
    }


def _picture_files(results: Results, run: Run, stimuli: Stimuli) -> dict[str, bytes]:
    figures = _figures(results, run, stimuli)
    files = {f"{name}.png": figure._repr_png_(dpi=140) for name, figure in figures.items()}
    return files | {"animation.gif": _animation(results, _first_model(results, run), stimuli)}


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        _write(folder / name, data)
    for path in folder.glob("surprise_*.png"):
        if path.name not in files:  # its rule has been removed
            path.unlink()


# ==== 14. Command line ============================================================================

_COMMANDS = ["stimuli", "train", "probe", "report", "all"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a letter that a path has
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(_parse(argv))
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to continue.", file=sys.stderr)
        return 130
    except Exception as error:
        print("error:", _explain(error), file=sys.stderr)
        return 2
    return 0


def _explain(error: Exception) -> str:
    """An error in one line. Called from Python, the stages give the whole traceback."""
    cause = _first_line(error)
    if isinstance(error, UserError | OSError):
        return cause
    if _out_of_memory(error):
        return "out of memory: set OMP_NUM_THREADS=1, or try fewer --probes in a new --out"
    ours = [call for call in traceback.extract_tb(error.__traceback__) if call.filename == __file__]
    return f"{type(error).__name__} in {ours[-1].name}, line {ours[-1].lineno}: {cause}"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,  # so that an error takes one line
        description="Does gradient descent learn physics in the order that babies do?",
        epilog="Defaults are in brackets.",
    )
    add = parser.add_argument
    add("command", nargs="?", default="all", help="stimuli, train, probe, report, or these [all]")
    presets = parser.add_mutually_exclusive_group()
    presets.add_argument("--preset", choices=list(PRESETS), help="settings to start from [default]")
    presets.add_argument("--quick", action="store_true", help="--preset quick")
    add("--out", type=Path, help="the run folder [runs/<preset>]")
    add("--until", type=int, help="stop training after this epoch; a later command can go on")
    add("--device", help="cpu, cuda, cuda:1 ... [cuda if there is one]")
    add("--float32", action="store_true", help="never compute in bfloat16")
    add("--compile", action="store_true", help="torch.compile the encoder and decoder")
    for setting in fields(Config):
        text = f"{setting.metadata['help']} [{setting.default}]"
        if setting.name == "seeds":
            add("--seeds", type=int, nargs="+", help=text)
        else:
            add(_flag(setting.name), type=type(setting.default), help=text)

    args = parser.parse_args(argv)
    args.preset = "quick" if args.quick else args.preset or "default"
    if args.command not in _COMMANDS:  # `choices` would hide a mistyped flag
        parser.error(f"there is no command {args.command!r}; choose from {', '.join(_COMMANDS)}")
    if args.until is not None and args.until < 0:  # before a folder is made
        parser.error(f"--until must be an epoch, 0 or more, not {args.until}")
    return args


def _dispatch(args: argparse.Namespace) -> None:
    # torchrun starts several processes, which share out the seeds and the GPUs.
    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1 and args.command != "train":
        raise UserError(f"only `train` runs under torchrun; run `{args.command}` without it")
    if ranks > 1 and args.device in (None, "cuda") and torch.cuda.is_available():
        args.device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    _use_device(args.device)  # before anything is written

    run = _open_run(args)
    run.seeds = run.seeds[rank::ranks]
    if not run.seeds:
        print(f"RANK={rank} has nothing to do: WORLD_SIZE={ranks} needs as many --seeds")
        return

    lab = _Lab(run, args.device)
    if args.command in ("stimuli", "all"):
        _export_stimuli(lab)
    if args.command in ("train", "all"):
        _train(lab, args.float32, args.compile, args.until, and_measure=args.command == "all")
    if args.command == "probe":
        _probe(lab)
    if args.command in ("report", "all"):
        results = _report(lab, copy_to=None)
        if args.out is None and results["finished"]:
            _update_project_figures(run, replace(run.config, seeds=results["seeds"]))


def _open_run(args: argparse.Namespace) -> Run:
    """`probe` and `report` take their settings from the folder, and the others from a preset."""
    out = (args.out or Path("runs", args.preset)).expanduser()
    flags = {setting.name: getattr(args, setting.name) for setting in fields(Config)}
    flags = {name: value for name, value in flags.items() if value is not None}

    begun = args.command == "stimuli" and any(out.glob("seed-*/epoch-001.pt"))
    if args.command in ("probe", "report") or begun:
        run = Run(out)
    else:
        run = Run(out, replace(PRESETS[args.preset], **flags))
    _require(out, run.config, replace(run.config, **flags))

    if args.seeds and args.command != "all":  # `all` adds its seeds to the folder's earlier ones
        run.seeds = sorted(args.seeds)
    return run


def _export_stimuli(lab: _Lab) -> None:
    """Write the test videos for other programs. Our stages never read them."""
    stimuli: Any = lab.tests[0]
    buffer = io.BytesIO()
    lab.do("saving the test videos", [lambda: np.savez_compressed(buffer, **stimuli)])
    _write(lab.run.out / "stimuli.npz", buffer.getvalue())


def _update_project_figures(run: Run, config: Config) -> None:
    """The two plain runs that the README reports are also copied to figures/."""
    files = {path.name: path.read_bytes() for path in (run.out / "figures").glob("[!.]*.*")}
    results = (run.out / "results.json").read_bytes()
    if config == PRESETS["default"]:
        _publish(Path("figures"), files | {"results.json": results})
    if config == PRESETS["adam"]:
        _write(Path("figures", "results_adam.json"), results)
        _write(Path("figures", "development_adam.png"), files["development.png"])


if __name__ == "__main__":
    sys.exit(main())
