"""Does a network trained by stochastic gradient descent (SGD) learn physics in the babies' order?

Their intuitive physics grows in steps. Babies ("infants", in the literature) learn that a block, to
stay up, must touch something (contact, at 3 months), from above (type of contact, 5), with enough
of its base (overlap, 6.5), and with its weight over the support (shape, 12.5). We know because they
stare at events that break a rule they have, a method called violation of expectation. Schulze
Buschoff, Schulz and Binz (2022, arXiv 2209.12344; "the paper") gave a network that test, as we do:
film falling blocks, train a network to predict the films (a "world model"), and after every epoch
see whether impossible videos surprise it. If its learning trajectory is a baby's, that supports
"development as stochastic optimization". Then we try the same rules in other scenes. We also ask
the network what will happen, and see whether its mistakes are a baby's.

The short way through is `replicate`, the paper on half a screen, and then sections 1, 4, 5, 6
and 7. Each part needs only those above it: cut the file where Part II begins, and the top is a
program by itself. Only the appendix touches the disk.

    Part I: the paper                       Part II: is it true?     Appendix: you may skip it
    1 Scenes      chance -> scenes           9 Other scenes          12 Figures
    2 Physics     scenes -> poses           10 Predictions           13 Run folder
    3 Rasterizer  poses -> video            11 Verdicts              14 Train and report
    4 Probes      rules -> test videos                               15 Command line
    5 Model       video -> surprise
    6 Learning    video -> weights
    7 Regression  surprise -> slopes
    8 Alternatives and speed

Glossary
    scene       the numbers that describe two blocks and a camera, before anything moves
    pose        where the upper block is in one frame: x, y and angle
    clip        a scene and its 20 poses, ready to be drawn as a video
    rule        one of the things that babies learn about blocks on blocks ("support events")
    probe       one test scene of a rule, shown as three videos (together, the stimuli):
                expected (the block falls), violated (it stays), control (it rightly stays)
    belief      the network's latent state after a frame: a memory h, which is deterministic,
                and one value of a code s, which is stochastic (drawn at random); in the literature
                on filtering, a belief is the whole distribution
    prior       its guess at s before it sees the frame; the posterior is its guess after
    surprise    how far the frame moved that guess: the Kullback-Leibler divergence (KL) of
                posterior from prior, in nats (units of information, 1.44 bits each)
    observer    any function from videos to surprise per frame
    epoch       a fixed number of training clips; here it need not be a pass over all of them
    snapshot    a checkpoint: the weights after an epoch; those of epoch 0 have seen nothing move
    delta KL    the paper's score: surprise at violated minus surprise at expected
    accuracy    the share of probes where violated surprises more than expected;
                control accuracy is the share where it surprises more than the control

Shapes are written (n, T, 3): n scenes or clips, T = 20 frames. A name like `_this` is private.
"""

import argparse
import csv
import io
import itertools
import json
import math
import os
import re
import sqlite3
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import decode_source
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats
import torch
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

__version__ = "6.2.0"
Array = np.ndarray
Results = dict[str, Any]

# Part I: the paper ################################################################################


def replicate(
    config: "Config | None" = None, seed: int = 0, device: str | None = None
) -> dict[str, float]:
    """The paper, for the one network that `seed` picks: print(replicate()) takes a minute or two.

    The command line takes the same steps in section 14, where it also saves them.
    """
    config = config or PRESETS["quick"]  # the settings, which are just below
    clips = film(training_scenes(config))  # a world of falling blocks (sections 1 to 3)
    model = make_model(config, seed, device)  # a network that predicts video (5)
    stimuli = make_stimuli(config.probes, device=_device(model))  # possible and impossible (4)

    # Let it watch the world (6), and after each epoch see how much the impossible surprises it.
    scores = []
    with cpu_settings(config):  # for speed, and the same digits every time (8)
        for _ in develop(model, make_optimizer(model, config), clips, config, seed):
            scores.append(evaluate(model.surprise, stimuli))

    # Fit a line to each rule's surprise (7). The paper reads a steeper line as an earlier rule.
    slopes = {}
    for rule in RULES:
        delta_kl = [score[rule]["delta_kl"] for score in scores]
        slopes[rule] = float(regress(delta_kl).slope)
    return slopes


# ==== Settings ====================================================================================
# On a first reading, go straight on to section 1, and look a setting up here when you meet it.
# Each is also a flag of the command line: `train_size` is --train-size. So is any that you add, if
# it is a bool, an int, a float, a str, or a tuple like `seeds`. Its comment becomes its help.


class UserError(ValueError):
    """A problem that the user can mend. The command line shows it without a traceback."""


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise UserError(message)


@dataclass(frozen=True)
class Config:
    """The settings. They were tuned until the rules were learned, and never toward an order."""

    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)  # one network for each; `replicate` trains just one
    epochs: int = 60  # snapshots to take; a regression needs three
    train_size: int = 912  # clips in one epoch
    pool: int = 32768  # distinct clips; at least train_size are made
    val_size: int = 32  # held-out clips: the validation set
    stacks: float = 0.7  # share of clips that start with the block on top
    probes: int = 48  # test scenes per rule

    networks: str = "small"  # the encoder and decoder: "small", "narrow", "residual", or your own
    beta: float = 1.0  # weight of the KL term in the loss
    free_nats: float = 1.0  # KL per frame below which the loss is flat; also "free bits"
    pixel_variance: float = 2.0  # the noise that the loss assumes in a pixel
    pixel_stride: int = 32  # the loss scores 1 pixel in N

    optimizer: str = "muon"  # the kind of gradient step
    schedule: str = "ramp"  # lr goes up and down ("ramp"), falls ("steps"), or stays ("none")
    lr: float = 7e-3  # highest learning rate
    batch_size: int = 24  # clips in one gradient step: a minibatch
    recipe: str = "centred"  # "centred" encodes 4 * (frame - WALL), and sets Adam's beta2 to 0.95
    stills: int = 0  # epochs of pretraining on still pictures, before anything moves
    hovering: float = 1 / 3  # of the clips that are not stacks, the share that hover

    def __post_init__(self) -> None:
        seeds = tuple(np.ravel(self.seeds).tolist())  # so a range or an array will do
        object.__setattr__(self, "seeds", seeds)  # the one way to set a field of a frozen class

        for name, allowed in _ALLOWED.items():
            for value in np.ravel(getattr(self, name)):  # one value, or each of the seeds
                is_list = isinstance(allowed, list)
                valid = value in allowed if is_list else allowed[0] <= value <= allowed[1]
                _require(valid, f"{_flag(name)} must be within {allowed}, not {value}")
        _require(0 < len(seeds) == len(set(seeds)), "--seeds must name each seed once")
        _require(self.batch_size <= self.train_size, "--batch-size must be at most --train-size")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_ALLOWED: dict[str, Any] = {  # for each setting, (lowest, highest) or a list of choices
    "seeds": (0, 10**9),
    "epochs": (3, 5000),
    "train_size": (1, 5_000_000),
    "pool": (1, 5_000_000),
    "val_size": (1, 100_000),
    "stacks": (0, 1),
    "probes": (1, 2048),
    "beta": (1e-6, 1e4),
    "free_nats": (0, 1e4),
    "pixel_variance": (1e-4, 1e4),
    "pixel_stride": [1, 2, 4, 8, 16, 32, 64],
    "optimizer": ["muon", "adam", "sgd"],
    "schedule": ["ramp", "steps", "none"],
    "lr": (1e-9, 1e3),
    "batch_size": (1, 4096),
    "recipe": ["plain", "centred"],
    "stills": (0, 5000),
    "hovering": (0, 1),
}

PRESETS = {
    "quick": Config(seeds=(0,), epochs=16, train_size=480, probes=32, lr=8e-3),
    "default": Config(),
    # The paper's settings (A.2). It gives no pixel variance and no number of seeds: we take 1.
    "paper": Config(
        seeds=(0,),
        epochs=200,
        train_size=99_000,
        val_size=1000,
        probes=128,
        networks="residual",
        free_nats=0.0,
        pixel_variance=1.0,
        pixel_stride=1,
        optimizer="adam",
        schedule="steps",
        lr=1e-3,
        batch_size=32,
        recipe="plain",
    ),
    # The paper's layers at a quarter of their width, under our optimiser and loss: for a CPU.
    "narrow": Config(
        seeds=(1, 2, 3, 4, 5),
        epochs=30,
        train_size=640,
        probes=32,
        networks="narrow",
        pixel_stride=1,
        lr=3e-3,
        batch_size=8,
    ),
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
        batch_size=16,
    ),
    # Plain SGD with momentum, in a network that has first learned from still pictures.
    "sgd": Config(
        epochs=288,
        train_size=256,
        val_size=64,
        probes=32,
        optimizer="sgd",
        lr=1e-4,
        batch_size=16,
        recipe="plain",
        stills=40,
    ),
}
# Muon at a steady rate, to be compared with --stills 0: do stills change the order of learning?
PRESETS["seeing"] = replace(
    PRESETS["sgd"], seeds=(5, 6, 7, 8, 9), epochs=60, optimizer="muon", schedule="none", lr=1e-3
)


# ==== 1. Scenes (the paper's A.1) =================================================================
# A scene is one row of random numbers, each uniform in its range, so narrowing a few ranges picks
# out a situation. Lengths are in units of about a metre. A choice between two things is a number:
# above 0 is yes, and the rest is no. In this sketch `l_shaped`, `side` and `facing` are yes.
#
#                    column
#                     +--+ ^         `side`: the block is over the right edge, not the left.
#                     |  | height    `facing`: the column is at the outer end, not the inner.
#      foot { +-------+  | v         `supported`: the share of the base over the lower block. Past
#          +--+-----+----+               1, the block sits further in, at most in the middle.
#          |        |                `gap` moves the block further out, and `lift` moves it up.
#          | lower  |                `base` is the L's whole width, and `foot` its thickness. A
#       ---+--------+--------            square is an L whose foot and column both fill it.

Ranges = dict[str, tuple[float, float] | float]  # (lowest, highest), or a number to fix the value
RANGES: Ranges = {  # add your own at the end, or the rest get other random numbers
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
ON_TOP: Ranges = {"supported": (1.0, 1.2), "gap": (0, 0), "lift": (0, 0)}  # safely at rest
HOVERING: Ranges = ON_TOP | {"lift": (0.3, 0.9)}  # in mid-air, above the lower block

# Each use of scenes has its own fixed stream of random numbers: every network meets the same data.
_TRAINING, _VALIDATION = 1, 2
_PROBES, _QUESTIONS = 3, 4


def sample_scenes(n: int, seed: int | list[int] = 0, ranges: Ranges | None = None) -> Array:
    """n scenes, as a structured array: scenes["gap"] holds the n gaps."""
    rng = np.random.default_rng(seed)  # with one seed, only what `ranges` overrides can differ
    scenes = np.zeros(n, dtype=[(name, float) for name in RANGES])
    for name, limits in (RANGES | (ranges or {})).items():
        _require(name in RANGES, f"scenes have no {name!r}; they have {list(RANGES)}")
        lowest, highest = np.broadcast_to(limits, 2)
        _require(lowest <= highest, f"{name!r} must be a number or (lowest, highest), not {limits}")
        scenes[name] = rng.uniform(lowest, highest, n)

    is_l = scenes["l_shaped"] > 0
    for name in ("base", "foot", "column", "height"):
        scenes[name] = np.where(is_l, scenes[name], scenes["square"])
    return scenes


def training_scenes(config: Config) -> Array:
    """The pool of scenes that a network learns from, shuffled."""
    # Short epochs give frequent snapshots; a pool larger than one epoch reduces overfitting.
    pool = max(config.pool, config.train_size)
    ever_shown = config.epochs * config.train_size
    return _everyday_scenes(min(pool, ever_shown), config, _TRAINING)


def _everyday_scenes(n: int, config: Config, stream: int) -> Array:
    """A shuffled mix: mostly stacks (the block on top), and the rest with nothing under them."""
    # Five kinds of scene divide up the stretch from 0 to 1. By default, the borders lie like this:
    #
    #     0             0.35            0.7          0.8          0.9           1
    #     |   any stack   |  NEAR_EDGE   |  FLOATING  |  TOUCHING  |  HOVERING  |
    #                                 `stacks`                  `beside`
    kinds: list[Ranges] = [{}, NEAR_EDGE, FLOATING, TOUCHING, HOVERING]
    stacks = config.stacks
    hovering = (1 - stacks) * config.hovering
    beside = max(1 - hovering, stacks)  # `max` only guards against rounding
    borders = np.array([0, stacks / 2, stacks, (stacks + beside) / 2, beside, 1])

    # Rounding the borders, and not each kind's count, makes the counts add up to exactly n.
    counts = np.diff(np.round(n * borders)).astype(int)
    parts = [sample_scenes(counts[i], [stream, i], ranges) for i, ranges in enumerate(kinds)]
    return np.random.default_rng(stream).permutation(np.concatenate(parts))


def _sign(choice: Array) -> Array:
    """1 for yes, and -1 for no."""
    return np.where(choice > 0, 1, -1)


# ==== 2. Physics ==================================================================================
# The upper block is a rigid body of mass 1. Each small time step adds gravity to its velocity,
# finds where it touches something, gives it an impulse (a sudden kick) there just hard enough to
# stop it sinking in, and moves it. Resting, tipping and sliding all follow, and nothing bounces
# (the "restitution" is 0). Later sections need only `simulate` and the boxes.
#
# A point or vector (x, y) is the complex number x + iy, because that makes turning easy:
#     a * exp(1j * angle)   is a turned anticlockwise by the angle, so 1j * a is a quarter turn;
#     a * u.conj()          is a as seen from a unit vector u: .real along u, and .imag across it.
# All n scenes are simulated at once, so an array has shape (n,) unless a comment says otherwise.

FRAMES = 20
RELEASE = 4  # the block is held in frames 0 to 3, so that an observer can take the scene in
FRAME_TIME = 0.07  # seconds: a tumble just fits in a clip
GRAVITY = 9.81  # units / s^2
FRICTION = 0.7  # the coefficient of friction: enough that a block tips before it slides
SUBSTEPS = 8  # time steps a frame: the fastest corner moves under a pixel in each
SWEEPS = 8  # the solver's iterations: passes over the contacts, as each impulse upsets the others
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
    clearance: Array  # the distance still to go (the "separation")


class _Line(NamedTuple):
    """A direction through a point of the block, along which an impulse can act.

    Its `lever` is known as the moment arm, and its `mass` as the effective mass.
    """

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
    spin: Array  # the angular velocity, in radians a second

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


def simulate(scenes: Array, ballast: bool = False) -> Array:
    """Let go of the upper block. Returns poses (n, T, 3): centre of mass x and y, and angle.

    `ballast` is for a make-believe world: it hides a weight in the block, so shape does not matter.
    """
    body = _upper_block(scenes, ballast)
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

    One contact alone is easy: its impulse is the effective mass times the speed to be removed.
    But that upsets the other contacts, so they take turns, SWEEPS times ("sequential impulses").
    `pushes` and `frictions`, (contacts, n), hold each contact's total so far, and change in place.
    Box2D calls them the accumulated normal and tangent impulses.
    """
    normals = [body.line(contact.point, contact.normal) for contact in contacts]
    tangents = [body.line(contact.point, 1j * contact.normal) for contact in contacts]

    # A contact may close its clearance in this step, and no more ("speculative contacts"). So
    # nothing ever has to be pushed back out, which would add energy.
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
            # stays at 0 or more, though one sweep may take back some of what the last one gave
            # ("clamping the accumulated impulse").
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
    """Collision detection: every place where the block may touch an obstacle."""
    turn = np.exp(1j * body.angle)
    right_ends, left_ends = [], []
    for obstacle in obstacles:
        for box in body.boxes:
            in_the_world = box._replace(centre=body.position + box.centre * turn, turn=turn)
            left, right = _contacts_between(in_the_world, obstacle)
            left_ends.append(left)
            right_ends.append(right)
    return right_ends + left_ends  # in a fixed order, so each finds its last step's impulses


def _contacts_between(a: _Box, b: _Box) -> list[_Contact]:
    """The two points (*) where box a may touch box b: the ends of the stretch their sides share.

       +---------+
       |    a    |     ^ normal       Together they are the "contact manifold".
    +--*------*--+     |              Testing corners instead would let flush blocks
    |    b    |                       of equal width slip through each other.
    +---------+
    """
    # Find which way b would push a, and turn the page until that is straight up, as in the sketch.
    normal = _separating_axis(a, b)
    page = 1j * normal.conj()  # normal * page is 1j
    a = a._replace(centre=a.centre * page, turn=a.turn * page)
    b = b._replace(centre=b.centre * page, turn=b.turn * page)

    # Now it is a's bottom that meets b's top, over the x that both of them cover.
    bottom = _side(a, looking=-1j)
    top = _side(b, looking=1j)
    left = np.maximum(bottom.left.real, top.left.real)
    right = np.minimum(bottom.right.real, top.right.real)
    have_a_stretch = right - left > 1e-9  # less is rounding: a block that brushes past a corner

    contacts = []
    for x in (left, right):
        y = bottom.y_at(x)
        clearance = np.where(have_a_stretch, y - top.y_at(x), np.inf)
        point = (x + 1j * y) * page.conj()  # turn the page back
        contacts.append(_Contact(point, normal, clearance))
    return contacts


class _Side(NamedTuple):
    """One side of a box: the straight line between two corners."""

    left: Array
    right: Array

    def y_at(self, x: Array) -> Array:
        along = self.right - self.left
        return self.left.imag + (x - self.left.real) * along.imag / along.real


def _side(box: _Box, looking: complex) -> _Side:
    """The side of the box that looks most nearly up (1j), or down (-1j)."""
    # In the box's own axes its sides look along 1, -1, 1j and -1j. Take the nearest to `looking`.
    wanted = looking * box.turn.conj()
    along_width = abs(wanted.real) > abs(wanted.imag)
    outward = box.turn * np.where(along_width, np.sign(wanted.real), 1j * np.sign(wanted.imag))

    # Go out to the middle of that side, and then along it both ways.
    middle = box.centre + outward * np.where(along_width, box.half_width, box.half_height)
    quarter_turn = -1j if looking == 1j else 1j  # clockwise from up, anticlockwise from down
    rightward = outward * quarter_turn
    to_corner = rightward * np.where(along_width, box.half_height, box.half_width)
    return _Side(middle - to_corner, middle + to_corner)


def _separating_axis(a: _Box, b: _Box) -> Array:
    """The direction from b to a along which they are furthest apart, or overlap least.

    If two boxes are apart, the space between them shows along the normal of one of their edges (the
    separating axis theorem). For boxes, those four normals are also the edges' directions. The
    space is the distance between the centres, less the reach of each box.
    """
    offset = a.centre - b.centre
    axes = [1j * b.turn, b.turn, 1j * a.turn, a.turn]
    spaces = [abs(_dot(offset, axis)) - _reach(a, axis) - _reach(b, axis) for axis in axes]

    widest = np.choose(np.argmax(spaces, axis=0), axes)  # each scene takes its own axis
    return np.where(_dot(offset, widest) < 0, -widest, widest)  # pointing from b to a


def _reach(box: _Box, direction: Array) -> Array:
    """How far the box extends from its centre along a unit direction."""
    seen = direction * box.turn.conj()
    return box.half_width * abs(seen.real) + box.half_height * abs(seen.imag)


def _dot(a: Array, b: Array) -> Array:
    return a.real * b.real + a.imag * b.imag


def _upright_box(centre: Array, width: Array, height: Array) -> _Box:
    _require(np.all(width > 0) and np.all(height > 0), "a block's sizes must all be above 0")
    return _Box(centre, width / 2, height / 2, turn=np.ones_like(centre))


def _fixed_boxes(scenes: Array) -> list[_Box]:
    """The floor, whose top is y = 0, and the lower block, which stands on it at x = 0."""
    vast = np.full(len(scenes), 20.0)  # far more than the camera sees
    width, height = scenes["lower_width"], scenes["lower_height"]
    return [_upright_box(-0.5j * vast, vast, vast), _upright_box(0.5j * height, width, height)]


def _upper_block(scenes: Array, ballast: bool) -> _Body:
    """The block as the sketch in section 1 has it, at rest."""
    base, foot = scenes["base"], scenes["foot"]
    column, height = scenes["column"], scenes["height"]

    # The foot and the column overlap, which leaves no seam to catch on. So the corner that they
    # share enters the sums as a third box, of negative mass. These arrays are (3 boxes, n).
    widths = np.stack([base, column, np.minimum(base, column)])
    heights = np.stack([foot, height, np.minimum(foot, height)])
    areas = widths * heights * np.array([[1], [1], [-1]])
    masses = areas / areas.sum(axis=0)

    # Each box is flush with the column's end of the base. Measure from the middle of the base.
    column_end = _sign(scenes["side"]) * _sign(scenes["facing"])  # 1 is right, -1 is left
    centres = column_end * (base - widths) / 2 + 0.5j * heights
    centre_of_mass = (masses * centres).sum(axis=0)
    if ballast:  # the hidden weight puts it over the middle of the base
        centre_of_mass.real = 0
    centres = centres - centre_of_mass

    # A box's inertia about its own centre, plus its distance squared (the parallel axis theorem).
    own_inertia = (widths**2 + heights**2) / 12
    inertia = (masses * (own_inertia + abs(centres) ** 2)).sum(axis=0)

    # The base's inner end is base * supported inside the edge, and its middle is base / 2 further
    # out. That never passes the lower block's middle, so a wide base may be less `supported`.
    edge = scenes["lower_width"] / 2
    distance = np.maximum(0, edge + scenes["gap"] + base * (0.5 - scenes["supported"]))
    x = distance * _sign(scenes["side"])
    y = scenes["lower_height"] + scenes["lift"]

    return _Body(
        boxes=[_upright_box(centres[i], widths[i], heights[i]) for i in range(2)],
        inertia=inertia,
        position=x + 1j * y + centre_of_mass,
        angle=np.zeros(len(scenes)),
        velocity=np.zeros(len(scenes), dtype=complex),
        spin=np.zeros(len(scenes)),
    )


# ==== 3. Rasterizer ===============================================================================
# A video is always a tensor of floats from 0 to 1, (n, T, 3, 64, 64). As video, 100,000 clips would
# fill 98 GB; as poses, they fill 24 MB. So we keep poses, and draw each batch when it is needed.
# Everything in the picture is a box.

PIXELS = 64
VIEW = 4.0  # units across the picture
AIM = 0.8 + 1.4j  # the camera looks to the side where the block may fall, to keep it in view
WALL, FLOOR = 0.9, 0.7  # grays; against a light wall every hue stands out, which speeds learning
SATURATION, BRIGHTNESS = 0.85, 0.8  # of both blocks: vivid, and darker than the wall


@dataclass
class Clips:
    """All that is needed to draw, in pixels from the middle of the picture, with y upwards."""

    room: Tensor  # (n, 1, 3) a pose for the room: where the world's origin lands, and its tilt
    poses: Tensor  # (n, T, 3) of the upper block
    boxes: Tensor  # (n, 4, 4) floor, lower block, foot, column: x, y, half width, half height
    colours: Tensor  # (n, 2, 3) lower and upper block: red, green, blue

    def __len__(self) -> int:
        return len(self.poses)

    def pick(self, index: int | slice | Tensor) -> "Clips":
        """Some of the clips. One alone still has the first axis, of length 1."""
        return Clips(*(part[index].reshape(-1, *part.shape[1:]) for part in vars(self).values()))

    def split(self, size: int) -> list["Clips"]:
        """All of the clips, that many at a time."""
        return [self.pick(slice(i, i + size)) for i in range(0, len(self), size)]

    def frames(self, frames: Sequence[int]) -> "Clips":
        """The clips with only these frames. [0] * FRAMES freezes them."""
        return replace(self, poses=self.poses[:, torch.tensor(frames)])

    def to(self, device: str) -> "Clips":
        return Clips(*(part.to(device) for part in vars(self).values()))


def film(scenes: Array, ballast: bool = False) -> Clips:
    """Simulate the scenes and look at them through their cameras."""
    message = f"{len(scenes):,} clips would fill a laptop's memory: lower --pool and --train-size"
    _require(len(scenes) <= 1_000_000, message)

    aim_x = AIM.real * _sign(scenes["side"]) + scenes["pan_x"]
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

    poses = to_camera(simulate(scenes, ballast))
    room = to_camera(np.zeros((len(scenes), 1, 3)))  # a body at rest at the origin

    boxes = []
    for box in _fixed_boxes(scenes) + _upper_block(scenes, ballast).boxes:
        row = [box.centre.real, box.centre.imag, box.half_width, box.half_height]
        boxes.append(np.stack(row, axis=1) * scale[:, None])

    hsv = np.full((len(scenes), 2, 3), [0, SATURATION, BRIGHTNESS])
    hsv[:, 0, 0] = scenes["hue"] % 1
    hsv[:, 1, 0] = (scenes["hue"] + scenes["hue_step"]) % 1

    arrays = (room, poses, np.stack(boxes, axis=1), hsv_to_rgb(hsv))
    return Clips(*(torch.tensor(array, dtype=torch.float32) for array in arrays))


def _film_each(sets: dict[str, Array], device: str = "cpu") -> dict[str, Clips]:
    """Film several sets, of as many scenes each. One call for all of them is much the quickest."""
    if not sets:
        return {}
    clips = film(np.concatenate(list(sets.values()))).to(device)
    return dict(zip(sets, clips.split(len(clips) // len(sets))))


def draw(clips: Clips) -> Tensor:
    """The videos, (n, T, 3, 64, 64) in 0 to 1. They are drawn on the device where the clips are."""
    room, lower, upper = _layers(clips)
    lower_colour = clips.colours[:, 0].reshape(-1, 1, 3, 1, 1)  # alike in every frame and pixel
    upper_colour = clips.colours[:, 1].reshape(-1, 1, 3, 1, 1)

    # Paint from back to front (the "painter's algorithm"). lerp blends each layer into the last, by
    # the share that it covers ("alpha compositing").
    room = torch.lerp(room, lower_colour, lower)
    return torch.lerp(room, upper_colour, upper)


def _layers(clips: Clips) -> tuple[Tensor, Tensor, Tensor]:
    """The empty room's grays, and the share of each pixel under the lower and the upper block."""
    floor, lower, foot, column = clips.boxes.unbind(dim=1)
    room = WALL + _coverage(clips.room, floor) * (FLOOR - WALL)
    upper = torch.maximum(_coverage(clips.poses, foot), _coverage(clips.poses, column))
    return room, _coverage(clips.room, lower), upper


def _coverage(poses: Tensor, box: Tensor) -> Tensor:
    """The share of each pixel, (n, T, 1, 64, 64), in a box (n, 4) of a body at poses (n, T, 3)."""
    x, y, angle = _for_every_pixel(poses)
    box_x, box_y, half_width, half_height = _for_every_pixel(box[:, None])  # alike in every frame

    # Where each pixel lies from the body: a row of offsets, and a column (rows count downwards).
    grid = torch.arange(PIXELS, device=poses.device) - (PIXELS - 1) / 2
    right = grid[None, :] - x
    up = -grid[:, None] - y

    # The same from the box's centre, along the box's own two axes.
    along_width = (right * angle.cos() - box_x) + up * angle.sin()
    along_height = (up * angle.cos() - box_y) - right * angle.sin()

    # Anti-aliasing: the share fades from 1 to 0 over the one pixel at each edge. A method that ends
    # in an underscore works in place, which saves time.
    within_width = (half_width + 0.5 - along_width.abs_()).clamp_(0, 1)
    within_height = (half_height + 0.5 - along_height.abs_()).clamp_(0, 1)
    return within_width * within_height


def _for_every_pixel(table: Tensor) -> list[Tensor]:
    """The k columns of a table (n, T, k), each with three more axes: colour, row and column.

    Those have length 1, so torch uses a frame's one number for all its pixels (broadcasting).
    """
    return [column[:, :, None, None, None] for column in table.unbind(dim=2)]


def _require_video(videos: Any, name: str = "a video", may_be_dark: bool = False) -> None:
    """A video on another scale would give wrong numbers, and no error."""
    wanted = f"{name} must be a tensor of floats from 0 to 1, (n, T, 3, {PIXELS}, {PIXELS})"
    _require(torch.is_tensor(videos) and videos.is_floating_point(), wanted)
    is_shaped = videos.shape[2:] == (3, PIXELS, PIXELS) and videos.numel() > 0
    _require(is_shaped, f"{wanted}, not {tuple(videos.shape)}")

    for video in videos:
        lowest, highest = (value.item() for value in video.aminmax())
        too_dark = 0 < highest < 0.01 and not may_be_dark  # divided by 255 once too often
        message = f"{wanted}, but its values run from {lowest:.3g} to {highest:.3g}"
        _require(-0.01 < lowest and highest < 1.01 and not too_dark, message)


# ==== 4. Probes (the paper's 2.1 and 2.3) =========================================================
# Each rule has a scene in which the block must fall, though every earlier rule would let it stay.
#       contact          type           overlap          shape
#                                                                [#]
#                                           [###]            [#####]    expected: it falls
#       +---+  [###]     +---+[###]     +----+           +------+       violated: it stays
#       |   |            |   |          |    |           |      |
#
# The paper asks whether violated surprises more than expected. But only one of the two moves, and
# motion is surprising in itself (a "confound"). So we add a control: the same blocks, as still as
# in the violation, but placed where staying is lawful. An observer that sees only motion fails it.


class Rule(NamedTuple):
    months: float | None  # the age at which babies have it, if that is known
    test: Ranges  # scenes in which the block falls
    control: Ranges  # changes to `test` that make it stay


TEETERING: Ranges = {"l_shaped": -1, "supported": (0.15, 0.3)}
# Over half of this L's base is supported, and yet it tips, because its column is at the outer end.
LOPSIDED: Ranges = {"l_shaped": 1, "supported": 0.52, "facing": 1}

# Add a rule below this table or in a notebook, and the statistics and figures follow. For example:
#     RULES["drop"] = Rule(months=4, test=ON_TOP | {"lift": (0.4, 0.6)}, control=ON_TOP)
RULES = {
    "contact": Rule(months=3, test=FLOATING, control=ON_TOP),
    "type": Rule(months=5, test=TOUCHING, control=ON_TOP),
    "overlap": Rule(months=6.5, test=TEETERING, control={"supported": (0.7, 0.9)}),
    "shape": Rule(months=12.5, test=LOPSIDED, control={"facing": -1}),
}
KINDS = ("expected", "violated", "control")
Observer = Callable[[Tensor], Any]


def make_stimuli(
    probes: int = 128, rules: dict[str, Rule] | None = None, device: str = "cpu"
) -> dict[str, Clips]:
    """The test clips by "{rule}_{kind}", that many probes in each: of RULES, or of your `rules`.

    The observer gets its videos on `device`. For a network on a GPU, name that GPU: clips are tiny,
    and drawing them there is much quicker than sending the videos over.
    """
    rules = RULES if rules is None else rules
    scenes = {}
    for name, rule in rules.items():
        seed = [_PROBES, *name.encode()]  # the name's bytes, so a new rule changes no old probe
        scenes[f"{name}_expected"] = sample_scenes(probes, seed, rule.test)
        scenes[f"{name}_control"] = sample_scenes(probes, seed, rule.test | rule.control)
    filmed = _film_each(scenes, device)

    stimuli = {}
    for name in rules:
        expected, control = filmed[f"{name}_expected"], filmed[f"{name}_control"]
        wobble = (control.poses - control.poses[:, :1]).abs().max()  # in pixels or radians
        _require(wobble < 0.1, f"{name!r}: a control block does not stay, in {rules[name]}")
        message = f"{name!r}: a test block does not fall before the clip ends, in {rules[name]}"
        _require(_falls(expected).all(), message)

        # The violation is the one video that is not simulated: the first pose, over and over.
        stimuli[f"{name}_expected"] = expected
        stimuli[f"{name}_violated"] = expected.frames([0] * FRAMES)
        stimuli[f"{name}_control"] = control.frames([0] * FRAMES)  # and this is just as still
    return stimuli


def _falls(clips: Clips) -> Tensor:
    """Does the block end more than two pixels lower than it began? (n,)"""
    return clips.poses[:, -1, 1] < clips.poses[:, 0, 1] - 2


def evaluate(observer: Observer, stimuli: Mapping[str, Clips | Tensor]) -> Results:
    """Test any observer: a function from videos to surprise (n, T), as an array or a tensor.

    Any event will do as a rule, if `stimuli` has its three kinds, as clips or as videos. Returns
    each rule's scores, and behind them its `surprise`, (probes, 3 kinds).
    """
    names = [key.removesuffix("_expected") for key in stimuli if key.endswith("_expected")]
    wanted = {f"{name}_{kind}" for name in names for kind in KINDS}
    odd = wanted.symmetric_difference(stimuli)
    _require(not odd, f"each rule needs its {KINDS}; these are missing or stray: {sorted(odd)}")

    results = {}
    for name in names:
        keys = [f"{name}_{kind}" for kind in KINDS]
        surprises = [_watch(observer, stimuli[key], key) for key in keys]
        shapes = [surprise.shape for surprise in surprises]
        message = f"{keys} need one shape (n, T), with T above {RELEASE}, and not {shapes}"
        _require(len(set(shapes)) == 1 and shapes[0][1] > RELEASE, message)

        # Sum from the release on: the earlier frames hold no physics.
        totals = [surprise[:, RELEASE:].sum(axis=1) for surprise in surprises]
        expected, violated, control = totals

        tie = 0.5  # heaviside(x, tie) is 1 above zero, 0 below, and `tie` at zero
        results[name] = {
            "delta_kl": np.mean(violated - expected),
            "accuracy": np.heaviside(violated - expected, tie).mean(),
            "control_accuracy": np.heaviside(violated - control, tie).mean(),
            "surprise": np.stack(totals, axis=1),
        }
    return results


def _watch(observer: Observer, stimulus: Any, name: str) -> Array:
    """The observer's surprise at each frame of these clips or videos, (n, T)."""
    are_clips = hasattr(stimulus, "poses")
    if not are_clips:
        _require_video(stimulus, name)

    surprises = []
    for few in stimulus.split(16):  # to save memory
        videos = draw(few) if are_clips else few.clone()  # a copy, which the observer may edit
        surprise = np.array(observer(videos).tolist(), dtype=float)
        n, frames = videos.shape[:2]
        is_right = surprise.shape == (n, frames) and np.isfinite(surprise).all()
        _require(is_right, f"an observer must return finite numbers, ({n}, {frames})")
        surprises.append(surprise)
    return np.concatenate(surprises)


# ==== 5. Model (the paper's 2.2 and A.2) ==========================================================
# A recurrent state-space model (RSSM; Hafner et al., 2019) is a variational autoencoder (VAE) for
# video, and the world model of PlaNet and Dreamer. It carries a memory h from frame to frame, as
# the hidden state of a gated recurrent unit (GRU). From h alone it guesses a code s for the coming
# frame o (the "observation"); then it looks, and corrects the guess. Each guess is a Gaussian, and
# the KL between the two says what the frame added ("Bayesian surprise").
#
#     last h, s ----- GRU ---> h ---> prior                     h_t = f(h_{t-1}, s_{t-1})
#                              |        :  KL = surprise        prior      p(s_t | h_t)
#     frame o --> encoder -----+--> posterior --> s             posterior  q(s_t | h_t, o_t)
#                              h, s --> decoder --> frame       decoder    p(o_t | h_t, s_t)
#
# Pixels reach h only through s, and training charges for the KL. So whatever the network can
# foresee, it learns to put in the prior, where it is free. Nobody tells it about physics, or labels
# a video: its training is unsupervised.
#
# When you read on, you will meet these names:
#
#                 in the paper                  in Dreamer
#     GRU         deterministic state model     transition model, together with the prior
#     prior       stochastic state model
#     posterior   approximate posterior         representation model
#     decoder     observation model             observation model

H_SIZE, S_SIZE, WIDTH = 200, 20, 200  # the memory, the code, and the hidden layers
MIN_STD = 0.01  # no guess is ever certain, which keeps the KL finite


class _Gaussian(NamedTuple):
    """A guess at s: a mean and a standard deviation for each entry (a diagonal Gaussian)."""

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
    """The network: `observe` is its heart, and `surprise` and `predict` are our two tests of it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.centred = config.recipe == "centred"

        # Our small encoder and decoder are just below. NETWORKS, in section 8, lists the others.
        networks = _networks(config)
        self.encoder = networks.make_encoder()
        self.decoder = networks.make_decoder()
        n_features = _count_features(self.encoder)

        self.inlet = nn.Sequential(nn.Linear(S_SIZE, WIDTH), nn.SiLU())  # widens s for the GRU
        self.gru = nn.GRUCell(WIDTH, H_SIZE)
        self.prior = _mlp(H_SIZE, WIDTH, 2 * S_SIZE)
        self.posterior = _mlp(H_SIZE + n_features, WIDTH, 2 * S_SIZE)

    def observe(
        self, features: Tensor, sample: bool = False, rng: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Follow encoded videos (n, T, D). Returns beliefs (n, T, 220) and surprise (n, T).

        To predict and correct in turn is called filtering. Training samples s from the posterior.
        Testing takes its mean, so that it has no noise.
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
        """The transition: move the memory on by a frame, and guess that frame's code from it."""
        h = self.gru(self.inlet(s), h)
        return h, _gaussian(self.prior(h))

    @torch.no_grad()
    def surprise(self, videos: Tensor) -> Tensor:
        """The network as an observer: the KL at each frame, (n, T)."""
        _require_video(videos)
        self.eval()  # a dropout layer that you add stays quiet in a test
        _, surprise = self.observe(self.encode(videos))
        return surprise

    @torch.no_grad()
    def predict(self, held: Tensor, frames: Sequence[int] | None = None) -> Tensor:
        """Watch the start of videos, and go on by the prior alone (an "open-loop rollout").

        Painting takes most of the time, so you may list the `frames` that you want. They may lie
        beyond the end of a clip.
        """
        _require_video(held)
        self.eval()
        observed, _ = self.observe(self.encode(held))
        beliefs = list(observed.unbind(dim=1))
        h, s = beliefs[-1].split([H_SIZE, S_SIZE], dim=1)
        length = FRAMES if frames is None else max(FRAMES, max(frames) + 1)
        while len(beliefs) < length:
            h, prior = self._step(h, s)
            s = prior.mean  # the paper samples here; we take its best guess, and so no noise
            beliefs.append(torch.cat([h, s], dim=1))

        if frames is not None:
            beliefs = [beliefs[t] for t in frames]

        # Paint every pixel, four frames at a time, which is little enough to stay in a CPU's cache.
        wanted = torch.stack(beliefs, dim=1).flatten(0, 1)
        every_pixel = torch.arange(PIXELS**2, device=h.device)[None]
        painted = torch.cat([self.decode(few, every_pixel) for few in wanted.split(4)])
        return painted.reshape(len(held), -1, 3, PIXELS, PIXELS).clamp(0, 1)

    def imagine(self, video: Tensor, watched: int = 2) -> Tensor:
        """Predict all of a video from its first frames: two, as in the paper."""
        return self.predict(video[:, :watched], frames=range(video.shape[1]))

    def encode(self, video: Tensor) -> Tensor:
        """Video to features (n, T, D), also called embeddings.

        On a CPU it may skip a frame that repeats the last, so a hook on the encoder sees fewer rows
        than there are frames. To study the features, use what this method returns.
        """
        frames = video.flatten(0, 1)  # the encoder knows no clips and no time, only frames
        frames = frames.to(_device(self), torch.float32)
        features = _encode_quickly(self, frames)  # is self._encode(frames), in less time
        return features.unflatten(0, video.shape[:2])

    def _encode(self, frames: Tensor) -> Tensor:
        if self.centred:  # the wall becomes 0 and the blocks stand out, which speeds up learning
            frames = 4 * (frames - WALL)
        return self.encoder(frames)

    def decode(self, beliefs: Tensor, pixels: Tensor) -> Tensor:
        """Beliefs (N, 220) to colours (N, 3, P) at pixels (N or 1, P), numbered row by row.

        A decoder is any module that turns beliefs into whole frames (N, 3, 64, 64), on the scale of
        a video. Or, like the small one, it returns a row of numbers for each frame: its patches.
        """
        output = self.decoder(beliefs)
        if output.shape[1:] == (PATCHES * _PATCH_SIZE,):
            return WALL + _paint(output, pixels)
        message = f"a decoder must return frames (N, 3, {PIXELS}, {PIXELS}), not {output.shape}"
        _require(output.shape[1:] == (3, PIXELS, PIXELS), message)
        return _colours_at(output, pixels)


# The small decoder does not output pixels. It describes a few four-sided patches of colour, which
# are then painted. It knows straight edges, but nothing of blocks or motion, and gets sharp far
# sooner than a small convolutional decoder.
#
#          |       |             An edge is a straight line, given by three numbers. A point (x, y)
#       ---+-------+---          is outside it where a * x + b * y + c > 0, so (a, b) points out.
#          |#######|
#          |#######|--> (a, b)   A patch (#) is four edges and a colour, 15 numbers in all. It is
#       ---+-------+---          solid inside all four edges, and fades beyond them. To move or
#          |       |             turn a patch, the network has only to change its edges.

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

    # A patch's claim on a pixel (a logit) is full within its edges, and fades beyond them. The wall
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


def _small_encoder() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(3, 64, kernel_size=8, stride=8),  # (3, 64, 64) -> (64, 8, 8)
        nn.ReLU(),
        nn.Conv2d(64, 64, kernel_size=2, stride=2),  # -> (64, 4, 4)
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * (PIXELS // 16) ** 2, WIDTH),
        nn.LayerNorm(WIDTH),
    )


def _mlp(*sizes: int) -> nn.Sequential:
    """A multilayer perceptron: linear layers of these sizes, and an activation between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def _count_features(encoder: nn.Module) -> int:
    """How many numbers does the encoder make of a frame? We show it a blank one."""
    encoder.eval()  # or batch norm would learn from that frame
    features = encoder(torch.zeros(1, 3, PIXELS, PIXELS))
    encoder.train()
    _require(features.ndim == 2, f"an encoder must return features (N, D), not {features.shape}")
    return features.shape[1]


def _colours_at(frames: Tensor, pixels: Tensor) -> Tensor:
    """The colours (N, 3, P) of whole frames (N, 3, 64, 64) at P pixels each."""
    return frames.flatten(2).gather(2, pixels[:, None].expand(len(frames), 3, -1))


# ==== 6. Learning (the paper's Eq. 1) =============================================================
# The network must redraw every frame, and it pays for its surprise. That is the paper's Eq. 1,
# in the notation of its A.2, and with a weight beta added:
#
#     sum over t of   -ln p(o_t | h_t, s_t)  +  beta * KL( q(s_t | h_t, o_t) || p(s_t | h_t) )
#
# The first term is the reconstruction loss, a negative log-likelihood. If pixels have Gaussian
# noise, it is the squared error over twice the noise's variance, plus a constant that we drop. It
# rewards seeing, and the second term, the KL penalty, rewards foreseeing.
#
# Beta limits how much s carries, as in a "beta-VAE". It stays fixed, so that any stages come from
# learning alone.
#
# Why this loss? We would like to maximise the probability of the video o (the "evidence"), but that
# is a sum over all the codes s that could have made it, which nobody can compute. So we learn a
# posterior q that says which codes are likely ("variational inference"):
#
#     ln p(o)  =  mean over q of ln p(o | s)  -  KL( q || prior )  +  KL( q || p(s | o) )
#
# Here p(s | o) is the true posterior, as Bayes' rule would give it. That term is unknown, but no
# KL is negative, so the first two are a lower bound on ln p(o): the evidence lower bound (ELBO).
#
# That is for the whole video, and all of its codes at once. But the network makes them in turn, so
# each probability is a product, with a factor for each frame given the memory h of those before:
#
#     p(o | s) = product of p(o_t | h_t, s_t)     prior = product of p(s_t | h_t)     q likewise
#
# The logarithm of a product is a sum, so both terms of the ELBO become sums over frames. With
# beta = 1, and one sampled run of codes standing in for the mean over q (a Monte Carlo estimate),
# that is minus Eq. 1.

WARM_UP = 0.2  # share of the "ramp" spent rising; it also spreads early learning over snapshots
MAX_GRADIENT = 1000.0  # clipping the gradient's norm tames the huge KL of a confident, wrong prior


def elbo(model: RSSM, video: Tensor, config: Config, rng: torch.Generator | None = None) -> Tensor:
    """Minus each clip's loss, in nats, (n,). With the paper's config, that loss is Eq. 1.

    This is the ELBO only up to a constant, and only if beta is 1 and there are no free nats.
    """
    device = video.device
    beliefs, kl = model.observe(model.encode(video), sample=True, rng=rng)
    beliefs = beliefs.flatten(0, 1)  # (N, 220), a row for each of the n * T frames

    # Decoding every pixel is slow. The error at one random pixel in each run of `stride`, times
    # the stride, is right on average (an unbiased estimate).
    stride = config.pixel_stride
    starts = torch.arange(0, PIXELS**2, stride, device=device)
    offsets = torch.randint(stride, (len(beliefs), len(starts)), generator=rng, device=device)
    pixels = starts + offsets  # (N, P)

    decoded = model.decode(beliefs, pixels)  # (N, 3, P)
    seen = _colours_at(video.flatten(0, 1), pixels)
    squared_error = stride * (decoded - seen).square().reshape(len(kl), -1).sum(dim=1)
    reconstruction = squared_error / (2 * config.pixel_variance)

    # Below the free nats the charge is flat, so s may carry a little at no cost. Without them, a
    # young network can do best by sending nothing ("posterior collapse"), and be slow to find out
    # what s is good for.
    charged_kl = kl.clamp(min=config.free_nats).sum(dim=1)
    return -(reconstruction + config.beta * charged_kl)


def develop(
    model: RSSM,
    optimizer: Optimizer,
    clips: Clips,
    config: Config,
    seed: int = 0,
    start: int = 0,
    label: str = "epoch",
) -> Iterator[tuple[int, float]]:
    """The training loop, as a generator: it pauses with (epoch, loss) at each snapshot, from 0.

    The model changes in place, so test or copy it during the pause. A stopped run goes on from the
    epoch `start`. It prints its progress under the `label`.
    """
    if start == 0:
        if config.stills:
            _pretrain_on_stills(model, clips, config, seed)
        yield 0, math.nan  # it has seen nothing move, and so has no loss yet

    clips = clips.to(_device(model))
    first = max(start, 1)  # epoch 0 has no training
    began = time.monotonic()
    for epoch in range(first, config.epochs + 1):
        with cpu_settings(config):  # for speed, and the same digits on any number of cores
            loss = train_epoch(model, optimizer, clips, config, seed, epoch)

        news = f"seed {seed}  {label} {epoch}/{config.epochs}  loss {loss:.0f}"
        _show_progress(news, began, done=epoch - first + 1, left=config.epochs - epoch)
        yield epoch, loss


def train_epoch(
    model: RSSM, optimizer: Optimizer, clips: Clips, config: Config, seed: int, epoch: int
) -> float:
    """Learn from the clips of one epoch (1, 2, ...), with any optimiser. Returns the mean loss."""
    device = _device(model)
    clips = clips.to(device)
    _get_ready(model, optimizer)
    rng = _epoch_rng(seed, epoch, device)
    batches = _batches(len(clips), config, epoch, rng, device)

    total = torch.zeros((), device=device)  # kept there: no step waits for a GPU
    for step, batch in enumerate(batches):
        loss = -elbo(model, draw(clips.pick(batch)), config, rng).mean()
        total += loss.detach() * len(batch)

        model.zero_grad()
        loss.backward()  # through all the frames: backpropagation through time
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT)
        epochs_done = epoch - 1 + (step + 0.5) / len(batches)
        _take_step(optimizer, factor=_schedule(config, epochs_done))

    # Training has diverged if it does worse than every pixel wrong, with 100 nats in each KL.
    mean_loss = total.item() / config.train_size
    worst_frame = 3 * PIXELS**2 / (2 * config.pixel_variance)
    worst_frame += config.beta * (config.free_nats + 100)
    if math.isnan(mean_loss) or mean_loss > clips.poses.shape[1] * worst_frame:
        advice = "try a lower --lr and a new --out; for SGD, start from --preset sgd"
        raise UserError(f"seed {seed} diverged in epoch {epoch}: {advice}")
    return mean_loss


def _show_progress(news: str, began: float, done: int, left: int) -> None:
    minutes_left = (time.monotonic() - began) / done * left / 60
    print(f"{news}  {minutes_left:.1f} min left\n", end="", flush=True)  # in one piece


def _get_ready(model: RSSM, optimizer: Optimizer) -> None:
    """Put the network in training mode, and see that the optimiser can reach all of it."""
    model.train()
    known = {weight for group in optimizer.param_groups for weight in group["params"]}
    for name, weight in model.named_parameters():
        message = f"{name} would never learn: make the optimiser after you edit, or freeze it"
        _require(weight in known or not weight.requires_grad, message)


def _epoch_rng(seed: int, epoch: int, device: str) -> torch.Generator:
    """An epoch has its own random numbers, so a stopped run goes on as it would have done."""
    epoch_seed = zlib.crc32(f"{seed} {epoch}".encode())

    # A random layer that you add, such as dropout, draws on torch's global numbers. Seeds that one
    # command trains side by side share those, so such a network repeats only if trained alone.
    torch.manual_seed(epoch_seed)
    return torch.Generator(device).manual_seed(epoch_seed)


def _batches(
    n: int, config: Config, epoch: int, rng: torch.Generator, device: str
) -> Sequence[Tensor]:
    """An epoch's batches: the next clips from a queue of all n, which starts again when it ends.

    The queue is always shuffled alike, so clips that come sorted are met mixed. All seeds get the
    same clips, each in an order of its own.
    """
    _require(1 <= epoch <= config.epochs, f"the epoch must be from 1 to {config.epochs}")
    queue = torch.randperm(n, generator=torch.Generator().manual_seed(_TRAINING)).to(device)
    already_shown = (epoch - 1) * config.train_size
    places = already_shown + torch.randperm(config.train_size, generator=rng, device=device)
    return queue[places % n].split(config.batch_size)


def _schedule(config: Config, epochs_done: float) -> float:
    """The learning-rate schedule: the factor on the optimiser's rate at this point."""
    if config.schedule == "none":
        return 1
    if config.schedule == "steps":
        return 1 / 10 ** (epochs_done // 50)

    # The "ramp" goes straight up from 0 (warm-up), and then straight down to 0 (linear decay).
    done = epochs_done / config.epochs
    return min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


def _take_step(optimizer: Optimizer, factor: float) -> None:
    """Step at the learning rate times the factor, and put the rate back: it is yours to set."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups]
    try:
        for group, rate in rates:
            group["lr"] = rate * factor
        optimizer.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate


def _pretrain_on_stills(model: RSSM, clips: Clips, config: Config, seed: int) -> None:
    """Train on stills: one random moment of each clip, for all of its frames.

    Otherwise a network learns to draw the block and to drop it at the same time, so a stage could
    hide in its blur. After stills it sees, expects all to stay, and has only physics to learn.
    """
    n, frames, _ = clips.poses.shape
    moments = torch.randint(frames, (n,), generator=torch.Generator().manual_seed(int(seed)))
    poses = clips.poses[torch.arange(n), moments]  # (n, 3)
    stills = replace(clips, poses=poses[:, None].expand(n, frames, 3))

    print(f"seed {seed} first learns from stills, which are saved only when they end\n", end="")

    # We compare optimisers on how they learn physics, and not drawing. So pretraining always uses
    # the quickest, Muon, with a schedule of its own.
    epochs = max(config.stills, 3)  # a Config takes no fewer
    settings = replace(config, epochs=epochs, stills=0, optimizer="muon", schedule="ramp", lr=1e-2)
    optimizer = make_optimizer(model, settings)
    for epoch, _ in develop(model, optimizer, stills, settings, seed, label="stills"):
        if epoch == config.stills:
            break


def make_model(config: Config, seed: int = 0, device: str | None = None) -> RSSM:
    """A seed's untrained network, by default on CUDA if there is one."""
    torch.default_generator.manual_seed(int(seed))  # the CPU's, from which first weights are drawn
    return RSSM(config).to(device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _device(model: nn.Module) -> str:
    return str(next(model.parameters()).device)


def make_optimizer(model: RSSM, config: Config) -> Optimizer:
    """Each of our three optimisers follows a momentum, which gathers up the recent gradients.

    SGD steps along it. Its momentum is a decaying sum, so a step is up to ten times lr times the
    gradient. The other two keep a running mean. Adam, which the paper used, first evens out its
    entries. Muon evens out its directions, which is quickest, and is in section 8.

    The paper's title says stochastic gradient descent in the wide sense, which covers all three:
    each gradient comes from a random batch.
    """
    if config.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), config.lr, momentum=0.9)
    if config.optimizer == "adam":
        # The betas say how slowly it forgets past gradients (beta1), and their past sizes (beta2).
        betas = (0.9, 0.95 if config.recipe == "centred" else 0.999)
        return torch.optim.Adam(model.parameters(), config.lr, betas, fused=True)  # fused is quick
    return Muon(model, config.lr)


# ==== 7. Regression (the paper's section 3) =======================================================
# The paper's last step: for each rule, fit a line to delta KL over the trained epochs. It assumes
# that steeper means earlier, which Part II doubts. Its slopes came out in the babies' order:

PAPER_SLOPES = {"contact": 0.390, "type": 0.261, "overlap": 0.170, "shape": 0.059}


def regress(delta_kl: Sequence[float] | Array) -> Any:
    """Ordinary least squares (OLS): the line with the least squared error, through a rule's curve.

    The curve begins at epoch 0, before the network has seen anything move. That is left out.
    """
    epochs = np.arange(len(delta_kl))
    return scipy.stats.linregress(epochs[1:], delta_kl[1:])


# ==== 8. Alternatives and speed ===================================================================
# You have now read the whole paper. Left over are its large networks, our usual optimiser, and some
# care for the hardware. The residual networks (A.2) have the widths of Dittadi et al. (2020).

_RESIDUAL_WIDTHS = [64, 128, 128, 256, 256]  # channels at 32, 16, 8, 4 and 2 pixels across
_NARROW_WIDTHS = [width // 4 for width in _RESIDUAL_WIDTHS]
_RESIDUAL_FEATURES = 512


class _Residual(nn.Module):
    """A residual block: x + gate * layers(x), in which the bare x is the "skip connection".

    The gate starts shut, so that a deep stack starts out shallow ("ReZero").
    """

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


class _AddWall(nn.Module):
    """The layers before this one need only say how the picture differs from the bare wall."""

    def forward(self, x: Tensor) -> Tensor:
        return WALL + x


def _residual_encoder(widths: list[int] = _RESIDUAL_WIDTHS) -> nn.Sequential:
    outer, inner = widths[0], widths[-1]  # the channels nearest to the frame, and furthest from it
    layers = [nn.Conv2d(3, outer, kernel_size=5, stride=2, padding=2), nn.LeakyReLU()]
    layers += [_Residual(outer), _Residual(outer)]
    for old, new in itertools.pairwise(widths):
        if old != new:
            layers.append(nn.Conv2d(old, new, kernel_size=1))
        layers += [nn.AvgPool2d(2), _Residual(new), _Residual(new)]
    layers += [nn.Flatten(), nn.LeakyReLU(), nn.Linear(inner * 2 * 2, _RESIDUAL_FEATURES)]
    layers += [nn.LeakyReLU(), nn.LayerNorm(_RESIDUAL_FEATURES)]
    return nn.Sequential(*layers)


def _residual_decoder(widths: list[int] = _RESIDUAL_WIDTHS) -> nn.Sequential:
    outer, inner = widths[0], widths[-1]
    layers = [nn.Linear(H_SIZE + S_SIZE, _RESIDUAL_FEATURES), nn.LeakyReLU()]
    layers += [nn.Linear(_RESIDUAL_FEATURES, inner * 2 * 2), nn.Unflatten(1, (inner, 2, 2))]
    for old, new in itertools.pairwise([*reversed(widths), outer]):
        layers += [_Residual(old), _Residual(old)]
        if old != new:
            layers.append(nn.ConvTranspose2d(old, new, kernel_size=1))
        layers.append(_Upsample())
    layers += [nn.LeakyReLU(), nn.ConvTranspose2d(outer, 3, kernel_size=5, padding=2), _AddWall()]
    return nn.Sequential(*layers)


class Networks(NamedTuple):
    """Two functions, each of which returns a new module.

    The encoder gets centred frames, unless the recipe is "plain". The decoder's are from 0 to 1,
    and should start out near the wall's gray. An ordinary last layer starts near 0, which is black.
    So large an error can cause an early spike of surprise, which turns the slopes into noise. If
    your decoder has no sigmoid, add WALL to its output, as both of ours do (see `_AddWall`).
    """

    make_encoder: Callable[[], nn.Module]  # for frames (N, 3, 64, 64) -> features (N, D), any D
    make_decoder: Callable[[], nn.Module]  # for beliefs (N, 220) -> frames (N, 3, 64, 64)
    is_large: bool = False  # then it wants a GPU, or else all of a CPU's cores for one seed


# Add your own to this table, and --networks mine trains it. For example, just below the table:
#     NETWORKS["mine"] = Networks(lambda: _residual_encoder([8, 8, 16, 16, 32]), _small_decoder)
# The residual networks take exactly five widths. `pytest -k mine` looks for slips in your entry.
NETWORKS = {
    "small": Networks(_small_encoder, _small_decoder),
    "narrow": Networks(
        lambda: _residual_encoder(_NARROW_WIDTHS), lambda: _residual_decoder(_NARROW_WIDTHS)
    ),
    "residual": Networks(_residual_encoder, _residual_decoder, is_large=True),
}


def _networks(config: Config) -> Networks:
    message = f"--networks must be one of NETWORKS, {list(NETWORKS)}, not {config.networks!r}"
    _require(config.networks in NETWORKS, message)
    return NETWORKS[config.networks]


def _require_own_weights(config: Config) -> None:
    """Many networks exist at once. If they shared a weight, each would overwrite the others'."""

    def addresses(model: RSSM) -> set[int]:  # in memory; a lazy layer's weights have none yet
        return {weight.data.data_ptr() or id(weight) for weight in model.parameters()}

    first, second = RSSM(config), RSSM(config)
    advice = "return a new module each time, as `lambda: copy.deepcopy(enc)` does"
    message = f"two networks from NETWORKS[{config.networks!r}] share a weight: {advice}"
    _require(addresses(first).isdisjoint(addresses(second)), message)


MOMENTUM = 0.9  # under Muon, a step follows the mean gradient of the last 10 or so batches


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) orthogonalises a matrix's step: it evens out the singular values.

    So faint directions, such as the tilt of a small block, are not left until last. That makes it
    quick, but it could also hide stages: a simplified Muon does, in linear networks (Dragutinović,
    Zhang and Ranganath, 2026, arXiv 2603.00742). Hence the presets `adam` and `sgd`.

    The usual Muon leaves biases and the output's matrix to Adam; ours treats every weight alike.
    """

    def __init__(self, model: RSSM, lr: float) -> None:
        super().__init__(model.parameters(), {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:  # a frozen weight has none
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)

                momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                look_ahead = momentum.lerp(weight.grad, 1 - MOMENTUM)  # Nesterov's momentum
                weight.sub_(_orthogonalised(look_ahead), alpha=group["lr"])


def _orthogonalised(momentum: Tensor) -> Tensor:
    """A step with the momentum's directions, but about equally long in each."""
    x = torch.atleast_2d(momentum).flatten(1)  # a bias or a scalar is a matrix of one row
    x = x / (x.norm() + 1e-7)  # no singular value is now above 1
    tall = x.shape[0] > x.shape[1]
    if tall:
        x = x.T  # keeps x @ x.T small

    # Newton-Schulz iteration: each pass turns every singular value v into a v + b v^3 + c v^5.
    # These coefficients give up convergence for speed: five passes take any v above about 1/500 to
    # somewhere from 0.7 to 1.2. addmm(p, q, r, beta, alpha) is beta * p + alpha * q @ r.
    a, b, c = 3.44, -4.78, 2.03
    for _ in range(5):
        square = x @ x.T
        higher_terms = torch.addmm(square, square, square, beta=b, alpha=c)
        x = torch.addmm(x, higher_terms, x, beta=a)

    # With singular values of exactly 1, this would give its entries a root mean square of 0.2 in
    # any shape, so that one lr serves all. A bias or a gate has one singular value, which ends at
    # 0.7, so it gets 0.14. This scale is Moonshot's (Liu et al., 2025, arXiv 2502.16982).
    x = x * (0.2 * x.shape[1] ** 0.5)
    if tall:
        x = x.T
    return x.reshape_as(momentum)


def _encode_quickly(model: RSSM, frames: Tensor) -> Tensor:
    """Two frames in three repeat the last, so encode only the new ones, 32 at a time.

    Not on a GPU, which would wait to hear which those are. Nor if each frame needs a gradient of
    its own, or if the encoder has another kind of layer: batch norm must see the whole batch, and
    a noisy layer must give each frame new noise.
    """
    frame_by_frame = {nn.Sequential, nn.Conv2d, nn.ReLU, nn.Flatten, nn.Linear, nn.LayerNorm}
    frame_by_frame |= {nn.LeakyReLU, nn.AvgPool2d, _Residual}  # those of the paper's encoder
    layers = {type(layer) for layer in model.encoder.modules()}
    if not frames.is_cpu or frames.requires_grad or layers - frame_by_frame:
        return model._encode(frames)

    is_new = np.ones(len(frames), dtype=bool)
    is_new[1:] = (frames[1:].numpy() != frames[:-1].numpy()).any(axis=(1, 2, 3))
    features = torch.cat([model._encode(part) for part in frames[is_new].split(32)])
    latest_new = torch.from_numpy(is_new.cumsum() - 1)  # for each frame
    return features.index_select(0, latest_new)  # unlike [...], its backward pass is deterministic


@contextmanager
def cpu_settings(config: Config) -> Iterator[None]:
    """For a while, give a network one thread unless it is large, and round tiny numbers to zero.

    A small one gains little from a second thread, and crawls if that one's core is busy. One thread
    also gives the same digits on any number of cores. And a dead unit's momentum fades to numbers
    below 1e-38 ("denormal"), which can halve a CPU's speed.
    """
    threads = torch.get_num_threads()
    was_rounding = torch.tensor(1e-39).item() == 0  # torch has no way to ask, so we try it
    torch.set_num_threads(threads if _networks(config).is_large else 1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(was_rounding)


# Part II: is it true? #############################################################################
# The paper's slopes may be in order for another reason than the order of learning. So we repeat its
# test in other scenes, and add a new test, in which the network says what will happen. More words:
#
#     predictor   any function from the first frames of videos to later ones
#     problem     a kind of scene about which we ask a predictor: will the block fall?
#     theory      a pattern of answers to the problems; those that babies hold are the stages
#
# Each of contact, type, overlap and shape now names three things. "Shape" is the rule that weight
# matters, the problem that only this rule gets right, and the theory of a baby who has just got it.


def experiment(
    config: Config | None = None, device: str | None = None, clips: Clips | None = None
) -> Results:
    """The whole study, in memory: print(summarise(experiment())) takes a minute or two.

    To bring your own world, pass its clips. To bring your own model, copy this function.
    """
    config = config or PRESETS["quick"]
    _require_own_weights(config)
    if clips is None:
        clips = film(training_scenes(config))

    # Test each seed's network before it has seen anything move, and again after each epoch.
    table = []
    with cpu_settings(config):
        for seed in config.seeds:
            model = make_model(config, seed, device)
            test = _make_test(config.probes, _device(model))
            training = develop(model, make_optimizer(model, config), clips, config, seed)
            table.append([test(model) for _ in training])

    # Fit the lines, date the rules, and look for stages (11).
    return analyse(
        scores=_column(table, "scores"),
        answers=_column(table, "answers"),
        other_scores=_column(table, "other_scores"),
        other_answers=_column(table, "other_answers"),
        config=config,
    )


def _make_test(probes: int, device: str) -> Callable[[RSSM], Results]:
    """All that we do to a snapshot: the paper's test (4) and ours (10), in two sets of scenes."""
    stimuli, other_stimuli = make_stimuli(probes, device=device), make_other_stimuli(probes, device)
    questions, other_questions = make_questions(device), make_other_questions(device)

    def test(model: RSSM) -> Results:
        return {  # by the names of `analyse`'s arguments
            "scores": evaluate(model.surprise, stimuli),
            "answers": ask(model.predict, questions),
            "other_scores": evaluate(model.surprise, other_stimuli),
            "other_answers": ask(model.predict, other_questions) if other_questions else {},
        }

    return test


# ==== 9. Other scenes =============================================================================
# The paper has one scene for each rule, so it cannot tell what is due to the rule from what is due
# to the scene. In section 4, contact and type are long, quick falls, and overlap and shape are slow
# tumbles. Here the first two fall from lower down, and the last two tip more boldly.
#
#                contact           type            overlap           shape
#                                                                        [##]
#                                                    [###]          [#######]
#     usual   +---+  [###]     +---+[###]     +-------+         +-------+
#             |   |            |   |          |       |         |       |
#             |   |            |   |          |       |         |       |
#             |   |            |   |          |       |         |       |
#           --+---+-------   --+---+------  --+-------+-----  --+-------+------
#                                                                          [#]
#                                                                          [#]
#                                                     [###]        ========[#]
#     other                                   +-------+         +-------+
#             +---+            +---+          |       |         |       |
#             |   |  [###]     |   |[###]     |       |         |       |
#             |   |            |   |          |       |         |       |
#           --+---+-------   --+---+------  --+-------+-----  --+-------+------
#
# The network is the same, and so are the rules. If a slope told when its rule was learned, the
# order of the slopes would be the same too. These scenes were chosen to upset that order, but all
# lie within the ranges that the network learns from.

_LOW: Ranges = {"lift": (-0.4, -0.35), "lower_height": (0.8, 0.85)}
_TALL_L: Ranges = {  # a thin foot and a tall column: a very lopsided L
    "l_shaped": 1,
    "base": (1.05, 1.15),
    "foot": (0.18, 0.2),
    "column": (0.3, 0.4),
    "height": (0.9, 1.0),
}
OTHER_SCENES: dict[str, Ranges] = {  # changes to each rule's `test`
    "contact": _LOW,  # it falls about 7 pixels, in place of 15
    "type": _LOW,  # and here in place of 12
    "overlap": {"supported": (0.1, 0.15)},  # the square is further out
    "shape": _TALL_L,
}


def _other_rules() -> dict[str, Rule]:
    """The rules that have other scenes, with those in place of the usual ones."""
    rules = {}
    for name, rule in RULES.items():
        if name in OTHER_SCENES:
            rules[name] = rule._replace(test=rule.test | OTHER_SCENES[name])
    return rules


def make_other_stimuli(probes: int = 128, device: str = "cpu") -> dict[str, Clips]:
    """As `make_stimuli`, in the other scenes. Half as many probes are enough."""
    return make_stimuli(math.ceil(probes / 2), _other_rules(), device)


# ==== 10. Predictions (Siegler's rule assessment, 1976) ===========================================
# Surprise cannot settle the order: it mixes what is impossible with what is rare, and with what
# moves. But a stage of development shows in its mistakes. So we pose problems on which the babies'
# theories disagree, let the network imagine how each ends, and see whose answers come back.
#
# Two of the problems use the very lopsided L. By overlap it needs half of its base supported. In
# truth it needs 0.69 with its column outward, and 0.31 with it inward. To be fair to both theories,
# each problem lies halfway between their tipping points.

PROBLEMS: dict[str, Ranges] = {
    "contact": FLOATING,
    "type": TOUCHING,
    "overlap": TEETERING,
    "shape": _TALL_L | {"supported": 0.6, "facing": 1},
    "resting": ON_TOP,
    # Under half of this L's base is supported, yet it stays, because its column is at the inner
    # end. Whoever goes by overlap expects a fall. Babies do make a mistake of this kind: a wide box
    # that rests on a narrow platform surprised them at 7.5 months, and no longer at 8.5 (Wang,
    # Zhang and Baillargeon, 2016, Cognition 157).
    "balanced": _TALL_L | {"supported": 0.4, "facing": -1},
    # A shortcut solves all six above: a block falls if the middle of its area is not over the lower
    # block. Babies of 8 months do go by the middle of the base (Wang and colleagues, again), but
    # they need it to rest on something. So the shortcut leaves a hovering block hanging, as no baby
    # with a rule does. A network that does not draw the gap under that block gives the same answers
    # as the shortcut, though: see `draws_gap` in `ask`.
    "hovering": HOVERING,
}

# The problems in which each theory expects a fall. You may add rivals. If you list a new problem,
# list it for every theory that expects that fall.
THEORIES = {
    "stays": [],
    "contact": ["contact", "hovering"],
    "type": ["contact", "hovering", "type"],
    "overlap": ["contact", "hovering", "type", "overlap", "balanced"],
    "shape": ["contact", "hovering", "type", "overlap", "shape"],
    # The shortcut, which is no stage. A network that does not draw the gap gives these answers too.
    "middle": ["contact", "type", "overlap", "shape"],
}
STAGES = ("contact", "type", "overlap")  # the theories of a baby who has only some of the rules
TOLERANCE = 0.25  # a theory fits if every problem's share of falls is this close to its 0 or 1

_SCENES_PER_PROBLEM = 48
_LOWERED = "hovering, lowered"  # the questions that show those very blocks at rest
_MIN_DROP = 0.5  # share of the true drop by which the imagined block must sink to count as falling
_MIN_DRAWN = 0.1  # share of the block that must be there, on average, to count as drawn
Predictor = Callable[[Tensor, Sequence[int]], Tensor]


def make_questions(device: str = "cpu") -> dict[str, Clips]:
    """The clips of each problem, and of the hovering blocks at rest, on the predictor's device."""
    scenes = {}
    for name, ranges in PROBLEMS.items():
        scenes[name] = sample_scenes(_SCENES_PER_PROBLEM, [_QUESTIONS, *name.encode()], ranges)
    scenes[_LOWERED] = scenes["hovering"].copy()
    scenes[_LOWERED]["lift"] = 0
    return _film_each(scenes, device)


def make_other_questions(device: str = "cpu") -> dict[str, Clips]:
    """The clips of each rule's fall in its other scenes (section 9)."""
    n, rules = _SCENES_PER_PROBLEM, _other_rules()
    return _film_each({name: sample_scenes(n, 0, rules[name].test) for name in rules}, device)


def ask(predictor: Predictor, questions: dict[str, Clips]) -> Results:
    """Test any predictor. It gets the four held frames, and a list of the frames to return.

    falls         for each problem, the share of scenes in which it imagines a fall
    fell          the same scene by scene, in the order of `make_questions`
    truth         the simulator's shares
    draws_block   whether its pictures show the block; if not, the rest means nothing
    draws_gap     the share of hovering blocks that it draws in mid-air while they are held
    theory        the one that the falls fit, or None

    The last two are given only for the whole set of `make_questions`.
    """
    seen = {}
    for name, clips in questions.items():
        held = draw(clips.frames(range(RELEASE)))
        _, frames, _ = clips.poses.shape
        ends = predictor(held, [RELEASE - 1, frames - 1])  # the last held frame, and the very last
        _require_video(ends, "a prediction", may_be_dark=True)
        _require(ends.shape[:2] == (len(clips), 2), "a predictor must return just the frames asked")
        seen[name] = _read_out(ends.detach().to(held.device), clips)

    # The block must be seen on the whole, and must not simply vanish from any kind of scene.
    drawn_held = np.mean([each.drawn_held for each in seen.values()])
    drawn_last = min(each.drawn_last for each in seen.values())
    draws_block = bool(drawn_held >= _MIN_DRAWN and drawn_last >= _MIN_DRAWN)

    problems = [name for name in questions if name != _LOWERED]
    falls = {name: _share(seen[name].fell) for name in problems}
    answer = {
        "falls": falls,
        "fell": {name: seen[name].fell.tolist() for name in problems},
        "truth": {name: _share(_falls(questions[name])) for name in problems},
        "draws_block": draws_block,
    }
    if _LOWERED not in questions:
        return answer

    # A block may be left hanging because its gap was never seen, which is no fault of physics. The
    # gap counts as seen if the block is drawn higher than when lowered, by half of the truth.
    drawn_gap = seen[_LOWERED].row - seen["hovering"].row
    true_gap = questions["hovering"].poses[:, 0, 1] - questions[_LOWERED].poses[:, 0, 1]
    draws_gap, theory = _share(drawn_gap > true_gap / 2), _theory(falls)
    return answer | {"draws_gap": draws_gap, "theory": theory if draws_block else None}


class _Seen(NamedTuple):
    """What a predictor's pictures of n scenes show."""

    fell: Tensor  # (n,)
    row: Tensor  # (n,) where it draws the block while that is held, counted from the top
    drawn_held: float  # how much of the block is there then, on average
    drawn_last: float  # and at the end


def _read_out(ends: Tensor, clips: Clips) -> _Seen:
    """Find the block in two frames of each predicted video, (n, 2, 3, 64, 64), by the pixels alone.

    Both frames are the predictor's own, so neither blur nor a misplaced block is taken for a fall.
    There are three steps: which pixels show the block, did it fall, and was it drawn at all?
    """
    room, lower, upper = _layers(clips.frames([0]))

    # 1. Which pixels show the block? Think of a colour as a point in space, and of the arrow from
    # the empty room's gray to the block's colour. A dot product says how far along that arrow a
    # pixel lies: 0 is room, and 1 is block. So a young network's faint smudge counts in part.
    towards = clips.colours[:, 1, None, :, None, None] - room  # (n, 1, 3, 64, 64)
    towards = towards / towards.square().sum(dim=2, keepdim=True)  # so that all the way is 1

    def block_in(frames: Tensor) -> Tensor:
        share = ((frames - room) * towards).sum(dim=2)  # (n, 2, 64, 64)
        return share.clamp(0, 1) * (lower[:, 0] == 0)  # but never the lower block

    # 2. Did it fall? Its height is its mean row. Squaring lets a block outweigh a faint haze.
    block = block_in(ends)
    weights = block.square().sum(dim=3)  # (n, 2, 64 rows)
    row_numbers = torch.arange(PIXELS, device=ends.device)
    row = (weights * row_numbers).sum(dim=2) / (weights.sum(dim=2) + 1e-9)

    # Long and short falls count alike: the block must sink by half of its true drop. One that
    # really stays would have had the lower block's height to drop.
    lower_height = 2 * clips.boxes[:, 1, 3]
    true_drop = clips.poses[:, 0, 1] - clips.poses[:, -1, 1]
    way = torch.where(_falls(clips), true_drop, lower_height)
    fell = row[:, 1] - row[:, 0] > _MIN_DROP * way

    # 3. Was it drawn? While held, the block must show where it really is. But so would a haze, or
    # the mean of all pictures. So we take off what shows there in the answer to another scene
    # (`roll` hands each scene its neighbour's), and a predictor that ignores its input scores 0.
    # At the end, the block may be anywhere.
    place = upper[:, 0, 0]  # (n, 64, 64)
    area = place.sum(dim=(1, 2))
    contrast = block - block_in(ends.roll(1, dims=0))
    drawn_held = (contrast[:, 0] * place).sum(dim=(1, 2)) / area
    drawn_last = block[:, 1].sum(dim=(1, 2)) / area
    return _Seen(fell, row[:, 0], drawn_held.mean().item(), drawn_last.mean().item())


def _theory(falls: dict[str, float]) -> str | None:
    """The theory that these shares of falls fit, if there is one."""
    # A problem counts once some theory lists it. So does "resting", where none expects a fall.
    problems = {"resting"}.union(*THEORIES.values())
    _require(problems <= falls.keys(), f"THEORIES needs {problems - falls.keys()}, not in PROBLEMS")
    for stage in STAGES:
        _require(stage in THEORIES, f"STAGES has {stage!r}, which is not in THEORIES")

    # A theory says that all of a problem's blocks fall (1), or none (0). It must fit every problem.
    for theory, expects_fall in THEORIES.items():
        says = {name: 1 if name in expects_fall else 0 for name in problems}
        if all(abs(falls[name] - says[name]) <= TOLERANCE for name in problems):
            return theory
    return None


def _share(yes: Tensor) -> float:
    return yes.sum().item() / len(yes)


# ==== 11. Verdicts ================================================================================
# The paper reads a steeper slope as an earlier rule. But a slope is not an onset: a rule that comes
# late and costs many nats is steeper than one that comes first and costs few. Nor are a line's
# residuals independent (they are "autocorrelated"), so its standard error is too small. We report
# that regression as it is, and beside it onsets and theories, with each seed as one sample.

PASS = 0.75  # the accuracy that counts as having a rule: halfway from chance to perfect
STREAK = 3  # snapshots in a row, so that a lucky one is no onset
EARLY = 6  # months: babies have the early rules before this age, and the late ones after it
Table = Sequence[Sequence[Results]]  # by [seed][epoch], from epoch 0

# The words of this section. A summary begins with them, for those who have not read this file.
_GLOSSARY = f"""\
Babies learn four rules in turn: a block must touch something (contact), from
above (type), with enough of its base (overlap), and with its weight over the
support (shape). We show a network blocks that break a rule, and measure its
surprise. We also let it imagine what happens to a block that is let go.

  other     a second set of test scenes, with shorter falls and bolder tumbles
  early     what babies learn before {EARLY} months; the rest is late
  slope     how fast the extra surprise at a block that wrongly stays grew, in
            nats (units of information) an epoch; only the slopes' order can be
            compared with the paper's
  +/-       a 95% confidence interval over networks; for a lone network, one
            standard error
  p         the p-value of the slope: over networks, or over a lone network's
            epochs, as if those were independent
  accuracy  the share of scenes in which, at the end, a block that wrongly stays
            surprises more than one that falls
  control   the share in which it surprises more than a block that rightly stays
  passed    a rule is passed if both of those shares are at least {PASS}, and a
            fall if the block is drawn, and drops in that share of scenes
  onset     the first of {STREAK} epochs in a row at which a rule or a fall is passed
  lead      the epochs from the last early fall's onset to the first late one's;
            "never" counts as the epoch after the last, and if both are "never"
            the lead is "none"; a fall is left out if no rule gives it an age
  stage     {STREAK} epochs in a row of imagining just the falls a young baby expects"""


def analyse(
    scores: Table,
    answers: Table | None = None,
    other_scores: Table | None = None,
    config: Config | None = None,
    other_answers: Table | None = None,
) -> Results:
    """Curves by [seed][epoch], and each seed's lines and onsets, as plain lists and dictionaries.

    scores         what `evaluate` returned, by [seed][epoch]
    answers        what `ask` returned, likewise
    other_scores   what `evaluate` returned for the other scenes, likewise
    config         the settings, for the record
    other_answers  what `ask` returned for `make_other_questions`, by [seed][epoch]

    Ages come from RULES. A rule that is not there, or has no age, takes no part in the order.
    It returns this tree, which results.json also holds. A * marks where the other scenes are.

        version, epochs, config
        rules[rule]                                 the test by surprise
            months
            delta_kl, accuracy, control_accuracy    [seed][epoch]
            slope, stderr, p, onset                 [seed]; an onset that never comes is None
            learned                                 [seed]: is it passed at the last epoch?
      * other_scenes[rule]                          the same
        predictions                                 the test by imagined falls
            falls[problem]                          [seed][epoch]
            truth[problem]
            draws_block, draws_gap, theory          [seed][epoch]
          * other_scenes                            its own falls and truth, and draws_block again
          * onsets["usual" or "other"][problem]     [seed], for each problem whose block does fall
          * lead["usual" or "other"]                [seed]; also 0 if neither onset ever comes
        losses["train_loss" or "val_loss"]          [seed][epoch]; added by `report`
    """
    # A snapshot's place in its list is its epoch, so one that is left out would bend every line.
    epochs = list(range(config.epochs + 1 if config else len(scores[0])))
    _require(len(epochs) > 3, "a line needs scores[seed][epoch] for epochs 0 to 3, at least")
    for table in filter(None, [scores, answers, other_scores, other_answers]):
        found, wanted = [len(snapshots) for snapshots in table], [len(epochs)] * len(scores)
        message = f"epochs 0 to {epochs[-1]} need {wanted} snapshots, seed by seed, and not {found}"
        _require(found == wanted, message)

    results: Results = {"version": __version__, "epochs": epochs, "rules": _analyse_rules(scores)}

    if other_scores:
        results["other_scenes"] = _analyse_rules(other_scores)
    if answers:
        results["predictions"] = _analyse_predictions(answers, other_answers, results["rules"])
    if config:
        results["config"] = asdict(config)
    return _plain(results)


def _analyse_rules(scores: Table) -> Results:
    rules = {}
    for name in _names(scores):
        curves = _column(scores, name)
        delta_kl = _column(curves, "delta_kl")
        accuracy = _column(curves, "accuracy")
        control = _column(curves, "control_accuracy")

        fits = [regress(curve) for curve in delta_kl]
        both = np.minimum(accuracy, control)  # either alone can be fooled
        rules[name] = {
            "months": RULES[name].months if name in RULES else None,
            "delta_kl": delta_kl,
            "accuracy": accuracy,
            "control_accuracy": control,
            "slope": [fit.slope for fit in fits],
            "stderr": [fit.stderr for fit in fits],
            "p": [fit.pvalue for fit in fits],
            "onset": [_onset(curve) for curve in both],
            "learned": both[:, -1] >= PASS,
        }
    return rules


def _analyse_predictions(answers: Table, other_answers: Table | None, rules: Results) -> Results:
    # Whether a snapshot draws the block is judged once, by the usual problems, which vary most.
    drawn = _column(answers, "draws_block")
    sets = {"usual": _fall_curves(answers, drawn)}
    predictions: Results = {key: _column(answers, key) for key in ("draws_gap", "theory")}
    if other_answers and other_answers[0][0]:
        predictions["other_scenes"] = sets["other"] = _fall_curves(other_answers, drawn)

    predictions |= sets["usual"] | {"onsets": {}, "lead": {}}
    for scenes, curves in sets.items():
        falls = [name for name, truth in curves["truth"].items() if truth >= PASS]
        onsets = {name: [_onset(curve) for curve in _imagined(curves, name)] for name in falls}
        predictions["onsets"][scenes] = onsets
        predictions["lead"][scenes] = _lead(onsets, rules, never=len(answers[0]))
    return predictions


def _fall_curves(answers: Table, drawn: list[list[bool]]) -> Results:
    falls = _column(answers, "falls")
    return {
        "falls": {name: _column(falls, name) for name in _names(falls)},
        "truth": answers[0][0]["truth"],
        "draws_block": drawn,
    }


def _imagined(curves: Results, name: str) -> Array:
    """The share of falls by [seed][epoch]. A snapshot that draws no block imagines none."""
    return np.multiply(curves["falls"][name], curves["draws_block"])


def _early_and_late(onsets: Results, rules: Results) -> tuple[list[str], list[str]]:
    """The falls on each side of the lead."""
    ages = _ages(rules)
    early = [name for name in onsets if name in ages and ages[name] < EARLY]
    late = [name for name in onsets if name in ages and ages[name] >= EARLY]
    return early, late


def _ages(rules: Results) -> dict[str, float]:
    return {name: rule["months"] for name, rule in rules.items() if rule["months"] is not None}


def _lead(onsets: Results, rules: Results, never: int) -> Array | None:
    """By seed, if there are early and late falls. `never` is the epoch after the last."""
    early, late = _early_and_late(onsets, rules)
    if not early or not late:
        return None

    last_early = np.max([_dates(onsets[name], never) for name in early], axis=0)
    first_late = np.min([_dates(onsets[name], never) for name in late], axis=0)
    return first_late - last_early


def _names(table: Table) -> list[str]:
    """The rules or problems that were tested."""
    names = list(table[0][0])
    for snapshot in itertools.chain(*table):
        message = f"every snapshot needs the same tests, and not {names} and {list(snapshot)}"
        _require(set(snapshot) == set(names), message)
    return names


def _column(table: Table, key: str) -> list[list]:
    """One entry of each dictionary, still by [seed][epoch]."""
    return [[snapshot[key] for snapshot in seed] for seed in table]


def _plain(data: Any) -> Any:
    """The same data as strict JSON wants it: an array as a list, NaN as None, a Path as text."""
    text = json.dumps(data, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return json.loads(text, parse_constant=lambda _: None)


def _onset(shares: Array) -> int | None:
    """The first epoch that starts a streak of passes."""
    for epoch in range(len(shares) - STREAK + 1):
        if min(shares[epoch : epoch + STREAK]) >= PASS:
            return epoch
    return None


def _margin(samples: Any) -> float:
    """The +/- of their mean: half of its 95% confidence interval, by Student's t."""
    return scipy.stats.t.ppf(0.975, len(samples) - 1) * scipy.stats.sem(samples)


def _dates(onsets: list[int | None], never: float = math.inf) -> Array:
    """By seed. What is never passed comes after all that is."""
    return np.array([never if onset is None else onset for onset in onsets])


_SCENE_SETS = {"usual": "rules", "other": "other_scenes"}  # where each set's rules are in results

_PASSED = "Is every rule passed at the end?"
_SLOPES_IN_ORDER = "Are the slopes in the babies' order (the paper's test)?"
_EARLY_FIRST = "Do the early rules' onsets come before the late ones?"
_ONSETS_IN_ORDER = "Are all the onsets in the babies' order, with no tie?"
_FALLS_FIRST = "Are the early falls imagined before the late ones?"
_STAGE = "Do the imagined falls ever show a baby's stage?"


def _verdicts(results: Results, scenes: str) -> dict[str, Array]:
    """Yes or no, by seed, to each question that the "usual" or the "other" scenes can answer."""
    rules = results.get(_SCENE_SETS[scenes], {})
    passed = [rule["learned"] for rule in rules.values()]

    # Compare every two rules that babies learn at different ages. A tie is in no order.
    dated = [rules[name] for name in _ages(rules)]
    steeper, early_first, in_turn = [], [], []
    for first, second in itertools.permutations(dated, 2):
        sooner = _dates(first["onset"]) < _dates(second["onset"])
        if first["months"] < second["months"]:
            steeper.append(np.greater(first["slope"], second["slope"]))
            in_turn.append(sooner & np.isfinite(_dates(second["onset"])))  # both need an onset
        if first["months"] < EARLY <= second["months"]:
            early_first.append(sooner)

    checks = {
        _PASSED: passed,
        _SLOPES_IN_ORDER: steeper,
        _EARLY_FIRST: early_first,
        _ONSETS_IN_ORDER: in_turn,
    }
    verdicts = {question: np.all(yes, axis=0) for question, yes in checks.items() if yes}

    if predictions := results.get("predictions"):
        if leads := predictions["lead"].get(scenes):
            verdicts[_FALLS_FIRST] = np.greater(leads, 0)
        if scenes == "usual":  # only these have all of the problems that a theory needs
            verdicts[_STAGE] = np.array([_holds_a_stage(each) for each in predictions["theory"]])
    return verdicts


def _holds_a_stage(theories: list[str | None]) -> bool:
    return any(_onset(np.array(theories) == stage) is not None for stage in STAGES)


def _has_not_grown(rule: Results) -> bool:
    """Do most networks lack a slope that is clearly above zero? Each goes by its own p."""
    p = np.array(rule["p"], dtype=float)  # a flat curve's is None, which becomes NaN
    is_clear = np.greater(rule["slope"], 0) & (p < 0.05)
    return is_clear.mean() < 0.5


# The rest of this section only puts those verdicts, and the numbers behind them, into words.


def summarise(results: Results, legends: bool = True) -> str:
    """What `analyse` found, with the verdicts last. `legends=False` leaves out the glossary."""
    networks = _network_names(results)
    paragraphs = [_GLOSSARY] if legends else []
    for scenes, key in _SCENE_SETS.items():
        if rules := results.get(key):
            columns = {name: _findings(name, rule, networks) for name, rule in rules.items()}
            paragraphs.append(_table(f"Surprise, {scenes} scenes", columns))

    if "predictions" in results:
        for scenes in results["predictions"]["onsets"]:
            paragraphs.append(_falls_table(results, scenes, networks))

    counts = {}
    for scenes in _SCENE_SETS:
        if verdicts := _verdicts(results, scenes):
            counts[scenes] = {question: _count(yes) for question, yes in verdicts.items()}
    last_table = _table("The verdicts, in each set of scenes", counts)
    return "\n\n".join([*paragraphs, *_warnings(results), last_table])


def _network_names(results: Results) -> list[str]:
    """By their seeds, if the results have one for each."""
    n = len(_verdicts(results, "usual")[_PASSED])
    seeds = results.get("config", {}).get("seeds", [])
    if len(seeds) == n:
        return [f"seed {seed}" for seed in seeds]
    return [f"network {i + 1}" for i in range(n)]


def _findings(name: str, rule: Results, networks: list[str]) -> dict[str, str]:
    """One rule's column. Of several networks, it gives the mean."""
    if len(networks) == 1:  # then its epochs are all the evidence that there is
        error, p = rule["stderr"][0] or 0, regress(rule["delta_kl"][0]).pvalue
    else:
        error, p = _margin(rule["slope"]), scipy.stats.ttest_1samp(rule["slope"], 0).pvalue

    rows = {
        "babies' age in months": "?" if rule["months"] is None else f"{rule['months']:g}",
        "the paper's slope": f"{PAPER_SLOPES[name]:.3f}" if name in PAPER_SLOPES else "-",
        "slope": f"{np.mean(rule['slope']):.3g}",
        "+/-": f"{error:.2g}",
        "p": f"{p:.1g}",
        "accuracy": f"{np.mean(rule['accuracy'], axis=0)[-1]:.2f}",
        "control": f"{np.mean(rule['control_accuracy'], axis=0)[-1]:.2f}",
        "passed at the end": _count(rule["learned"]),
    }
    return rows | _onset_rows(rule["onset"], networks)


def _onset_rows(onsets: list[int | None], networks: list[str]) -> dict[str, str]:
    rows = {f"onset in {network}": date for network, date in zip(networks, _dates(onsets))}
    if len(networks) > 1:
        rows["median onset"] = np.median(_dates(onsets))
    return {label: f"{date:g}".replace("inf", "never") for label, date in rows.items()}


def _falls_table(results: Results, scenes: str, networks: list[str]) -> str:
    onsets = results["predictions"]["onsets"][scenes]
    columns = {name: _onset_rows(onsets[name], networks) for name in onsets}
    lines = [_table(f"Imagined falls, {scenes} scenes", columns)]

    early, late = _early_and_late(onsets, results["rules"])
    left_out = [name for name in onsets | _ages(results["rules"]) if name not in early + late]

    leads = []
    for i, lead in enumerate(results["predictions"]["lead"][scenes] or []):
        is_undated = any(onsets[name][i] is None for name in early)
        leads.append("none" if lead == 0 and is_undated else str(lead))  # "never" twice is no tie

    notes = {
        "early falls": early,
        "late falls": late,
        "left out of the lead": left_out,
        "lead in epochs": leads,
    }
    lines += [f"{label}: {', '.join(words)}" for label, words in notes.items() if words]
    return "\n".join(lines)


def _warnings(results: Results) -> list[str]:
    """Why a "no" among the verdicts may say more about the training than about the order."""
    lines = []
    if "predictions" in results:
        blind = [not drawn[-1] for drawn in results["predictions"]["draws_block"]]
        if any(blind):
            who = f"{_count(blind)} networks" if len(blind) > 1 else "the network"
            lines.append(f"Training failed: {who} drew no block at the end.")

    if flat := [name for name, rule in results["rules"].items() if _has_not_grown(rule)]:
        lines.append(f"No clear growth in surprise for {', '.join(flat)}: see delta_kl.png")
    return lines


def _table(title: str, columns: dict[str, dict[str, str]]) -> str:
    """From each column's cells by the label of their row. A cell that is missing stays blank."""
    labels = {label: None for column in columns.values() for label in column}  # each just once
    width = max(map(len, [title, *labels]))
    lines = [label.ljust(width) for label in [title, *labels]]
    for heading, column in columns.items():
        cells = [heading, *(column.get(label, "") for label in labels)]
        width = 2 + max(map(len, cells))
        lines = [line + cell.rjust(width) for line, cell in zip(lines, cells)]
    return "\n".join(line.rstrip() for line in lines)


def _count(yes: Any) -> str:
    if len(yes) > 1:
        return f"{sum(yes)} of {len(yes)}"
    return "yes" if yes[0] else "no"


# Appendix: you may skip it ########################################################################

# ==== 12. Figures =================================================================================

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "black", "#F0E442"]


def _colours(names: Iterable[str]) -> dict[str, str]:
    """One for each name, which then holds in all the panels of a figure."""
    return dict(zip(dict.fromkeys(names), itertools.cycle(_COLOURS)))  # fromkeys drops repeats


@contextmanager
def _our_style() -> Iterator[None]:
    """For a while, set the user's Matplotlib settings aside: some would turn a frame over."""
    plt.draw_if_interactive()  # a notebook sets up its display now, and not inside our settings
    ours: Any = {"figure.constrained_layout.use": True, "figure.max_open_warning": 0}
    with plt.style.context("default"), plt.rc_context(ours):
        yield


@_our_style()
def plot(results: Results) -> dict[str, Figure]:
    """The figures of `analyse`'s results, by name."""
    figures = {"accuracy": _accuracy_figure(results["rules"])}
    figures["delta_kl"], ax = plt.subplots(figsize=(8, 5))
    _delta_kl_panel(ax, results["rules"], _colours(results["rules"]))
    _cut_off_the_first_shock(ax, [*results["rules"].values()])
    if results.get("other_scenes"):
        figures["other_scenes"] = _other_scenes_figure(results)
    if "predictions" in results:
        figures["development"] = _development_figure(results["predictions"])
    if "losses" in results:
        figures["loss"] = _loss_figure(results["losses"])
    return figures


def _loss_figure(losses: Results) -> Figure:
    figure, ax = plt.subplots(figsize=(8, 4.5))
    labels = {"train_loss": "training, during the epoch", "val_loss": "held-out, at its end"}
    for (key, label), colour in zip(labels.items(), _COLOURS):
        curves = np.array(losses[key], dtype=float)  # epoch 0 has no training loss
        ax.plot(curves.T, color=colour, alpha=0.25, linewidth=0.6)
        ax.plot(curves.mean(axis=0), color=colour, label=label)

    ax.set(title="The loss (faint: each seed)", xlabel="epoch", ylabel="nats a clip")
    ax.legend()
    return figure


def _delta_kl_panel(ax: Axes, rules: Results, colours: dict[str, str]) -> None:
    """The paper's Fig. 3, for the mean over seeds."""
    for name in rules:
        curves, colour = np.array(rules[name]["delta_kl"]), colours[name]
        ax.plot(curves.T, color=colour, alpha=0.25, linewidth=0.6)

        # The textbook's band, since the residual variance / n = stderr(slope)^2 * variance of x.
        mean = curves.mean(axis=0)
        fit = regress(mean)
        x = np.arange(1, len(mean))
        line = fit.intercept + fit.slope * x
        t = scipy.stats.t.ppf(0.975, len(x) - 2)
        width = t * fit.stderr * np.sqrt(x.var() + (x - x.mean()) ** 2)
        ax.plot(x, line, color=colour, label=f"{name} (slope {fit.slope:.3g})")
        ax.fill_between(x, line - width, line + width, color=colour, alpha=0.25)

        for epochs in np.array_split(x, min(8, len(x) // 3)):  # up to eight bins
            points = mean[epochs]
            ax.errorbar(epochs.mean(), points.mean(), _margin(points), fmt="o", color=colour)

    ax.set(xlabel="epoch", ylabel="extra surprise if the block stays (delta KL, nats)")
    ax.set_title("Lines and bins, with 95% intervals over epochs (faint: each seed)")
    ax.legend()


def _cut_off_the_first_shock(ax: Axes, rules: list[Results]) -> None:
    """After stills, the first falls are so great a shock that they would squash all the rest."""
    curves = np.concatenate([rule["delta_kl"] for rule in rules])
    settled = curves[:, 1 + curves.shape[1] // 10 :]  # without the first tenth of the epochs
    height = np.ptp(settled)
    if curves.min() < settled.min() - height:
        ax.set_ylim(settled.min() - height / 2, settled.max() + height / 20)
        ax.set_xlabel("epoch (the first few run off the bottom)")


def _other_scenes_figure(results: Results) -> Figure:
    """That figure for each set of scenes, on one scale, under pictures of the scenes."""
    figure: Any = plt.figure(figsize=(13, 7.5))
    figure.suptitle(
        "The same networks, tested on the same rules. Each picture shows a block as it is let go, "
        "faintly a moment later, and its path, with a dot a frame.\nBabies learn the rules from "
        "left to right. The paper reads a steeper line as a rule that the network learned earlier."
    )
    pictures, lines = figure.subfigures(2, height_ratios=[1, 2])
    halves = pictures.subfigures(1, 2, wspace=0.06)
    axes = lines.subplots(1, 2, sharey=True)

    both = [*results["rules"].values(), *results["other_scenes"].values()]
    colours = _colours([*results["rules"], *results["other_scenes"]])
    names = [name for name in _other_rules() if name in results["other_scenes"]]
    titles = "The usual scenes", "The other scenes, with shorter falls and bolder tumbles"
    keys, rule_sets = _SCENE_SETS.values(), (RULES, _other_rules())
    for half, ax, title, key, rules in zip(halves, axes, titles, keys, rule_sets):
        half.suptitle(title, weight="bold", size="medium")
        clips = _film_each({name: _typical_scene(rules[name].test) for name in names})
        for column, name in enumerate(names, 1):
            _path_panel(half.add_subplot(1, len(names), column, title=name), clips[name])
        _delta_kl_panel(ax, results[key], colours)
        _cut_off_the_first_shock(ax, both)
    return figure


def _typical_scene(ranges: Ranges) -> Array:
    middle: Ranges = {name: float(np.mean(limits)) for name, limits in (RANGES | ranges).items()}
    return sample_scenes(1, ranges=middle | {"side": 1, "hue": 0.58})


def _path_panel(ax: Axes, clip: Clips) -> None:
    """A scene from close by, and where its block goes."""
    video, later = draw(clip)[0], FRAMES // 2
    _strip(ax, video[:1].lerp(video[later], 0.25), "")

    # The path of its centre of mass, in the picture's columns and rows.
    x, y, _ = clip.poses[0].T.numpy()
    middle = PIXELS / 2 + 0.5
    ax.plot(middle + x, middle - y, "k.-", markersize=4, linewidth=0.6)
    ax.set(xlim=(0.15 * PIXELS, 0.75 * PIXELS), ylim=(0.92 * PIXELS, 0.3 * PIXELS))
    ax.set_xlabel(f"sinks {y[0] - y[later]:.0f} pixels\nby frame {later}")


def _accuracy_figure(rules: Results) -> Figure:
    figure, (left, right) = plt.subplots(1, 2, sharey=True, figsize=(11, 4.5))
    for ax, key, rival in ((left, "accuracy", "expected"), (right, "control_accuracy", "control")):
        for name, colour in _colours(rules).items():
            ax.plot(np.mean(rules[name][key], axis=0), color=colour, label=name)
        ax.axhline(PASS, color="black", linestyle="--", label="pass mark")
        ax.set(title=f"Violated surprises more than {rival}", xlabel="epoch")
    left.set_ylabel("share of probes, over all seeds (0.5 is chance)")
    right.legend()
    return figure


def _development_figure(predictions: Results) -> Figure:
    sets = {"usual": predictions, "other": predictions.get("other_scenes")}
    shown = {scenes: curves for scenes, curves in sets.items() if curves}
    figure, (axes,) = plt.subplots(1, len(shown), sharey=True, squeeze=False, figsize=(11, 4))
    colours = _colours(name for curves in shown.values() for name in curves["falls"])

    legend: dict[str, Any] = {}  # one entry for each label, from whichever panel has it
    for ax, (scenes, curves) in zip(axes, shown.items()):
        _falls_panel(ax, curves, colours, f"Imagined falls in the {scenes} scenes")
        handles, labels = ax.get_legend_handles_labels()
        legend |= dict(zip(labels, handles))
    figure.legend(handles=list(legend.values()), loc="outside right center")
    return figure


def _falls_panel(ax: Axes, curves: Results, colours: dict[str, str], title: str) -> None:
    """How often the snapshots imagine a fall in each problem, for the mean over seeds."""
    for name in curves["falls"]:
        style, label = ("-", name) if curves["truth"][name] else ("--", f"{name} (should stay)")
        ax.plot(_imagined(curves, name).mean(axis=0), style, color=colours[name], label=label)
        if name == "hovering" and "draws_gap" in curves:
            gap = np.multiply(curves["draws_gap"], curves["draws_block"]).mean(axis=0)
            ax.plot(gap, "-.", color=colours[name], linewidth=0.8, label="gap drawn under hovering")

    blind = 1 - np.mean(curves["draws_block"], axis=0)
    ax.fill_between(range(len(blind)), blind, color="0.9", label="no block drawn")
    ax.axhline(PASS, color="gray", linestyle=":", label="pass mark")
    ax.set(title=title, xlabel="epoch", ylabel="share of scenes")


def _surprise_figure(model: RSSM, stimuli: dict[str, Clips], name: str) -> Figure:
    """The paper's Figs. 2, 4, 5 and 6. Like them, it leaves out the first three frames."""
    first = 3
    figure, (top, *rows) = plt.subplots(5, height_ratios=[3.5, 1, 1, 1, 1], figsize=(11, 6))
    for ax, kind, colour in zip(rows, KINDS, ("black", "#D55E00", "silver")):
        video = draw(stimuli[f"{name}_{kind}"])
        surprise = model.surprise(video)[0, first:].tolist()
        top.plot(range(first, FRAMES), surprise, "o-", color=colour, label=kind)
        _strip(ax, video[0, first:], kind)

    imagined = model.imagine(draw(stimuli[f"{name}_violated"]), RELEASE)
    _strip(rows[-1], imagined[0, first:], "imagined")

    top.axvline(RELEASE - 0.5, color="gray", linestyle=":", label="the block is let go")
    top.set(title=name, xlabel="frame", ylabel="surprise (nats)")
    top.set(xticks=range(FRAMES), xlim=(first - 0.5, FRAMES - 0.5))
    top.legend()
    return figure


@_our_style()
def show(videos: dict[str, Tensor], path: str | Path | None = None) -> Figure:
    """Labelled videos as film strips, with every second frame. With a path, also as a GIF there."""
    strips = []
    for label, batch in videos.items():
        _require_video(batch, may_be_dark=True)
        strips += [(label, video) for video in batch]
    if path:
        _save_gif(strips, path)

    figure = plt.figure(figsize=(10, 0.2 + 0.8 * len(strips)))
    for row, (label, video) in enumerate(strips, 1):
        _strip(figure.add_subplot(len(strips), 1, row), video[::2], label)
    return figure


@_our_style()
def _save_gif(strips: list[tuple[str, Tensor]], path: str | Path) -> None:
    """The videos play side by side. A short one holds its last frame."""
    plt.rcParams["figure.constrained_layout.use"] = False  # or the frames would shift about
    figure = Figure(figsize=(1.7 * len(strips), 2.3))
    figure.subplots_adjust(left=0.01, right=0.99, bottom=0, top=0.8, wspace=0.03)
    axes = [figure.add_subplot(1, len(strips), i + 1) for i in range(len(strips))]
    writer = PillowWriter(fps=8)
    with writer.saving(figure, path, dpi=100):
        for frame in range(max(len(video) for _, video in strips)):
            for ax, (label, video) in zip(axes, strips):
                ax.set_title(label)
                _strip(ax, video[: frame + 1][-1:], "")
            writer.grab_frame()
            for ax in axes:  # much quicker than making the axes anew
                ax.images[0].remove()


def _strip(ax: Axes, video: Tensor, label: str) -> None:
    """One video's frames (T, 3, 64, 64) side by side, each in a white border."""
    framed = F.pad(video.clamp(0, 1), (1, 1, 1, 1), value=1)
    ax.imshow(torch.cat(list(framed), dim=2).permute(1, 2, 0).numpy(force=True))  # colours last
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.set_ylabel(label, rotation=0, ha="right", va="center")


# ==== 13. Run folder ==============================================================================
# A run folder makes the experiment safe to stop, and a command leaves nothing elsewhere. Open only
# those that you trust: before version 2.10, torch could be made to run code from a file.
#
#     config.json           the settings; `format`, `version`, `checksum`, `first_loss`, `constants`
#     dev_sgd.py            a copy of this file, as it was when it began the run
#     seed-N/epoch-000.pt   a snapshot: `model`, `reaction`, `train_loss`, `val_loss` and `origin`
#     seed-N/resume.pt      the optimiser's state, until the seed is finished
#     results.json          what `analyse` returns, and the `losses`
#     surprise.csv          seed,epoch,rule,pair,expected,violated,control; a pair is a probe
#     figures/              the pictures, with the first seed's network in the videos
#
# This file is here to be edited, and old work must never pass for the result of new code. We do not
# guess which edits matter. We ask two plain questions:
#
#     May this file train here?          Only if its whole text is the one that began the run. And
#                                        since a notebook or another module can change training
#                                        with no edit here, an untrained network must still have the
#                                        same loss, and a step the same constants.
#     May it test the saved networks?    Yes, if each still has its fingerprint: six numbers for
#                                        how it reacts to four videos, saved as its `reaction`.
#
# The first question cannot see what a notebook does to the gradients or steps alone, or to a kind
# of scene that is not among the ten of `_first_loss`.

FORMAT = 8
_OLD_DEFAULTS = {"recipe": "plain", "stills": 0, "hovering": 0}  # before formats 2, 3 and 4
_LOSSES = ("train_loss", "val_loss")
_TRIES = 20  # before we refuse: noise that is rare may have gone unnoticed when the run began
_FILE = Path(__file__).resolve()
_SOURCE = _FILE.read_bytes()  # as it was when imported


class Run:
    """A run folder: its settings and its snapshots. Opening it writes nothing."""

    def __init__(self, out: str | Path) -> None:
        self.out = Path(os.path.expanduser(out))
        self.copy = self.out / "dev_sgd.py"
        path = self.out / "config.json"
        _require(path.exists(), f"there is no {path}: `train` first, or give another --out")
        try:
            record = json.loads(path.read_bytes())
            _require("free_nats" in record, "it is another program's")
            _require(record["format"] <= FORMAT, "its format is newer than this dev_sgd.py")
            self.record = asdict(Config()) | _OLD_DEFAULTS | record  # a new setting has its default
            self.config = Config(**_with_tuples({k: self.record[k] for k in asdict(Config())}))
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"cannot use {path} as a run's settings: {error!r:.150}") from None
        self.clips = _fixed_clips()

    def model(self, seed: int, epoch: int = -1) -> RSSM:
        """A snapshot as a network on the CPU; by default the last that there is."""
        last = self.last_epoch(seed)
        if epoch < 0:  # counted from the end, as in a list
            epoch += last + 1
        _require(0 <= epoch <= last, f"seed {seed} of {self.out} has no such epoch")
        path = self.snapshot(seed, epoch)
        saved = self.load(path)

        advice = f"Open it with {self.owner()}, or train into a new --out. "
        advice += "A notebook may need a restart, and whatever it had set for that run."
        with torch.random.fork_rng(devices=[]):  # which then puts the caller's random numbers back
            model = make_model(self.config, seed, "cpu")
            try:
                model.load_state_dict(saved["model"])
            except RuntimeError:
                raise UserError(f"{path} does not fit this network. {advice}") from None

            # Another kind of CPU moves a reaction by under a millionth, and an edit by far more.
            filmings = (_fixed_clips() if again else self.clips for again in range(_TRIES))
            tries = (_reaction(model, clips) for clips in filmings)
            is_same = _repeats(saved.get("reaction"), tries, tolerance=1e-3)
        _require(is_same, f"{path} is from another world or network than this. {advice}")
        return model

    def began_with(self, source: bytes) -> bool:
        return self.record.get("checksum") == _crc(source)

    def owner(self) -> str:
        """A folder has no copy before format 7, and a copy that was edited is no longer one."""
        has_copy = self.copy.exists() and self.began_with(self.copy.read_bytes())
        return str(self.copy) if has_copy else "the dev_sgd.py that began it"

    def require_settings(self, settings: Results) -> None:
        """A run keeps its first settings, except that any seed may join it."""
        ours = []
        for name, value in settings.items():
            if name != "seeds" and _plain(value) != _plain(self.record[name]):
                ours += [_flag(name), *map(str, np.ravel(self.record[name]))]
        advice = "repeat the command with those settings, or with a new --out"
        _require(not ours, f"{self.out} was made with {' '.join(ours)}: {advice}")

    def seeds(self) -> tuple[int, ...]:
        """Those that the run began with, and any that have joined it."""
        return tuple(sorted({*self.config.seeds, *_numbered(self.out, "seed-")}))

    def snapshot(self, seed: int, epoch: int) -> Path:
        return self.out / f"seed-{seed}/epoch-{epoch:03}.pt"

    def last_epoch(self, seed: int) -> int:
        """Of the seed's snapshots, or -1 if it has none."""
        return max(_numbered(self.out / f"seed-{seed}", "epoch-"), default=-1)

    def save(self, path: Path, **content: Any) -> None:
        buffer = io.BytesIO()
        torch.save(content | {"origin": self._origin(path)}, buffer)

        # Torch saves things that it will not load, such as NumPy's numbers: find that out now.
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        _write(path, buffer.getvalue())

    def load(self, path: Path) -> Results:
        advice = "restore it, or move its folder away to train that seed again"
        try:
            _require(zipfile.ZipFile(path).testzip() is None, "a flipped bit")  # torch misses it
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # damage can show as an error of any class
            raise UserError(f"{path} is missing or damaged ({error!r:.60}): {advice}") from None

        ours = self._origin(path)
        for name, value in saved.get("origin", {}).items():  # before format 6, files have none
            message = f"{path} is from elsewhere ({name} {value}): {advice}"
            _require(value == ours.get(name), message)
        return saved

    def _origin(self, path: Path) -> Results:
        """A file names its seed, settings and code, so that one copied in from elsewhere shows."""
        origin = self.record | {"seeds": path.parent.name}
        origin.pop("first_loss", None)  # its last digits differ from one machine to another
        return origin


def _with_tuples(settings: Results) -> Results:
    """JSON and the command line give a list where a Config has a tuple."""
    return {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()}


def _crc(source: bytes) -> int:
    """A checksum of a program's text, whichever line endings or byte-order mark an editor chose."""
    return zlib.crc32(decode_source(source).encode())


@torch.no_grad()
def _first_loss(config: Config) -> list[float]:
    """The ELBO of ten training clips, for seed 0's untrained network, with fixed noise."""
    # Free nats would hide any change to the KL, since at first it is under one nat.
    config = replace(config, pool=10, train_size=10, batch_size=10, free_nats=0)
    model = make_model(config, 0, "cpu")
    video = draw(film(training_scenes(config)[:10]))
    return elbo(model, video, config, torch.Generator().manual_seed(0)).tolist()


def _constants() -> Results:
    """Those that only a step uses, and so leave no mark on a first loss."""
    return _plain({"MOMENTUM": MOMENTUM, "WARM_UP": WARM_UP, "MAX_GRADIENT": MAX_GRADIENT})


def _fixed_clips() -> Clips:
    """An L that tips and a square that drops on the edge, on each side. No rule has these."""
    tips = sample_scenes(1, 0, {"l_shaped": 1, "supported": 0.3, "facing": 1})
    drops = sample_scenes(1, 1, {"l_shaped": -1, "supported": 0.4, "gap": 0.1, "lift": 0.5})
    scenes = np.concatenate([tips, drops, tips, drops])
    scenes["side"][2:] *= -1
    return film(scenes)


@torch.no_grad()
def _reaction(model: RSSM, clips: Clips) -> list[float]:
    """A fingerprint of the network and its world: an edit to either changes these numbers.

    For each side, they are surprise, drawing error, and motion, which a young network hardly sees.
    """
    model.eval()
    totals = []
    for videos in draw(clips).split(2):
        beliefs, surprise = model.observe(model.encode(videos))
        drawn = model.decode(beliefs.flatten(0, 1), torch.arange(PIXELS**2)[None])
        error = (drawn.reshape(videos.shape) - videos).square()
        motion = (videos - videos[:, :1]).square()
        totals += [surprise.sum().item(), error.sum().item(), motion.sum().item()]
    return totals


def _checkpoint(model: RSSM, spare: RSSM, filmings: Sequence[Clips]) -> Results:
    """The weights, and their reaction to the fixed clips, filmed twice, in a spare CPU network."""
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    spare.load_state_dict(weights)

    # If you have put noise in the network or its world, it has no one reaction, and goes unchecked.
    first, second = (_reaction(spare, clips) for clips in filmings)
    return {"model": weights, "reaction": first if first == second else None}


def _repeats(recorded: Any, tries: Iterator[list[float]], tolerance: float) -> bool:
    """Does any try give the numbers on record? If there are none, nothing is tried."""
    if not recorded:
        return True
    n = len(recorded)  # a reaction of format 7 has only its first three numbers
    return any(np.allclose(numbers[:n], recorded, rtol=tolerance) for numbers in tries)


def _numbered(folder: Path, prefix: str) -> list[int]:
    """The numbers in names such as seed-3 or epoch-012.pt, in order."""
    endings = [path.stem.removeprefix(prefix) for path in folder.glob(f"{prefix}*")]
    return sorted(int(ending) for ending in endings if ending.isdecimal())


def _lock(folder: Path, patience: float = 0) -> closing:
    """For `with`: be a folder's only writer. SQLite's lock is portable, and dies with us."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = sqlite3.connect(folder / ".lock", timeout=patience)
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        _require("locked" not in str(error), f"another process is at work in {folder}")
        raise UserError(f"the disk of {folder} gives no lock ({error}): use a new --out") from None
    return closing(lock)


def _write(path: Path, data: bytes) -> None:
    """An atomic write, which is whole or not at all: write under another name, and then rename."""
    path.parent.mkdir(exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    with part.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file)
    part.replace(path)


def _json(content: Results) -> bytes:
    return json.dumps(content, indent=1).encode()


# ==== 14. Train and report ========================================================================
# The two halves of `experiment`, with a run folder between them. A stopped `train` goes on from its
# last snapshot: on a CPU to the very same weights, whereas a GPU's sums vary in their last digits.
# Torch computes outside Python's global lock, so both use threads to keep every core busy.


def train(out: str | Path, config: Config, device: str, subset: slice = slice(None)) -> None:
    """Save a snapshot an epoch, for the config's seeds that are not finished, or a `subset`."""
    is_current = _crc(_FILE.read_bytes()) == _crc(_SOURCE)
    _require(is_current, f"{_FILE} was edited after it was imported: restart the notebook")
    _require_own_weights(config)
    out = Path(os.path.expanduser(out))

    print(f"filming the world, to train on {device}", flush=True)
    clips = film(training_scenes(config))
    if not (out / "config.json").exists():
        _begin(out, config)

    run = Run(out)
    _require_same_experiment(run, config)
    if not run.copy.exists():
        with _lock(out, patience=30):
            _write(run.copy, _SOURCE)

    # First weights come from torch's global numbers, so the threads must not make the models.
    models = {seed: make_model(config, seed, device) for seed in config.seeds[subset]}
    spares = {seed: make_model(config, seed, "cpu") for seed in models}

    def stop(*_: Any) -> None:
        raise CancelledError

    # A thread a seed, however few the cores, so that five seeds on two cores end together.
    with cpu_settings(config), _threads(len(models), config, device) as pool:
        try:
            jobs = {pool.submit(_train_seed, run, s, models[s], spares[s], clips) for s in models}
            while jobs:
                done, jobs = wait(jobs, timeout=0.1)  # a wait with no end can miss Ctrl-C
                for job in done:
                    job.result()  # or raise its error
        finally:
            # A thread cannot be killed. So after an error or Ctrl-C, we make each network raise an
            # error of its own as soon as it uses any weights. A layer without any may be shared.
            for model in models.values():
                for layer in model.modules():
                    if list(layer.parameters()):
                        layer.register_forward_pre_hook(stop)


def _require_same_experiment(run: Run, config: Config) -> None:
    """Old and new work must have the same text, the same settings and the same training."""
    flags = ", with the first command's flags" if run.record["format"] < 8 else ""
    _require(
        run.began_with(_SOURCE),
        f"{run.out} was begun by a different dev_sgd.py. To train with this one, give a new --out. "
        f"To test the saved networks, use `report`. To finish that run, use {run.owner()}{flags}.",
    )
    run.require_settings(asdict(config))

    # Another kind of CPU moves a first loss by about one part in ten million.
    tries = (_first_loss(config) for _ in range(_TRIES))
    same_steps = run.record["constants"] == _constants()
    _require(
        same_steps and _repeats(run.record["first_loss"], tries, tolerance=1e-5),
        f"{run.out} was begun by this same file, but a notebook or another module has changed the "
        "world, the network, the loss or the steps. Give a new --out, or set things as they were "
        "for that run. A notebook may need a restart.",
    )

    # A noisy loss has no first loss on record, but its networks may still have their reactions.
    for seed in run.seeds():
        if run.last_epoch(seed) >= 0:
            run.model(seed)


def _begin(out: Path, config: Config) -> None:
    """Tie a new or empty folder to this text and these settings, for good."""
    for path in out.glob("[!.]*"):
        is_begun = (out / "config.json").exists()  # another process may have just done that
        _require(is_begun, f"a new run needs an empty folder: move {path}, or use a new --out")

    # These refuse a probe, problem or theory that makes no sense: better now than after training.
    _make_test(config.probes, "cpu")
    _theory(dict.fromkeys(PROBLEMS, 0.0))

    # If you have put noise in the loss, it has no one value, and goes unchecked.
    first, second = _first_loss(config), _first_loss(config)
    first_loss = first if first == second else None

    record = {"format": FORMAT, "version": __version__, "checksum": _crc(_SOURCE)}
    training = {"first_loss": first_loss, "constants": _constants()}
    with _lock(out, patience=30):
        if not (out / "config.json").exists():
            _write(out / "config.json", _json(record | asdict(config) | training))


def _train_seed(run: Run, seed: int, model: RSSM, spare: RSSM, clips: Clips) -> None:
    config, resume = run.config, run.out / f"seed-{seed}/resume.pt"
    if _device(model).startswith("cuda"):  # or Adam would touch GPU 0 as well, from this thread
        torch.cuda.set_device(_device(model))

    with _lock(resume.parent):
        last = run.last_epoch(seed)
        if last == config.epochs:
            print(f"seed {seed} is already trained\n", end="")
            return

        # Go on from the epoch in resume.pt. Before epoch 2 that file may not exist yet. Then we go
        # on from epoch 0 with a new optimiser, or from scratch (-1) if there is no snapshot at all.
        optimizer = make_optimizer(model, config)
        saved: Any = run.load(resume) if last > 1 else {"epoch": min(last, 0), "state": {}}
        for epoch in range(saved["epoch"] + 1):  # a damaged one is named now, and not hours later
            model.load_state_dict(run.load(run.snapshot(seed, epoch))["model"])
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})

        held_out = film(_everyday_scenes(config.val_size, config, _VALIDATION)).to(_device(model))
        filmings = [run.clips, _fixed_clips()]  # two, so that noise in the physics shows
        for epoch, loss in develop(model, optimizer, clips, config, seed, saved["epoch"] + 1):
            losses = {"train_loss": float(loss), "val_loss": _validate(model, held_out, config)}
            run.save(run.snapshot(seed, epoch), **_checkpoint(model, spare, filmings), **losses)
            run.save(resume, epoch=epoch, state=optimizer.state_dict()["state"])
        resume.unlink()


@torch.no_grad()
def _validate(model: RSSM, held_out: Clips, config: Config) -> float:
    """The mean loss of clips that no network learns from, with the same noise every time."""
    model.eval()
    rng = torch.Generator(_device(model)).manual_seed(0)
    losses = [-elbo(model, draw(few), config, rng) for few in held_out.split(16)]
    return torch.cat(losses).mean().item()


def _threads(wanted: int, config: Config, device: str) -> ThreadPoolExecutor:
    """One network keeps a GPU busy, and a large one a CPU. Past 8, threads mostly wait."""
    side_by_side = device == "cpu" and not _networks(config).is_large
    return ThreadPoolExecutor(min(wanted, 8) if side_by_side else 1)


def report(run: Run, device: str, seeds: Sequence[int] = ()) -> None:
    """Test the finished seeds. If there are none, test the rest, to the last shared epoch."""
    _require_own_weights(run.config)
    reached = {seed: run.last_epoch(seed) for seed in seeds or run.seeds()}
    finished = [seed for seed in reached if reached[seed] == run.config.epochs]
    seeds = finished or [seed for seed in reached if reached[seed] >= 3]
    _require(seeds, f"{run.out} has under 3 epochs of seeds {list(reached)}: `train` first")
    epochs = range(min(reached[seed] for seed in seeds) + 1)
    config = replace(run.config, seeds=tuple(seeds))
    network = run.model(seeds[0], epochs[-1])  # for the figures; in another world, we stop here
    test = _make_test(config.probes, device)

    def test_snapshot(model: RSSM, path: Path) -> Results:
        saved = run.load(path)
        return test(model.to(device)) | {key: saved[key] for key in _LOSSES}

    table: list[list[Results]] = [[] for _ in seeds]
    began = time.monotonic()
    with _threads(torch.get_num_threads(), config, device) as pool, cpu_settings(config):
        for seed, tested in zip(seeds, table):
            for first in epochs[::8]:  # a few at a time, since the threads must not make models
                few = epochs[first : first + 8]
                models = [run.model(seed, epoch) for epoch in few]
                tested += pool.map(test_snapshot, models, [run.snapshot(seed, e) for e in few])

                news = f"seed {seed}  tested to epoch {few[-1]} of {config.epochs}"
                done = sum(map(len, table))
                _show_progress(news, began, done, left=len(seeds) * len(epochs) - done)

    columns: Results = {key: _column(table, key) for key in table[0][0]}
    losses = {key: columns.pop(key) for key in _LOSSES}
    results = analyse(**columns)  # without the config, which may plan more epochs than there are
    results |= _plain({"config": asdict(config), "losses": losses})
    print(f"\n{summarise(results)}\n", flush=True)
    for seed in reached.keys() - seeds:
        print(f"Seed {seed} is left out, because it is not finished.")
    if not run.began_with(_SOURCE):
        print("Another dev_sgd.py trained these networks, so your edits to training had no part.")

    with _lock(run.out, patience=30):
        _replace_numbers(run.out / "results.json", _json(results))
        _replace_numbers(run.out / "surprise.csv", _csv(seeds, columns["scores"]))
        _write_figures(run, network, results)
    print("Among the figures, first open", run.out / "figures/imagination.gif")


def _csv(seeds: Sequence[int], scores: Table) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(["seed", "epoch", "rule", "pair", *KINDS])
    for seed, snapshots in zip(seeds, scores):
        for epoch, rules in enumerate(snapshots):
            for name in rules:
                for pair, surprise in enumerate(rules[name]["surprise"]):
                    rows.writerow([seed, epoch, name, pair, *surprise.round(6)])
    return text.getvalue().encode()


def _replace_numbers(path: Path, data: bytes) -> None:
    """Keep the old file, as in results-1a2b3c4d.json, since it may be impossible to make again."""
    if path.exists():
        earlier = path.read_bytes()
        if earlier == data:  # then leave it alone: someone may have it open
            return
        kept = path.with_stem(f"{path.stem}-{zlib.crc32(earlier):08x}")
        _write(kept, earlier)
        print(f"The earlier {path.name} is kept as {kept}")
    _write(path, data)


@_our_style()
def _write_figures(run: Run, network: RSSM, results: Results) -> None:
    """Those of the results, and those that show the first seed's network at work."""
    figures = plot(results)
    seed, last = results["config"]["seeds"][0], results["epochs"][-1]
    stimuli = make_stimuli(1)
    for name in RULES:
        figures[f"surprise_{name}"] = _surprise_figure(network, stimuli, name)

    truth = draw(film(sample_scenes(1, ranges=LOPSIDED)))
    videos = {"what really\nhappens": truth}
    for power in (0.3, 0.5, 0.7, 1):  # most happens early, so most of these ages are young
        epoch = round(last**power)
        videos[f"imagined at\nepoch {epoch}"] = run.model(seed, epoch).imagine(truth, RELEASE)

    with TemporaryDirectory() as scratch:  # a GIF can be saved only to a file
        figures["imagination"] = show(videos, Path(scratch, "imagination.gif"))
        for name, figure in figures.items():
            figure.savefig(Path(scratch, f"{name}.png"))
            plt.close(figure)
        for path in Path(scratch).iterdir():
            _write(run.out / "figures" / path.name, path.read_bytes())


# ==== 15. Command line ============================================================================


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        _dispatch(**_parse(argv))
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to continue.", file=sys.stderr)
        return 130
    except (UserError, OSError) as error:
        print("error:", error, file=sys.stderr)
        return 2
    return 0


def _parse(argv: Sequence[str] | None) -> Results:
    """The arguments that were given, by name."""
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,  # so that an error takes one line
        argument_default=argparse.SUPPRESS,  # so that a flag that is not given is left out
        description="Limits are (lowest, highest), and defaults [so]. Section 13 lists the files.",
    )
    add = parser.add_argument
    add("command", nargs="?", default="all", help="train, report on the folder, or both [all]")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--preset", choices=list(PRESETS), help="settings to start from [default]")
    either("--quick", dest="preset", action="store_const", const="quick", help="--preset quick")
    add("--out", help="the run folder [runs/<preset>; for a run's copy of this file, that run]")
    add("--device", help="cpu, cuda, cuda:1 ... [cuda if there is one]")

    # A setting's help is its comment in Config, and its annotation says how to read it.
    comments = dict(re.findall(r"^    (\w+): .* = .*  # (.*)", decode_source(_SOURCE), re.M))
    readers: dict[type, Any] = {bool: _true_or_false, int: int, float: float, str: str}
    hints = get_type_hints(Config)
    for name, default in asdict(Config()).items():
        text = f"{comments.get(name, '')} {_ALLOWED.get(name, '')} [{default}]".replace("%", "%%")
        kind, *_ = get_args(hints[name]) or [hints[name]]  # int, in tuple[int, ...] or int | None
        how_many = "+" if get_origin(hints[name]) in (tuple, list) else None
        if kind in readers:
            add(_flag(name), type=readers[kind], nargs=how_many, help=text)
    return _with_tuples(vars(parser.parse_args(argv)))


def _true_or_false(word: str) -> bool:
    """Python's own bool("False") is True, like that of any other word."""
    if word.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{word!r} is not True or False")
    return word.lower() == "true"


def _dispatch(
    command: str, preset: str = "", out: str = "", device: str = "", **settings: Any
) -> None:
    _require(command in ("train", "report", "all"), f"{command!r} is not train, report or all")
    config = PRESETS[preset or "default"]

    # A run's copy of this file starts from that run's settings, and by default works on that run.
    if _is_a_run(_FILE.parent):
        home = Run(_FILE.parent)
        message = f"{_FILE} is a run's own copy, and must stay as it was: edit the original"
        _require(command == "report" or home.began_with(_SOURCE), message)
        if not preset:
            config = home.config
        if not out:
            out, config = str(home.out), replace(config, seeds=home.seeds())

    folder = out or f"runs/{preset or 'default'}"
    config = replace(config, **settings)

    # torchrun starts several processes, which divide up the seeds and the GPUs.
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    message = "torchrun is for `train`, with a seed for each process"
    _require(ranks == 1 or (command == "train" and len(config.seeds) >= ranks), message)
    if device in ("", "cuda") and torch.cuda.is_available():
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"

    is_large = _networks(config).is_large or preset == "paper"
    advice = "try --preset narrow, or add --device cpu if you mean it"
    _require(device or not is_large, f"the paper's full size takes months without CUDA: {advice}")
    device = device or "cpu"
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use {device} ({error!r:.150}): try --device cpu") from None

    if command != "report":
        train(folder, config, device, subset=slice(rank % ranks, None, ranks))

    if command != "train":
        # A report takes its settings from the folder, and those that you name must agree. So must a
        # preset's, unless the preset is there to name the folder.
        run = Run(folder)
        run.require_settings(asdict(config) if preset and out else settings)
        report(run, device, settings.get("seeds", ()) if command == "report" else ())


def _is_a_run(folder: Path) -> bool:
    """A config.json alone may be another program's."""
    has_our_files = (folder / ".lock").exists() or bool(_numbered(folder, "seed-"))
    return (folder / "config.json").exists() and has_our_files


if __name__ == "__main__":
    sys.exit(main())
