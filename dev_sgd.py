"""Does a network trained by gradient descent learn physics in the order that babies do?

Babies learn what holds a block up in four steps: it must touch something (contact, at 3 months),
from above (type of contact, 5), with enough of its base (overlap, 6.5), and with its weight over
the support (shape, 12.5). We know because they stare at events that break a rule they have, a
method called violation of expectation. Schulze Buschoff, Schulz and Binz (2022, arXiv 2209.12344;
"the paper") gave a network that test, as we do: film falling blocks, train a network to predict
the films, and after every epoch see whether impossible videos surprise it. We also ask it outright
what will happen, and see whether its mistakes are a baby's.

Start at `replicate`, the paper on half a screen. Part I needs nothing below it: cut the file where
Part II begins, and the top is a program by itself. Only the appendix touches the disk.

    Part I: the paper                       Part II: is it true?     Appendix: you may skip it
    1 Scenes      chance -> scenes           9 Familiarity           14 Run folder
    2 Physics     scenes -> poses           10 Predictions           15 Train, probe, report
    3 Rasterizer  poses -> video            11 Learning to see       16 Figures
    4 Probes      rules -> test videos      12 Verdicts              17 Command line
    5 Model       video -> surprise         13 Checks (skip it)
    6 Learning    video -> weights
    7 Regression  surprise -> slopes
    8 Checks, speed and alternatives (skip it)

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
    epoch       a fixed number of training clips; here it need not be a pass over all of them
    snapshot    the weights after an epoch; epoch 0 is a network that has seen nothing move
    delta KL    the paper's score: surprise at violated minus surprise at expected
    accuracy    the share of probes where violated surprises more than expected;
                control accuracy is the share where it surprises more than the control

Shapes are written (n, T, 3): n scenes or clips, T = 20 frames. A name like `_this` is private.
"""

import itertools
import math
import numbers
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import scipy.stats
import torch
from torch import Tensor, nn
from torch.nn import functional as F

__version__ = "1.3.0"
Array = np.ndarray
Results = dict[str, Any]

# Part I: the paper ################################################################################


@dataclass(frozen=True)
class Config:
    """Skim the settings. They were tuned until the rules were learned, in whatever order."""

    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)  # one network for each; `replicate` trains just one
    epochs: int = 80  # snapshots to take; a regression needs three
    train_size: int = 1024  # clips in one epoch
    pool: int = 32768  # distinct clips; raised to an epoch's, if fewer
    val_size: int = 256  # held-out clips
    stacks: float = 0.7  # share of clips that start with the block on top
    probes: int = 128  # test scenes per rule; each one more takes 3 MB of memory

    networks: str = "small"  # the encoder and decoder
    beta: float = 1.0  # weight of the KL term in the loss
    free_nats: float = 1.0  # KL per frame below which the loss is flat
    pixel_variance: float = 2.0  # the noise that the loss assumes in a pixel
    pixel_stride: int = 32  # the loss scores 1 pixel in N

    optimizer: str = "muon"  # the kind of gradient step
    schedule: str = "ramp"  # "ramp" takes lr up and down; "steps" divides it by 10 every 50 epochs
    lr: float = 4e-3  # highest learning rate
    batch_size: int = 16  # clips in one gradient step
    recipe: str = "plain"  # "centred" subtracts the wall from frames, and makes Adam forget sooner
    stills: int = 0  # epochs of still pictures, before anything moves (Part II only)
    hovering: float = 1 / 3  # share of the clips that are not stacks which hover

    def __post_init__(self) -> None:
        """Section 8 puts its check here, which refuses a senseless setting."""


PRESETS = {  # later sections add "paper", "adam" and "sgd"
    "quick": Config(seeds=(0,), epochs=14, pool=16384, val_size=128, probes=64),
    "default": Config(),
}


def replicate(
    config: Config = PRESETS["quick"], seed: int = 0, device: str | None = None
) -> dict[str, float]:
    """The paper, for the one network that `seed` picks: print(replicate()) takes a few minutes."""
    _check_replicable(config, seed)
    clips = film(training_scenes(config))  # a world of falling blocks (sections 1 to 3)
    stimuli = make_stimuli(config.probes)  # possible and impossible videos (4)
    model = make_model(config, seed, device)  # a network that predicts video (5)
    optimizer = make_optimizer(model, config)

    # Let it watch the world (6), and after each epoch see how much the impossible surprises it.
    scores = []
    with cpu_settings(config):  # only for speed
        for epoch in range(1, config.epochs + 1):
            loss = train_epoch(model, optimizer, clips, config, seed, epoch)
            print(f"seed {seed}  epoch {epoch}/{config.epochs}  loss {loss:.0f}")
            scores.append(evaluate(model.surprise, stimuli))

    # Fit a line to each rule's surprise (7). The paper reads a steeper line as an earlier rule.
    slopes = {}
    for rule in RULES:
        delta_kl = np.array([score[rule]["delta_kl"] for score in scores])
        slopes[rule] = float(_regress(delta_kl).slope)
    return slopes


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
ON_TOP: Ranges = {"supported": (1.0, 1.2), "gap": (0, 0), "lift": (0, 0)}  # safely at rest
_HOVERING: Ranges = ON_TOP | {"lift": (0.3, 0.9)}  # in mid-air, above the lower block

# Each use of scenes has its own fixed stream of random numbers: every network meets the same data.
_TRAINING, _VALIDATION, _PROBES, _QUESTIONS = 1, 2, 3, 4


def sample_scenes(n: int, seed: int | list[int] = 0, ranges: Ranges | None = None) -> Array:
    """n scenes, as a structured array: scenes["gap"] holds the n gaps."""
    rng = np.random.default_rng(seed)  # with one seed, only what `ranges` overrides can differ
    scenes = np.zeros(n, dtype=[(name, float) for name in RANGES])
    for name, limits in (RANGES | (ranges or {})).items():
        lowest, highest = _checked_range(name, limits)
        scenes[name] = rng.uniform(lowest, highest, n)

    is_l = scenes["l_shaped"] > 0
    for name in ("base", "foot", "column", "height"):
        scenes[name] = np.where(is_l, scenes[name], scenes["square"])
    return scenes


def training_scenes(config: Config) -> Array:
    """The pool of scenes that a network learns from, shuffled."""
    # Short epochs give frequent snapshots; a pool larger than one epoch prevents rote learning.
    pool = max(config.pool, config.train_size)
    ever_shown = config.epochs * config.train_size
    return _everyday_scenes(min(pool, ever_shown), config, _TRAINING)


def _everyday_scenes(n: int, config: Config, stream: int) -> Array:
    """A shuffled mix: mostly stacks (the block on top), and the rest with nothing under them."""
    # Five kinds divide the stretch from 0 to 1; by default they get 35%, 35%, 10%, 10% and 10%.
    # Two share it up to `stacks`, two more up to `beside`, and the hovering blocks have the rest.
    kinds: list[Ranges] = [{}, NEAR_EDGE, FLOATING, TOUCHING, _HOVERING]
    stacks = config.stacks
    beside = max(1 - (1 - stacks) * config.hovering, stacks)  # `max` only guards against rounding
    borders = np.array([0, stacks / 2, stacks, (stacks + beside) / 2, beside, 1])
    counts = np.diff(np.round(n * borders)).astype(int)

    parts = [sample_scenes(counts[i], [stream, i], ranges) for i, ranges in enumerate(kinds)]
    return np.random.default_rng(stream).permutation(np.concatenate(parts))


def _sign(choice: Array) -> Array:
    """1 for yes, and -1 for no."""
    return np.where(choice > 0, 1, -1)


# ==== 2. Physics ==================================================================================
# The upper block is a rigid body of mass 1. Each small time step adds gravity to its velocity,
# finds where it touches something, gives it an impulse (a sudden kick) there just hard enough to
# stop it sinking in, and moves it. Resting, tipping and sliding all follow. Later sections need
# only `simulate` and the boxes.
#
# A point or vector (x, y) is the complex number x + iy, because that makes turning easy:
#     a * exp(1j * angle)   is a turned anticlockwise by the angle, so 1j * a is a quarter turn;
#     a * u.conj()          is a as seen from a unit vector u: .real along u, and .imag across it.
# All n scenes are simulated at once, so an array has shape (n,) unless a comment says otherwise.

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


def simulate(scenes: Array, ballast: bool = False) -> Array:
    """Let go of the upper block. Returns poses (n, T, 3): centre of mass x and y, and angle."""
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
    """Every place where the block may touch an obstacle."""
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
       |    a    |     ^ normal       Testing corners instead would let flush blocks
    +--*------*--+     |              of equal width slip through each other.
    |    b    |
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

    contacts = []
    for x in (left, right):
        y = bottom.y_at(x)
        clearance = np.where(left < right, y - top.y_at(x), np.inf)  # no shared stretch, no touch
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
    rightward = outward * -looking  # a quarter turn: clockwise from up, anticlockwise from down
    to_corner = rightward * np.where(along_width, box.half_height, box.half_width)
    return _Side(middle - to_corner, middle + to_corner)


def _separating_axis(a: _Box, b: _Box) -> Array:
    """The direction from b to a along which they are furthest apart, or overlap least.

    If two boxes are apart, the space between them shows along one of their four edge directions
    (the separating axis theorem). It is the distance between their centres, less the reach of each.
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
    if ballast:  # for a make-believe world, a hidden weight puts it over the middle of the base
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
# As video, 100,000 clips fill 25 GB; as poses, 24 MB. So we keep poses, on the training device, and
# draw each batch when it is needed. Everything in the picture is a box.
#
# Video comes in two forms, and every public function takes either, as an array or a tensor:
#     floats from 0 to 1, (n, T, 3, 64, 64), which `draw` makes and networks work on;
#     uint8 from 0 to 255, (n, T, 64, 64, 3), which image tools expect.

Video = Array | Tensor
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

    def pick(self, index: int | slice | Tensor) -> "Clips":
        """Some of the clips. One alone still has the first axis, of length 1."""
        return Clips(*(part[index].reshape(-1, *part.shape[1:]) for part in self))

    def split(self, size: int) -> list["Clips"]:
        """All of the clips, that many at a time."""
        return [self.pick(slice(i, i + size)) for i in range(0, len(self.poses), size)]

    def to(self, device: str | torch.device) -> "Clips":
        return Clips(*(part.to(device) for part in self))


def film(scenes: Array, device: str | torch.device = "cpu", ballast: bool = False) -> Clips:
    """Simulate the scenes and look at them through their cameras."""
    if len(scenes) > _SCENES_AT_ONCE:
        starts = range(0, len(scenes), _SCENES_AT_ONCE)
        parts = [film(scenes[i : i + _SCENES_AT_ONCE], device, ballast) for i in starts]
        return Clips(*(torch.cat(tensors) for tensors in zip(*parts)))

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
    colours = matplotlib.colors.hsv_to_rgb(hsv)

    arrays = (room, poses, np.stack(boxes, axis=1), colours)
    return Clips(*(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays))


def draw(clips: Clips) -> Tensor:
    """The videos, (n, T, 3, 64, 64) in 0 to 1."""
    floor, lower, upper = _layers(clips)
    lower_colour = clips.colours[:, 0].reshape(-1, 1, 3, 1, 1)  # alike in every frame and pixel
    upper_colour = clips.colours[:, 1].reshape(-1, 1, 3, 1, 1)

    # Paint from back to front. lerp blends each layer into the last, by the share that it covers.
    room = WALL + floor * (FLOOR - WALL)
    room = torch.lerp(room, lower_colour, lower)
    return torch.lerp(room, upper_colour, upper)


def _layers(clips: Clips) -> tuple[Tensor, Tensor, Tensor]:
    """The share of each pixel under the floor, the lower block, and (in each frame) the upper."""
    floor, lower, foot, column = clips.boxes.unbind(dim=1)
    upper = torch.maximum(_coverage(clips.poses, foot), _coverage(clips.poses, column))
    return _coverage(clips.room, floor), _coverage(clips.room, lower), upper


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


def _as_floats(video: Tensor) -> Tensor:
    """Checked video, or any of its frames, as floats."""
    return video.movedim(-1, -3) / 255 if video.dtype == torch.uint8 else video


def _as_uint8(video: Video) -> Array:
    video = _checked_video(video).detach()
    if video.dtype != torch.uint8:
        levels = (video.clamp(0, 1) * 255).round().byte()
        video = torch.stack(levels.unbind(dim=2), dim=4)  # the colours move to the end
    return video.cpu().numpy()


# ==== 4. Probes (the paper's 2.1 and 2.3) =========================================================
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


TEETERING: Ranges = {"l_shaped": (-1, -1), "supported": (0.15, 0.3)}  # (-1, -1) is the same as -1
# Over half of this L's base is supported, and yet it tips, because its column is at the outer end.
LOPSIDED: Ranges = {"l_shaped": (1, 1), "supported": (0.52, 0.52), "facing": (1, 1)}

# Add a rule here or in a notebook, and the statistics and figures follow. For example:
#     RULES["drop"] = Rule(months=4, test=ON_TOP | {"lift": (0.4, 0.6)}, control=ON_TOP)
RULES = {
    "contact": Rule(months=3, test=FLOATING, control=ON_TOP),
    "type": Rule(months=5, test=TOUCHING, control=ON_TOP),
    "overlap": Rule(months=6.5, test=TEETERING, control={"supported": (0.7, 0.9)}),
    "shape": Rule(months=12.5, test=LOPSIDED, control={"facing": (-1, -1)}),
}
KINDS = ("expected", "violated", "control")
Stimuli = dict[str, Array]
Observer = Callable[[Array], Any]


def make_stimuli(probes: int = 128) -> Stimuli:
    """The test videos by "{rule}_{kind}", each uint8 (probes, T, 64, 64, 3)."""
    _checked_value("`probes`", probes, int, (1, math.inf))
    scenes = []
    for name, rule in RULES.items():
        seed = [_PROBES, *name.encode()]  # the name's bytes, so a new rule changes no old probe
        scenes.append(sample_scenes(probes, seed, rule.test))
        scenes.append(sample_scenes(probes, seed, rule.test | rule.control))
    filmed = film(np.concatenate(scenes)).split(probes)  # all at once is quickest

    stimuli = {}
    for name, expected, control in zip(RULES, filmed[0::2], filmed[1::2]):
        _check_rule(name, expected, control)

        # The violation is the one video that is not simulated: the first pose, over and over.
        violated = expected._replace(poses=expected.poses[:, [0] * FRAMES])

        for kind, clips in zip(KINDS, (expected, violated, control)):
            videos = [_as_uint8(draw(few)) for few in clips.split(4)]
            stimuli[f"{name}_{kind}"] = np.concatenate(videos)
    return stimuli


def evaluate(observer: Observer, stimuli: Stimuli | None = None) -> Results:
    """Test any observer: a function from uint8 videos (n, T, 64, 64, 3) to surprise (n, T).

    Returns for each rule `delta_kl`, `accuracy`, `control_accuracy`, and behind them `surprise`
    (probes, 3 kinds), summed from the release on: earlier frames hold no physics.
    """
    stimuli = stimuli or make_stimuli()
    results = {}
    for name in RULES:
        if f"{name}_expected" not in stimuli:
            raise UserError(f"the stimuli lack {name!r}: make them after adding a rule")
        totals = []
        for kind in KINDS:
            per_frame = _checked_surprise(observer, stimuli[f"{name}_{kind}"])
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


# ==== 5. Model (the paper's 2.2 and A.2) ==========================================================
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
    """The network. `mixed` (16-bit products) and `centred` (see `_encode`) speed up training."""

    def __init__(self, networks: str = "small", mixed: bool = False, centred: bool = False) -> None:
        super().__init__()
        _checked_value("--networks", networks, str, _ALLOWED["networks"])
        self.small = networks == "small"
        self.mixed = mixed
        self.centred = centred

        # The paper's residual encoder and decoder take days to train, and are in section 8.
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

    def surprise(self, videos: Video) -> Tensor:
        """The network as an observer: the KL at each frame, (n, T)."""
        with _measuring(self):
            _, surprise = self.observe(self.encode(_checked_video(videos)))
        return surprise

    def imagine(self, video: Video, watched: int = 2, only_frames: Any = None) -> Any:
        """Watch the first frames, then go on by the prior alone ("open loop").

        Returns video in the form that it was given, and as long, but of 20 frames at least.
        Painting takes most of the time, so you may list the `only_frames` that you want.
        """
        video = _checked_video(video)
        _checked_value("`watched`", watched, int, (1, math.inf))

        with _measuring(self):
            observed, _ = self.observe(self.encode(video[:, :watched]))
            beliefs = list(observed.unbind(dim=1))
            h, s = beliefs[-1].split([H_SIZE, S_SIZE], dim=1)
            while len(beliefs) < max(video.shape[1], FRAMES):
                h, prior = self._step(h, s)
                s = prior.mean  # the paper samples here; we take its best guess, and so no noise
                beliefs.append(torch.cat([h, s], dim=1))

            wanted = [beliefs[t] for t in _checked_frames(only_frames, len(beliefs))]
            frames = _decode_whole_frames(self, torch.stack(wanted, dim=1).flatten(0, 1))

        imagined = frames.reshape(len(video), -1, 3, PIXELS, PIXELS).clamp(0, 1)
        return _as_uint8(imagined) if video.dtype == torch.uint8 else imagined

    def predict(self, held: Video, only_frames: Any = None) -> Any:
        """Watch all of these frames, and imagine the rest."""
        imagine = _with_only_frames(self.imagine, only_frames)  # a subclass's may not take them
        return imagine(held, watched=_checked_video(held).shape[1])

    def encode(self, frames: Video) -> Tensor:
        """Frames to features: video (n, T, ...) gives (n, T, D)."""
        frames = _checked_video(frames, any_leading_axes=True)
        row = frames.flatten(0, -4)  # the encoder knows no clips and no time, only frames
        features = _encode_quickly(self, row)  # is self._encode(row), in less time and memory
        return features.unflatten(0, frames.shape[:-3])

    def _encode(self, frames: Tensor) -> Tensor:
        frames = _as_floats(frames.to(_device(self)))
        if self.centred:  # the wall becomes 0 and the blocks stand out, which speeds up Adam
            frames = 4 * (frames - WALL)
        with _bfloat16(frames, self.mixed and torch.is_grad_enabled()):  # for speed
            return self.encoder(frames).float()

    def decode(self, beliefs: Tensor, pixels: Tensor) -> Tensor:
        """Beliefs (N, 220) to colours (N, 3, P) at pixels (N or 1, P), numbered row by row."""
        with _bfloat16(beliefs, self.mixed and torch.is_grad_enabled()):
            output = self.decoder(beliefs).float()

        # The small decoder describes patches of colour, which are painted just below. The residual
        # one makes whole frames. Both say how the picture differs from the bare wall.
        if self.small:
            return WALL + _paint(output, pixels)
        return WALL + _colours_at(output, pixels)


# The small decoder does not output pixels. It describes a few four-sided patches of colour, which
# are then painted. It knows straight edges, but nothing of blocks or motion, and gets sharp far
# sooner than a small convolutional decoder. An edge is three numbers: a point (x, y) is outside it
# where a * x + b * y + c > 0. A patch is four edges and a colour.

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


def _mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these sizes, with an activation between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


def _colours_at(frames: Tensor, pixels: Tensor) -> Tensor:
    """The colours (N, 3, P) of whole frames (N, 3, 64, 64) at P pixels each."""
    return frames.flatten(2).gather(2, pixels[:, None].expand(len(frames), 3, -1))


# ==== 6. Learning (the paper's Eq. 1) =============================================================
# The network must redraw every frame, and it pays for its surprise. That is the paper's Eq. 1:
#
#     sum over t of   -ln p(o_t | h_t, s_t)  +  beta * KL( q(s_t | h_t, o_t) || p(s_t | h_t) )
#
# If pixels have Gaussian noise, the first term is the squared error over twice the noise's
# variance, plus a constant that we drop. It rewards seeing, and the second term rewards foreseeing.
# Beta limits how much s carries. It stays fixed, so that any stages come from learning alone.
#
# Why this loss? We would like to maximise the probability of the video o, but that is a sum over
# all the codes s that could have made it, which nobody can compute. So the posterior q picks some:
#
#     ln p(o)  =  mean over q of ln p(o | s)  -  KL( q || prior )  +  KL( q || p(s | o) )
#
# Here p(s | o) is the ideal posterior, as Bayes' rule would give it. That term is unknown, but no
# KL is negative, so the first two are a lower bound on ln p(o): the evidence lower bound (ELBO).
# With beta = 1, and one sampled s standing in for the mean, the loss is minus the ELBO.

WARM_UP = 0.2  # share of the "ramp" spent rising; it also spreads early learning over snapshots
MAX_GRADIENT = 1000.0  # norm; tames the rare huge KL of a confident, wrong prior

# The paper's settings (A.2). It gives neither a pixel variance nor a number of seeds: we take 1.
PRESETS["paper"] = Config(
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
)


def elbo(
    model: RSSM, video: Video, config: Config = PRESETS["paper"], rng: torch.Generator | None = None
) -> Tensor:
    """Each clip's ELBO in nats, (n,): minus the config's loss, and so by default minus Eq. 1."""
    device = _device(model)
    video = _as_floats(_checked_video(video).to(device))
    beliefs, kl = model.observe(model.encode(video), sample=True, rng=rng)
    beliefs = beliefs.flatten(0, 1)  # (N, 220), a row for each of the n * T frames

    # Decoding every pixel is slow. The error at one random pixel in each run of `stride`, times
    # the stride, is right on average.
    stride = config.pixel_stride
    starts = torch.arange(0, PIXELS**2, stride, device=device)
    offsets = torch.randint(stride, (len(beliefs), len(starts)), generator=rng, device=device)
    pixels = starts + offsets  # (N, P)

    decoded = model.decode(beliefs, pixels)  # (N, 3, P)
    seen = _colours_at(video.flatten(0, 1), pixels)
    squared_error = stride * (decoded - seen).square().reshape(len(kl), -1).sum(dim=1)
    reconstruction = squared_error / (2 * config.pixel_variance)

    # Below the free nats the charge is flat, so s may carry a little at no cost. Without them, a
    # young network can do best by sending nothing, and be slow to find out what s is good for.
    charged_kl = kl.clamp(min=config.free_nats).sum(dim=1)
    return -(reconstruction + config.beta * charged_kl)


def train_epoch(
    model: RSSM,
    optimizer: torch.optim.Optimizer,
    clips: Clips,
    config: Config,
    seed: int = 0,
    epoch: int = 1,
) -> float:
    """Learn from the clips of one epoch (1, 2, ...), with any optimiser. Returns the mean loss."""
    _checked_value("the epoch", epoch, int, (1, config.epochs))
    _check_that_it_trains(model, optimizer)
    device = _device(model)
    clips = clips.to(device)

    # An epoch has its own random numbers, so a stopped run can go on exactly as it would have.
    epoch_seed = zlib.crc32(f"{seed} {epoch}".encode())
    rng = torch.Generator(device).manual_seed(epoch_seed)

    # Deal the next clips from a deck, which starts again when it runs out. All seeds get the same
    # clips, each in an order of its own.
    deck = _deck(len(clips.poses)).to(device)
    already_shown = (epoch - 1) * config.train_size
    places = already_shown + torch.randperm(config.train_size, generator=rng, device=device)
    batches = deck[places % len(deck)].split(config.batch_size)

    total = torch.zeros((), device=device)
    with _seeded(epoch_seed):  # for any random layer that you add, such as dropout
        for step, batch in enumerate(batches):
            model.zero_grad()

            # A batch too large for the memory goes through in parts, whose gradients add up.
            for part in clips.pick(batch).split(_clips_at_once(config, device)):
                loss = -elbo(model, draw(part), config, rng).sum()
                (loss / len(batch)).backward()
                total += loss.detach()

            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT)
            epochs_done = epoch - 1 + (step + 0.5) / len(batches)
            _take_step(optimizer, share=_schedule(config, epochs_done))

    return _checked_loss(total.item() / config.train_size, config, seed, epoch)


def _deck(n: int) -> Tensor:
    """The numbers of n clips, always shuffled alike: clips that come sorted are met mixed."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(_TRAINING))


def _schedule(config: Config, epochs_done: float) -> float:
    """The share of the optimiser's learning rate to use at this point."""
    if config.schedule == "none":
        return 1
    if config.schedule == "steps":
        return 1 / 10 ** (epochs_done // 50)

    # The "ramp" goes straight up from 0, and then straight down to 0.
    done = epochs_done / config.epochs
    return min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


def _take_step(optimizer: torch.optim.Optimizer, share: float) -> None:
    """Step at a share of the learning rate, and put the rate back: it is yours to set."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups]
    try:
        for group, rate in rates:
            group["lr"] = rate * share
        optimizer.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate


def make_model(config: Config, seed: int = 0, device: str | None = None) -> RSSM:
    """A seed's untrained network, by default on CUDA if there is one."""
    device = _checked_device(device)
    with _seeded(seed):
        model = RSSM(config.networks, _has_bfloat16(device), config.recipe == "centred")
    return model.to(device)


def make_optimizer(model: RSSM, config: Config) -> torch.optim.Optimizer:
    """Each of our three optimisers follows a running mean of the gradient: the momentum.

    SGD steps along it. Adam, which the paper used, first evens out its entries. Muon evens out its
    directions, which is quickest, and is in section 8.
    """
    if config.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), config.lr, momentum=0.9)
    if config.optimizer == "adam":
        # The betas say how slowly it forgets past gradients, and their past sizes.
        betas = (0.9, 0.95 if config.recipe == "centred" else 0.999)
        return torch.optim.Adam(model.parameters(), config.lr, betas, fused=True)  # fused is quick
    return Muon(_muon_groups(model), config.lr, model.mixed)


# The small network, with the paper's optimiser and its loss as written.
PRESETS["adam"] = Config(
    epochs=120,
    train_size=512,
    val_size=128,
    probes=64,
    free_nats=0.0,
    pixel_variance=1.0,
    optimizer="adam",
    lr=2e-3,
    recipe="centred",
)

# ==== 7. Regression (the paper's section 3) =======================================================
# The paper's last step: for each rule, fit a line to delta KL over the trained epochs. It assumes
# that steeper means earlier, which Part II doubts. Its slopes came out in the children's order.

PAPER_SLOPES = {"contact": 0.390, "type": 0.261, "overlap": 0.170, "shape": 0.059}


def _regress(y: Array) -> Any:
    """Ordinary least squares (OLS): the line with the least squared error, at epochs 1 ... n."""
    return scipy.stats.linregress(np.arange(1, len(y) + 1), y)


# ==== 8. Checks, speed and alternatives: you may skip this ========================================
# You have now read the whole paper. Here is what it leans on, in the order of the heading.
# A check raises an error that names the cause, and `_checked_x` also returns its x, ready for use.


class UserError(ValueError):
    """A problem that the user can mend. The command line shows it as one line."""


_ALLOWED: dict[str, Any] = {  # for each setting, (lowest, highest) or a list of choices
    "seeds": (0, 10**9),
    "epochs": (3, 5000),
    "train_size": (1, 5_000_000),
    "pool": (1, 5_000_000),
    "val_size": (1, 100_000),
    "stacks": (0, 1),
    "probes": (1, 2048),
    "networks": ["small", "residual"],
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


def _check_config(config: Config) -> None:
    """Refuse a senseless setting by name. NumPy's numbers are welcome, and become Python's."""
    settings = vars(config)  # the way to write to a frozen dataclass
    for name, allowed in _ALLOWED.items():
        value = settings[name]
        if name == "seeds":
            given = value if np.iterable(value) else [value]
            seeds = [_checked_value("--seeds", seed, int, allowed) for seed in given]
            settings[name] = tuple(sorted(seeds))
        else:
            kind = Config.__annotations__[name]
            settings[name] = _checked_value(_flag(name), value, kind, allowed)

    if not config.seeds or len(set(config.seeds)) < len(config.seeds):
        raise UserError(f"--seeds needs one or more, without repeats, not {config.seeds}")
    if config.batch_size > config.train_size:
        raise UserError(
            f"--batch-size {config.batch_size} is more than --train-size {config.train_size}"
        )


def _check_replicable(config: Config, seed: int) -> None:
    if config.stills:
        raise UserError("the paper has no `stills`: use `experiment`, in Part II")
    if seed == 0 and 0 not in config.seeds:
        raise UserError(f"`replicate` trains its `seed`, 0: pass it one of {config.seeds}")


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
        raise UserError(f"{name} must be {wanted}, not {value!r}")
    return kind(value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


Config.__post_init__ = _check_config  # type: ignore  # so every Config is checked as it is made
for _preset in PRESETS.values():  # and these were made before
    _check_config(_preset)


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

    # Noise may overshoot a little. Another scale goes further, or (like -0.5 to 0.5) reaches well
    # below black and is nowhere bright.
    lowest, highest = torch.stack(video.detach().aminmax()).tolist()
    if not -0.5 <= lowest <= highest <= 1.5 or (lowest < -0.1 and highest < 0.6):
        raise UserError(f"{wanted}; got floats from {lowest:g} to {highest:g}")
    return video.float()


def _checked_surprise(observer: Observer, videos: Video) -> Array:
    """An observer's surprise (n, T). It gets a copy of the videos, which it may spoil."""
    answer = observer(_as_uint8(videos).copy())
    if isinstance(answer, Tensor):
        answer = answer.detach().cpu().double()  # in this order: some GPUs have no float64
    surprise = np.asarray(answer, dtype=float)

    wanted = f"an observer must return finite numbers in shape {tuple(videos.shape[:2])}"
    if surprise.shape != videos.shape[:2]:
        raise UserError(f"{wanted}; got shape {surprise.shape}")
    if not np.isfinite(surprise).all():
        raise UserError(f"{wanted}; got NaN or infinity")
    return surprise


def _checked_frames(only_frames: Any, length: int) -> list[int]:
    """The frames that are wanted of a video: by default, all."""
    frames = np.ravel(range(length) if only_frames is None else only_frames).tolist()
    if not frames:
        raise UserError("`only_frames` must list one frame or more")
    return [_checked_value("`only_frames`", t, int, (-length, length - 1)) for t in frames]


def _check_rule(name: str, expected: Clips, control: Clips) -> None:
    """Refuse a rule whose videos do not show what they claim to: the observer would be blamed."""
    wobble = (control.poses - control.poses[:, :1]).abs().amax(dim=(1, 2))
    faults = {}
    for kind, clips in (("test", expected), ("control", control)):
        floor, lower, block = _layers(clips._replace(poses=clips.poses[:, :1]))
        buried = (block + floor.maximum(lower) - 1).clamp(min=0).flatten(1).sum(dim=1)
        faults[f"starts inside something in its {kind} scenes"] = buried > 2  # pixels
        faults[f"starts out of sight in its {kind} scenes"] = block.flatten(1).sum(dim=1) < 2
    faults["does not fall in its test scenes"] = ~_really_falls(expected)
    faults["does not stay in its control scenes"] = wobble > 0.1  # pixels or radians

    for fault, found in faults.items():
        if found.any():
            raise UserError(f"rule {name!r}: the block {fault} ({found.sum()} of {len(found)})")


def _really_falls(clips: Clips) -> Tensor:
    """Does the simulator's block end more than two pixels lower than it began?"""
    return clips.poses[:, -1, 1] < clips.poses[:, 0, 1] - 2


def _check_that_it_trains(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """An optimiser knows only the layers that were there when it was made."""
    known = {weight for group in optimizer.param_groups for weight in group["params"]}
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in known:
            message = f"{name} would never learn: make the optimiser after you edit the model"
            if known - set(model.parameters()):  # it still holds a layer that was replaced
                raise UserError(message)
            warnings.warn(message, stacklevel=3)  # leaving a layer out may be on purpose


def _checked_loss(loss: float, config: Config, seed: int, epoch: int) -> float:
    """Training has diverged if it does worse than every pixel wrong, with 100 nats in each KL."""
    worst_frame = 3 * PIXELS**2 / (2 * config.pixel_variance)
    worst_frame += config.beta * (config.free_nats + 100)
    if not loss < FRAMES * worst_frame:  # which NaN is not
        raise UserError(
            f"seed {seed} diverged in epoch {epoch}, to a loss of {loss:.3g}: try a lower --lr, "
            "with a new --out if an epoch was saved"
        )
    return loss


def _checked_device(name: str | None) -> str:
    """A device that works. A card gets its number, so that every thread means the same one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        one = torch.ones(1, device=name)
        one.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"--device {name} does not work here ({cause}); try --device cpu") from None
    return str(one.device)


# ---- Speed, and care for the caller's state ------------------------------------------------------

_FRAME_BY_FRAME = {nn.Sequential, nn.Conv2d, nn.ReLU, nn.Flatten, nn.Linear, nn.LayerNorm}


def _encode_quickly(model: RSSM, frames: Tensor) -> Tensor:
    """A row of frames' features, in parts and without repeats wherever that changes nothing."""
    layers = {type(layer) for layer in model.encoder.modules() if layer.training}
    if not layers <= _FRAME_BY_FRAME:  # a layer such as batch norm learns from the whole batch
        return model._encode(frames)

    # Two frames in three repeat the last. Skip them, unless each needs a gradient of its own.
    is_new = np.ones(len(frames), dtype=bool)
    if frames.is_cpu and not frames.requires_grad:
        is_new[1:] = (frames[1:].numpy() != frames[:-1].numpy()).any(axis=(1, 2, 3))
        frames = frames[is_new]

    parts = frames.split(32 if _device(model).type == "cpu" else 1280)  # to save memory
    features = torch.cat([model._encode(part) for part in parts])
    return features[is_new.cumsum() - 1]  # each frame takes those of the latest new one


def _decode_whole_frames(model: RSSM, beliefs: Tensor) -> Tensor:
    """Every pixel, four frames at a time, which is little enough to stay in a CPU's cache."""
    every_pixel = torch.arange(PIXELS**2, device=beliefs.device)[None]
    return torch.cat([model.decode(few, every_pixel) for few in beliefs.split(4)])


def _with_only_frames(function: Callable, frames: Any) -> Callable:
    """The function, told which frames are wanted if it has an argument for that."""
    if "only_frames" in signature(function, follow_wrapped=False).parameters:
        return partial(function, only_frames=frames)
    return function


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """For a while, torch's random numbers on the CPU follow the seed. Then the caller's go on."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield


@contextmanager
def _measuring(model: nn.Module) -> Iterator[None]:
    """For a while, no gradients, and evaluation mode: a dropout layer that you add stays quiet."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def _bfloat16(x: Tensor, enabled: bool) -> torch.autocast:
    """Multiply in 16 bits ("mixed precision"). A KL, or a measurement, needs more digits."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, enabled=enabled)


def _has_bfloat16(device: str) -> bool:
    """Is it built into the hardware? Elsewhere it is imitated, which is far slower than float32."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def _clips_at_once(config: Config, device: torch.device) -> int:
    """As many as the device handles with ease."""
    if device.type == "cuda":
        return 64
    return 16 if config.networks == "small" else 4


@contextmanager
def cpu_settings(config: Config) -> Iterator[None]:
    """For a while, give the small network one thread, and round numbers below 1e-38 to zero.

    It gains little from a second thread, and crawls if that one's core is busy. One thread also
    gives the same digits on any number of cores. And a dead unit's momentum fades to such tiny
    "denormal" numbers, which can halve a CPU's speed.
    """
    threads = torch.get_num_threads()
    was_flushing = torch.tensor(1e-40, dtype=torch.float32).item() == 0
    torch.set_num_threads(1 if config.networks == "small" else threads)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(was_flushing)


# ---- Two alternatives: the residual networks, and Muon -------------------------------------------
# The residual networks are the paper's (A.2), with the widths of Dittadi et al. (2020).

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


MOMENTUM = 0.95  # under Muon, a step follows the mean gradient of the last 20 or so batches


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) evens out the singular values of a weight matrix's step.

    So faint directions, such as the tilt of a small block, are not left until last. That makes it
    quick, but it could also hide stages: a simplified Muon does, in linear networks (Dragutinović,
    Zhang and Ranganath, 2026, arXiv 2603.00742). Hence the presets `adam` and `sgd`.
    A weight that is no matrix, or whose group says "muon": False, takes Adam's step.
    """

    def __init__(self, params: Any, lr: float = Config.lr, mixed: bool = False) -> None:
        super().__init__(params, {"lr": lr, "mixed": mixed, "muon": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:  # a frozen weight has none
                    weight.sub_(self._direction(weight, weight.grad, group), alpha=group["lr"])

    def _direction(self, weight: Tensor, gradient: Tensor, group: Results) -> Tensor:
        state = self.state[weight]  # under Adam's names, which run folders of every format use
        if not state:
            state["step"] = 0
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
        state["step"] += 1
        momentum = state["exp_avg"].lerp_(gradient, 1 - MOMENTUM)

        if group["muon"] and weight.ndim > 1:
            look_ahead = momentum.lerp(gradient, 1 - MOMENTUM)  # leans to the newest (Nesterov)
            return _evened_out(look_ahead, group["mixed"])

        mean_square = state["exp_avg_sq"].lerp_(gradient**2, 1 - MOMENTUM)
        filled = 1 - MOMENTUM ** int(state["step"])  # both means began at 0, which this undoes
        return momentum / filled / ((mean_square / filled).sqrt() + 1e-8)


def _muon_groups(model: RSSM) -> list[Results]:
    """Muon is for the hidden matrices, and not for the one that makes the output."""
    output_weights = list(model.decoder.parameters())[-2]  # the last two are weights and bias
    others, hidden_matrices = [], []
    for weight in model.parameters():
        if weight.ndim > 1 and weight is not output_weights:
            hidden_matrices.append(weight)
        else:
            others.append(weight)
    return [{"params": others, "muon": False}, {"params": hidden_matrices}]


def _evened_out(momentum: Tensor, mixed: bool) -> Tensor:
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


# Part II: is it true? #############################################################################
# The paper's slopes may be in order for other reasons than physics. So we add an observer that
# knows none, and a second test, in which the network says what will happen. More words:
#
#     predictor   any function from the first frames of videos to the whole videos
#     problem     a kind of scene about which we ask a predictor: will the block fall?
#     theory      a pattern of answers to the problems; those that babies hold are the stages
#
# Each of contact, type, overlap and shape now names three things. "Shape" is the rule that weight
# matters, the problem that only this rule gets right, and the theory of a baby who has just got it.

import json
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path


def experiment(
    config: Config = PRESETS["quick"], device: str | None = None, clips: Clips | None = None
) -> Results:
    """The whole study, in memory: print(summarise(experiment())) takes a few minutes.

    To bring your own model or optimiser, copy this function after `from dev_sgd import *`, and edit
    it. To bring your own world, pass its clips. The command line gives the same numbers.
    """
    # A world to learn from (sections 1 to 3), the paper's test (4), and ours (10).
    if clips is None:
        clips = film(training_scenes(config))
    stimuli = make_stimuli(config.probes)
    questions = make_questions()

    surprise, predictions = [], []
    with cpu_settings(config):  # for speed, and the same digits on any number of cores
        for seed in config.seeds:
            model = make_model(config, seed, device)  # section 5
            optimizer = make_optimizer(model, config)
            learn_to_see(model, clips, config, seed)  # only if the config has stills (11)

            # Test the newborn, and then test again after each epoch of watching blocks (6).
            scores, answers = [], []
            for epoch in range(config.epochs + 1):
                if epoch > 0:
                    loss = train_epoch(model, optimizer, clips, config, seed, epoch)
                    print(f"seed {seed}  epoch {epoch}/{config.epochs}  loss {loss:.0f}")
                scores.append(evaluate(model.surprise, stimuli))
                answers.append(ask(model.predict, questions))

            surprise.append(scores)
            predictions.append(answers)

        # What would an observer with no physics have scored (9)?
        familiar = evaluate(familiarity(clips), stimuli)

    # Fit the paper's lines (7), and look for the stages (12).
    return analyse(surprise, predictions, familiar, config)


# ==== 9. Familiarity ==============================================================================
# A surprise need not come from physics. A block that hangs in mid-air is a rare picture, and the
# control is a common one, so mere memory of pictures may pass both tests.

_SAMPLE = 2048  # training clips that stand for them all
_NEIGHBOURS = 25  # among one frame in four, so about the 100th among all the frames


def familiarity(clips: Clips) -> Observer:
    """An observer that knows no physics: a frame surprises it if few like it were in the clips.

    It scores each frame alone, so it cannot know what follows what. Whatever this observer passes,
    a network can pass without understanding anything.
    """

    def sketch(frames: Tensor) -> Tensor:
        """Where frames have colour, of whatever hue, on a 16 x 16 grid: (N, 256)."""
        frames = _as_floats(frames).contiguous()
        colourfulness = frames.amax(dim=1) - frames.amin(dim=1)
        return F.avg_pool2d(colourfulness, 4).flatten(1).cpu()

    sample = clips.pick(_deck(len(clips.poses))[:_SAMPLE])
    sample = sample._replace(poses=sample.poses[:, 1::4])
    memory = torch.cat([sketch(draw(few).flatten(0, 1)) for few in sample.split(16)])
    neighbours = min(_NEIGHBOURS, len(memory))

    def observer(videos: Video) -> Tensor:
        """The squared distance from each frame to its 25th nearest in memory."""
        surprise = []
        for few in _checked_video(videos).detach().cpu().split(16):
            # A frame that repeats the last is skipped, for speed.
            new, shown = few.flatten(0, 1).unique_consecutive(dim=0, return_inverse=True)
            distances = torch.cdist(sketch(new), memory)
            nearest = distances.topk(neighbours, largest=False).values
            surprise.append(nearest[shown, -1] ** 2)
        return torch.cat(surprise).reshape(len(videos), -1)

    return observer


# ==== 10. Predictions (Siegler's rule assessment, 1976) ===========================================
# Surprise cannot settle the order: it mixes what is impossible with what is rare, and with what
# moves. But a stage of development shows in its mistakes. So we pose problems on which the babies'
# theories disagree, let the network imagine how each ends, and see whose answers come back.
#
# Two of the problems use a very lopsided L. By overlap it needs half of its base supported. In
# truth it needs 0.69 with its column outward, and 0.31 with it inward. To be fair to both theories,
# each problem lies halfway between their tipping points.

_TALL_L: Ranges = {
    "l_shaped": 1,
    "base": (1.05, 1.15),
    "foot": (0.18, 0.2),
    "column": (0.3, 0.4),
    "height": (0.9, 1.0),
}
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
    # A shortcut solves all six above: a block falls if its middle is not over the lower block. It
    # knows nothing of support, and so leaves this one hanging, which no baby with a rule does.
    "hovering": _HOVERING,
}
THEORIES = {  # the problems in which each expects a fall; you may add rivals
    "stays": [],
    "contact": ["contact", "hovering"],
    "type": ["contact", "hovering", "type"],
    "overlap": ["contact", "hovering", "type", "overlap", "balanced"],
    "shape": ["contact", "hovering", "type", "overlap", "shape"],
    "middle": ["contact", "type", "overlap", "shape"],  # the shortcut: a rival, and no stage
}
STAGES = ["stays", "contact", "type", "overlap", "shape"]  # a baby's theories, youngest first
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
_TWINS = "hovering, lowered"  # the questions that show those very blocks at rest

_MIN_DROP = 0.5  # share of the true drop by which the imagined block must sink to count as falling
_MIN_DRAWN = 0.1  # share of the block that must be there, on average, to count as drawn
_ENDS = [RELEASE - 1, FRAMES - 1]  # the two frames that are compared: the last held, and the last


def ask(predictor: Callable[[Array], Video], questions: dict[str, Clips] | None = None) -> Results:
    """Test any predictor: a function from held frames, uint8 (n, 4, 64, 64, 3), to whole videos.

    falls            for each problem, the share of scenes in which it imagines a fall
    fell             the same scene by scene, in the order of `make_questions`
    truth            the simulator's shares
    theory           the one that the falls fit, or None
    tipping_points   the support that it thinks each kind of block needs
    draws_block      whether its pictures show the block; if not, the rest means nothing
    draws_gap        the share of hovering blocks that it draws in mid-air while they are held

    To ask many times, make the questions once and pass them. Only two frames of each video are
    read, and a predictor with an argument `only_frames` is told which.
    """
    questions = questions or make_questions()
    _check_tables(questions)
    seen = {}
    for name, clips in questions.items():
        start = _as_uint8(draw(clips._replace(poses=clips.poses[:, :1])))
        held = start.repeat(RELEASE, axis=1)
        seen[name] = _read_out(_checked_prediction(predictor, held, _ENDS), clips)

    # The block must be seen on the whole, and must not simply vanish from any kind of scene.
    drawn_held = np.mean([each.drawn_held for each in seen.values()])
    drawn_last = min(each.drawn_last for each in seen.values())
    draws_block = bool(drawn_held >= _MIN_DRAWN and drawn_last >= _MIN_DRAWN)

    points = {name: _tipping_point(seen[f"{name} slid"].fell) for name in _TIPPING_BLOCKS}
    answer = {
        "falls": {name: _share(seen[name].fell) for name in PROBLEMS},
        "fell": {name: seen[name].fell.tolist() for name in PROBLEMS},
        "truth": _truth(questions),
        "tipping_points": points if draws_block else dict.fromkeys(points),
        "draws_block": draws_block,
    }

    # A block may be left hanging because its gap was never seen, which is no fault of physics. The
    # gap counts as seen if the block is drawn higher than its twin at rest, by half of the truth.
    if "hovering" in PROBLEMS:
        drawn_gap = seen[_TWINS].row - seen["hovering"].row
        true_gap = questions["hovering"].poses[:, 0, 1] - questions[_TWINS].poses[:, 0, 1]
        answer["draws_gap"] = _share(drawn_gap > true_gap / 2)
    return answer | {"theory": _theory(answer, TOLERANCE)}


def make_questions() -> dict[str, Clips]:
    """The clips of each problem, of each block's slide, and of the hovering blocks at rest."""
    scenes = {}
    for name, ranges in PROBLEMS.items():
        scenes[name] = sample_scenes(_SCENES_PER_PROBLEM, [_QUESTIONS, *name.encode()], ranges)

    steps = (np.arange(_SCENES_PER_SLIDE) + 0.5) / _SCENES_PER_SLIDE  # evenly from 0 to 1
    for name, ranges in _TIPPING_BLOCKS.items():
        slide = sample_scenes(_SCENES_PER_SLIDE, [_QUESTIONS, *name.encode()], ranges)
        slide["supported"] = _LEAST_SUPPORT + steps * (_MOST_SUPPORT - _LEAST_SUPPORT)
        scenes[f"{name} slid"] = slide

    if "hovering" in PROBLEMS:
        scenes[_TWINS] = scenes["hovering"].copy()
        scenes[_TWINS]["lift"] = 0

    # The simulator is quickest with all the scenes at once.
    clips = film(np.concatenate(list(scenes.values())))
    places = torch.arange(len(clips.poses)).split([len(part) for part in scenes.values()])
    return {name: clips.pick(place) for name, place in zip(scenes, places)}


class _Seen(NamedTuple):
    """What a predictor's pictures of n scenes show."""

    fell: Tensor  # (n,)
    row: Tensor  # (n,) where it draws the block while that is held, counted from the top
    drawn_held: float  # how much of the block is there then, on average
    drawn_last: float  # and at the end


def _read_out(ends: Tensor, clips: Clips) -> _Seen:
    """Find the block in two frames of each predicted video, from the pixels alone.

    Both frames are the predictor's own, so neither blur nor a misplaced block is taken for a fall.
    """
    frames = _as_floats(ends).detach().cpu()  # (n, 2, 3, 64, 64)
    floor, lower, upper = _layers(clips._replace(poses=clips.poses[:, :1]))
    room = WALL + floor * (FLOOR - WALL)

    # How far has each pixel gone from the empty room's gray towards the block's colour? A young
    # network's dark smudge of the wrong hue counts too. The lower block is left out.
    towards = clips.colours[:, 1, None, :, None, None] - room  # (n, 1, 3, 64, 64)
    towards = towards / towards.square().sum(dim=2, keepdim=True)  # so that all the way is 1

    def block_in(frames: Tensor) -> Tensor:
        share = ((frames - room) * towards).sum(dim=2)  # (n, 2, 64, 64)
        return share.clamp(0, 1) * (lower[:, 0] == 0)

    # The block's height is its mean row. Squaring lets a block outweigh a faint haze.
    block = block_in(frames)
    weights = block.square().sum(dim=3)  # (n, 2, 64 rows)
    row = (weights * torch.arange(PIXELS)).sum(dim=2) / (weights.sum(dim=2) + 1e-9)

    # Long and short falls count alike: the block must go half of its own way. One that really
    # stays would have had the lower block's height to drop.
    lower_height = 2 * clips.boxes[:, 1, 3]
    true_drop = clips.poses[:, 0, 1] - clips.poses[:, -1, 1]
    way = torch.where(_really_falls(clips), true_drop, lower_height)
    fell = row[:, 1] - row[:, 0] > _MIN_DROP * way

    # While held, the block must show where it really is. But so does a haze, or the mean of all
    # pictures. So we take off what shows there in the answer to another scene (`roll` hands each
    # scene its neighbour's), and a predictor that ignores its input scores 0. At the end, the block
    # may be anywhere.
    place = upper[:, 0, 0]  # (n, 64, 64)
    area = place.sum(dim=(1, 2))
    contrast = block - block_in(frames.roll(1, dims=0))
    drawn_held = (contrast[:, 0] * place).sum(dim=(1, 2)) / area
    drawn_last = block[:, 1].sum(dim=(1, 2)) / area
    return _Seen(fell, row[:, 0], drawn_held.mean().item(), drawn_last.mean().item())


def _theory(answer: Results, tolerance: float) -> str | None:
    """The theory that an answer's shares of falls fit, if there is one."""
    falls = answer["falls"]
    fitting = []
    for theory, expects_fall in THEORIES.items():
        spoken_of = [name for name in falls if name in expects_fall or _stages_speak_of(name)]
        errors = [1 - falls[name] if name in expects_fall else falls[name] for name in spoken_of]
        if answer["draws_block"] and max(errors) <= tolerance:
            fitting.append(theory)

    # Two can fit if one is silent on a problem, or that was not asked. Take the one that says more.
    return max(fitting, key=lambda theory: len(THEORIES[theory]), default=None)


def _stages_speak_of(problem: str) -> bool:
    """A stage lists the falls that it expects, so elsewhere it expects the block to stay.

    But that holds only for a problem that some stage lists, and for `resting`, where all agree. A
    problem that you add was never put to the babies, and is reported apart.
    """
    return problem == "resting" or any(problem in THEORIES[stage] for stage in STAGES)


def _truth(questions: dict[str, Clips]) -> dict[str, float]:
    """The share of each problem's blocks that really fall."""
    return {name: _share(_really_falls(questions[name])) for name in PROBLEMS}


def _tipping_point(fell: Tensor) -> float:
    """If the first third of a slide's scenes fall, the tipping point is a third of the way in."""
    return _LEAST_SUPPORT + _share(fell) * (_MOST_SUPPORT - _LEAST_SUPPORT)


def _share(yes: Tensor) -> float:
    return yes.sum().item() / len(yes)


# ==== 11. Learning to see =========================================================================
# A newborn network learns to draw the block and to drop it at the same time, so a stage could hide
# in its fog. `--preset sgd` therefore first learns from stills. It then sees sharply, expects
# everything to stay, and has only physics left to learn, which it does by plain descent.

PRESETS["sgd"] = Config(
    epochs=288,
    train_size=256,
    val_size=64,
    probes=32,
    optimizer="sgd",
    lr=1e-4,
    stills=80,
)


def learn_to_see(model: RSSM, clips: Clips, config: Config, seed: int = 0) -> None:
    """Train on `config.stills` epochs of stills: one random moment of a clip, for all 20 frames."""
    if not config.stills:
        return
    n = len(clips.poses)
    moments = torch.randint(FRAMES, (n,), generator=torch.Generator().manual_seed(seed))
    poses = clips.poses[torch.arange(n), moments]  # (n, 3)
    stills = clips._replace(poses=poses[:, None].expand(n, FRAMES, 3))

    # Seeing is not on trial, so it takes the quick way whatever the config's optimiser.
    epochs = max(config.stills, 3)  # the length of the ramp; a Config takes no fewer
    lessons = replace(config, epochs=epochs, optimizer="muon", schedule="ramp", lr=Config.lr)
    optimizer = make_optimizer(model, lessons)
    for epoch in range(1, config.stills + 1):
        loss = train_epoch(model, optimizer, stills, lessons, seed, epoch)
        print(f"seed {seed}  stills {epoch}/{config.stills}  loss {loss:.0f}\n", end="")


# ==== 12. Verdicts ================================================================================
# The paper reads a steeper slope as an earlier rule. But a slope is not an onset: a rule that comes
# late and costs many nats is steeper than one that comes first and costs few. Nor are epochs
# independent samples, so the p-values flatter. We report that regression as it is, and beside it
# onsets and theories, with the seed as the unit of evidence.
#
#     onset           the first of three epochs in a row at which both accuracies pass
#     control onset   the same, for the control accuracy alone
#     learned         both accuracies pass at the last epoch, and delta KL is positive

PASS = 0.75  # the accuracy that counts as having a rule: halfway from chance to perfect
STREAK = 3  # snapshots in a row, so that a lucky one is no onset
MIN_DELTA_KL = 0.0  # at the last epoch; any other value would depend on an observer's units
MEASURES = {"slope": -1, "onset": 1, "control_onset": 1}  # the sign that makes smaller earlier
_MIN_EPOCHS = 3  # a line through fewer points has no error


def analyse(
    surprise: Any,
    predictions: Sequence[Sequence[Results]] | None = None,
    familiar: Results | None = None,
    config: Config | None = None,
) -> Results:
    """Scores, fits, onsets and verdicts, as plain lists and dictionaries.

    surprise      what `evaluate` returned, by [seed][epoch], with the untrained model at epoch 0;
                  or the same as an array (seeds, epochs, rules, probes, 3 kinds)
    predictions   what `ask` returned, by [seed][epoch]
    familiar      what `evaluate` returned for the `familiarity` observer
    config        the settings, for the record
    """
    table = _checked_table(surprise)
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
    if config is not None:
        results["config"] = asdict(config)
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
    """The paper's regression on the epoch x, with the line's 95% band.

    band = line +- t(n - 2) * stderr(slope) * sqrt(variance x + (x - mean x)^2),
    which is the textbook's band, since the residual variance / n = stderr(slope)^2 * variance x.
    """
    x = np.arange(1, len(y) + 1)
    fit = _regress(y)
    stderr, p = (fit.stderr, fit.pvalue) if np.ptp(y) > 0 else (0.0, 1.0)  # scipy: 0 / 0 if flat

    line = fit.intercept + fit.slope * x
    t = scipy.stats.t.ppf(0.975, len(y) - 2)
    width = t * stderr * np.sqrt(x.var() + (x - x.mean()) ** 2)
    return {
        "slope": fit.slope,
        "intercept": fit.intercept,
        "stderr": stderr,
        "p": p,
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

    def table(read: Callable) -> list[list[Any]]:
        return [[read(answer) for answer in seed] for seed in answers]

    def curves(key: str, name: str) -> list[list[Any]]:
        return table(lambda answer: answer[key][name])

    # Answers may come without the hovering block, and are then judged on the other problems.
    first = answers[0][0]
    _check_tables([*first["falls"], "hovering"])
    questions = make_questions()
    truth = {name: share for name, share in _truth(questions).items() if name in first["falls"]}

    def wrong(answer: Results) -> list[str]:
        errors = {name: abs(answer["falls"][name] - truth[name]) for name in truth}
        return [name for name in errors if errors[name] > TOLERANCE or not answer["draws_block"]]

    theories = table(partial(_theory, tolerance=TOLERANCE))
    draws_block = table(lambda answer: answer["draws_block"])
    predictions = {
        "falls": {name: curves("falls", name) for name in truth},
        "truth": truth,
        "apart": [name for name in truth if not _stages_speak_of(name)],
        "wrong_at_end": [wrong(seed[-1]) for seed in answers],
        "draws_block": draws_block,
        "theory": theories,
        "tipping_points": {name: curves("tipping_points", name) for name in _TIPPING_BLOCKS},
        "true_tipping_points": {
            name: _tipping_point(_really_falls(questions[f"{name} slid"]))
            for name in _TIPPING_BLOCKS
        },
        "verdict": _stages(theories),
    }
    if "draws_gap" in first:
        predictions["draws_gap"] = table(lambda answer: answer["draws_gap"])
    return predictions


def _stages(theories: list[list[str | None]]) -> Results:
    """Which theories did each seed hold, and did they arrive as a baby's do?

    This is generous to the paper: one snapshot counts as a stage, and a relapse is forgiven.
    """
    four_stages = STAGES[1:]  # after "stays"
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


def summarise(results: Results | str | Path) -> str:
    """What `analyse` found, or a results.json holds, as a small table and a few sentences."""
    results = _checked_results(results)
    rules, verdict = results["rules"], results["verdict"]
    seeds = len(verdict["learned"])

    # With one seed there is only the line's own error, which is far less than the seeds' spread.
    lines = ["rule        months    slope      +/-    paper  accuracy  control  onsets"]
    for name, rule in rules.items():
        slope = np.mean(rule["slope"])
        error = rule["intervals"]["slope"][1] - slope if seeds > 1 else rule["stderr"][0] or 0
        paper = f"{PAPER_SLOPES[name]:.3f}" if name in PAPER_SLOPES else "-"
        accuracy = np.mean(rule["accuracy"], axis=0)[-1]
        control = np.mean(rule["control_accuracy"], axis=0)[-1]
        onsets = " ".join("never" if onset is None else str(onset) for onset in rule["onset"])
        lines.append(
            f"{name:10} {rule['months']:7g} {slope:8.3g} {error:8.2g} {paper:>8} "
            f"{accuracy:9.2f} {control:8.2f}  {onsets}"
        )
    if seeds > 1:
        spread = f"Means of {seeds} seeds, and +/- is the 95% interval over seeds."
    else:
        spread = "This is one seed: +/- is its line's standard error, and seeds differ more."
    marks = results.get("thresholds", {"pass": PASS, "streak": STREAK})  # format 1 has none
    sentences = [
        f"{spread} Months is the age at which babies have the rule. Extra surprise at the "
        "impossible video is in nats a video, and a slope is its growth, in nats a video per "
        "epoch; the paper's epochs were longer. Slopes within their +/- of each other may be ties. "
        "Accuracy and control are the shares of test scenes, at the last epoch, in which that "
        "video surprises more than the fall, and more than a block that rightly stays. A rule is "
        f"learned if both end at {marks['pass']} or more. Its onset is the first of "
        f"{marks['streak']} such epochs in a row, so one learned at the very end shows 'never'. "
        "Below, < means 'comes before'."
    ]

    learned = sum(verdict["learned"])
    if learned:
        sentences.append(
            f"{learned} of {seeds} seeds learned every rule. By the paper's measure, steeper is "
            f"earlier: {verdict['slope']['order']}. That is the children's order in "
            f"{verdict['slope']['seeds_in_childrens_order']} of those {learned}. By onsets, "
            f"{verdict['onset']['seeds_in_childrens_order']} of them have the children's order."
        )
    else:
        sentences.append(
            "The paper's measure gives no order: no seed ended with every rule learned."
        )

    if "familiarity" in results:
        times = np.array([-results["familiarity"][name]["delta_kl"] for name in rules])
        matches = _in_childrens_order(times, [rule["months"] for rule in rules.values()])
        sentences.append(
            "An observer that knows no physics, only which pictures are familiar, ranks the rules "
            f"from most surprising to least: {_order(times[None], list(rules))}. That "
            f"{'is' if matches else 'is not'} the children's order."
        )

    if "predictions" in results:
        sentences += _summarise_predictions(results["predictions"], seeds)
    return "\n\n".join(["\n".join(lines), *(textwrap.fill(text, 80) for text in sentences)])


def _summarise_predictions(predictions: Results, seeds: int) -> list[str]:
    def tally(descriptions: list[str]) -> str:
        counts = Counter(descriptions).most_common()
        return "; ".join(f"{text} ({count} of {seeds})" for text, count in counts)

    def at_end(curves: Any) -> str:
        return f"{np.mean(curves, axis=0)[-1]:.0%}"

    stages = predictions["verdict"]
    paths = [" then ".join(path) or "none" for path in stages["first_held"]]
    history = (
        f"Asked what happens next, {stages['seeds_in_childrens_order']} of {seeds} seeds went "
        f"through a baby's four stages in order ({', '.join(STAGES[1:])}). The theories held, for "
        f"one epoch or more, were: {tally(paths)}."
    )
    if "truth" not in predictions:  # results of format 2 end here
        return [history]

    endings = []
    by_seed = (predictions[key] for key in ("theory", "wrong_at_end", "draws_block"))
    for theories, wrong, draws in zip(*by_seed):
        theory = theories[-1] or "between theories"
        ending = f"{theory}, wrong about {', '.join(wrong) or 'nothing'}"
        endings.append(ending if draws[-1] else "no picture of the block")
    end = (
        f"At the end, {predictions['wrong_at_end'].count([])} of {seeds} seeds get all "
        f"{len(predictions['truth'])} problems right. They end at: {tally(endings)}."
    )
    if "draws_gap" in predictions and np.any(predictions["draws_block"], axis=0)[-1]:
        end += (
            f" They expect {at_end(predictions['falls']['hovering'])} of the hovering blocks to "
            f"fall, and draw {at_end(predictions['draws_gap'])} of them in mid-air to begin with."
        )
    if any("middle" in path for path in stages["first_held"]):
        end += (
            " Middle is a shortcut, and no baby's stage: a block falls only if its middle is not "
            "over the lower block, so a hovering one hangs."
        )
    for name in predictions["apart"]:
        end += (
            f" No baby's theory speaks of {name!r}: {at_end(predictions['falls'][name])} of those "
            f"blocks are expected to fall, and {predictions['truth'][name]:.0%} do."
        )
    return [history, end]


def _plain(data: Any) -> Any:
    """The same data as strict JSON wants it: lists for arrays, and None for NaN."""
    text = json.dumps(data, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda _: None)


# ==== 13. Checks: you may skip this ===============================================================


def _check_tables(asked: Any) -> None:
    """Refuse an edit to the tables that would spoil a report, or change a verdict in silence."""
    for name, rule in RULES.items():
        _checked_value(f"rule {name!r}: its months", rule.months, float, (-1e4, 1e4))
        if "/" in name or "\\" in name:
            raise UserError(f"rule {name!r}: its name goes into file names, and can have no slash")

    for theory in (*STAGES, *THEORIES):
        if theory not in THEORIES:
            raise UserError(f"STAGES has {theory!r}, which is not in THEORIES")
        for name in (*THEORIES[theory], "resting"):
            if name not in PROBLEMS:
                raise UserError(f"THEORIES[{theory!r}] needs {name!r}, which is not in PROBLEMS")
    for name in PROBLEMS:
        if name not in asked:
            raise UserError(f"{name!r} was not asked: make the questions after adding a problem")


def _checked_results(results: Any) -> Results:
    """Results as they are, or from the path of a results.json."""
    given = results
    if isinstance(given, str | Path):
        try:
            results = json.loads(Path(given).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {given} as a results.json: {error}") from None
    if not isinstance(results, dict) or "rules" not in results:
        raise UserError(f"need results, or the path of a results.json; got {given!r:.80}")
    return results


def _checked_prediction(predictor: Callable, truth: Array, frames: Any = range(FRAMES)) -> Tensor:
    """These frames of what a predictor makes of a copy of the held ones."""
    held = truth[:, :RELEASE].copy()
    told = _with_only_frames(predictor, frames)
    lengths = [FRAMES] if told is predictor else [FRAMES, len(frames)]

    videos = _checked_video(told(held))
    if len(videos) != len(held) or videos.shape[1] not in lengths:
        raise UserError(
            f"a predictor must return {len(held)} videos of {FRAMES} frames; "
            f"got {len(videos)} of {videos.shape[1]}"
        )
    return videos[:, frames] if videos.shape[1] == FRAMES else videos


def _checked_table(surprise: Any) -> Array:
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

    fits = table.ndim == 5 and table.shape[2::2] == (len(RULES), len(KINDS))
    if not fits or table.size == 0 or table.shape[1] <= _MIN_EPOCHS:
        raise UserError(f"{wanted}; got shape {table.shape}")

    gaps = np.argwhere(~np.isfinite(table))
    if len(gaps):
        seed, epoch, rule, probe, _ = gaps[0]
        where = f"seed index {seed}, epoch {epoch}, rule {list(RULES)[rule]!r}, probe {probe}"
        raise UserError(f"the surprise has NaN or infinity, first at {where}")
    return table


# Appendix: you may skip it ########################################################################

import argparse
import base64
import csv
import io
import os
import re
import sys
import threading
import time
import traceback
import zipfile
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import fields
from datetime import timedelta
from tempfile import TemporaryDirectory, mkdtemp

from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# ==== 14. Run folder ==============================================================================
# A run folder makes the experiment safe to stop. Files appear whole or not at all, a seed has one
# trainer, and whatever is read back is checked. Open only folders that you trust: before version
# 2.10, torch could be made to run code from a file, even with `weights_only`.
#
#     config.json           the settings, and the format's version
#     seed-N/epoch-000.pt   a snapshot an epoch: `model`, `train_loss`, `val_loss`, its `settings`
#                           and a checksum of this file, `code`; 3 MB each, or 55 MB for `paper`
#     seed-N/resume.pt      the optimiser's state, until the seed is finished
#     seed-N/replaced-*/    the snapshots of an earlier training, if the seed had to start again
#     results.json          all the numbers, with curves by [seed][epoch]
#     figures/              the pictures
#     stimuli.npz           `{rule}_{kind}`, each uint8 (probes, 20, 64, 64, 3), for other programs
#     surprise.csv          seed,epoch,rule,pair,expected,violated,control; a pair is a probe
#     unfinished/           a report of part of the run, if results.json has seeds or epochs more
#
# Older folders open as they are, and keep their own scenes. Before format 3 a snapshot had no
# `settings`. Format 2's `cache/` is not read, and may be deleted.

FORMAT = 4
_ADDED = {"recipe": (2, "plain"), "stills": (3, 0), "hovering": (4, 0)}  # format, and value before

# Defaults that have moved: the format in which, the setting, and its values before and since.
_MOVED: list[tuple[int, str, Any, Any]] = [
    (2, "epochs", 20, PRESETS["quick"].epochs),
    (2, "probes", 128, PRESETS["quick"].probes),
    (4, "epochs", 12, PRESETS["quick"].epochs),
    (4, "epochs", 192, PRESETS["sgd"].epochs),
    (4, "stacks", 0.8, Config.stacks),
    (4, "hovering", 0, Config.hovering),
]
_SOURCE = Path(__file__).read_text(encoding="utf-8")  # as it was when imported
_CODE = zlib.crc32(_SOURCE.encode())


class Run:
    """A run folder. Given a config, it is begun, or checked and extended by any new seeds."""

    def __init__(self, out: str | Path, config: Config | None = None) -> None:
        self.out = Path(out).expanduser().absolute()
        if config is not None:
            with _locked(self.out, patience=30):
                self._agree_on(config)
        self._record, self.config = _read_config(self.out / "config.json")
        self.seeds = list(self.config.seeds)  # to work on; narrow it to work on fewer

    def snapshots(self, seed: int) -> list[Path]:
        """Where the seed's snapshots go, from epoch 0."""
        epochs = range(self.config.epochs + 1)
        return [self._folder(seed) / f"epoch-{epoch:03}.pt" for epoch in epochs]

    def model(self, seed: int, epoch: int = -1) -> RSSM:
        """A snapshot as a network on the CPU; by default the last that there is."""
        saved = self._saved(seed)
        if not saved:
            raise UserError(f"seed {seed} of {self.out} has no snapshots: run `train` first")
        wanted = epoch if epoch >= 0 else saved[-1] + 1 + epoch
        if wanted not in saved:
            raise UserError(f"seed {seed} has no epoch {epoch}; it has {saved}")

        model = make_model(self.config, seed, "cpu")
        model.mixed = False
        self._restore(model, seed, wanted)
        return model

    def losses(self, seed: int) -> Array:
        """Training and validation loss (2, epochs so far). Reading them checks every snapshot."""
        epochs = range(max(self._reached(seed), 0) + 1)
        snapshots = (self._snapshot(seed, epoch) for epoch in epochs)
        return np.array([(s["train_loss"], s["val_loss"]) for s in snapshots], dtype=float).T

    def surprise(self) -> dict[int, Array]:
        """surprise.csv by seed: (epochs from 0, rules, probes, 3 kinds), with NaN for no row."""
        table = {seed: self._no_surprise() for seed in self.config.seeds}
        path = self.out / "surprise.csv"
        if not path.exists():
            return table

        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            header, *rows = csv.reader(lines, skipinitialspace=True)
            for cells in filter(any, rows):  # an empty row says nothing
                row = dict(zip(header, map(str.strip, cells), strict=True))
                seed = int(row["seed"])
                if seed in table and row["rule"] in RULES:
                    place = int(row["epoch"]), list(RULES).index(row["rule"]), int(row["pair"])
                    if min(place) < 0 or np.isfinite(table[seed][place]).any():
                        raise ValueError(f"the row {cells} is there twice, or is misnumbered")
                    table[seed][place] = [float(row[kind]) for kind in KINDS]
        except (ValueError, LookupError, csv.Error) as error:
            raise UserError(
                f"cannot read {path} ({error!r:.120}). It must be UTF-8 with its header, decimal "
                "points, and commas between columns (no semicolons or tabs): or delete it, and "
                "run `probe`"
            ) from None
        return table

    def _scenes(self) -> Array:
        """The training scenes. Older formats took them in turn, so there the deck is undone."""
        scenes = training_scenes(self.config)
        if self._record["format"] < 4:
            return scenes[_deck(len(scenes)).argsort().numpy()]
        return scenes

    def _no_surprise(self) -> Array:
        return np.full((self.config.epochs + 1, len(RULES), self.config.probes, len(KINDS)), np.nan)

    def _folder(self, seed: int) -> Path:
        return self.out / f"seed-{seed}"

    def _saved(self, seed: int) -> list[int]:
        """The epochs of which the seed has snapshots."""
        if seed not in self.config.seeds:
            raise UserError(f"{self.out} has no seed {seed}; it has {list(self.config.seeds)}")
        return [epoch for epoch, path in enumerate(self.snapshots(seed)) if path.exists()]

    def _reached(self, seed: int) -> int:
        """The epoch up to which the seed has every snapshot; -1 if it has none."""
        return len(list(itertools.takewhile(Path.exists, self.snapshots(seed)))) - 1

    def _snapshot(self, seed: int, epoch: int) -> Results:
        """What a snapshot holds, if it is this seed's of this run."""
        path = self.snapshots(seed)[epoch]
        snapshot = _load(path, {"model", "train_loss", "val_loss"})
        if "settings" in snapshot or self._record["format"] > 2:
            if _completed(snapshot.get("settings", {}), self._record) != self._settings(seed):
                raise UserError(f"{path} is from another seed or other settings: move it away")
        return snapshot

    def _settings(self, seed: int) -> Results:
        """All that decides how a seed is trained."""
        return asdict(self.config) | {"seeds": seed, "probes": None}

    def _restore(self, model: RSSM, seed: int, epoch: int) -> None:
        weights = self._snapshot(seed, epoch)["model"]
        try:
            model.load_state_dict(weights)
        except RuntimeError:
            raise UserError("the model has been edited since training: use a new --out") from None

    def _agree_on(self, config: Config) -> None:
        """Write the settings, or hold them against the folder's and add any new seeds."""
        path = self.out / "config.json"
        record = {"format": FORMAT, **asdict(config)}
        if path.exists():
            old = Run(self.out)
            try:
                record = old._record | {"seeds": old._seeds_with(config)}
            except UserError:  # other settings, which are welcome if no work would be lost
                if old._is_trained():
                    raise
                old._forget_untrained()
        elif any(self.out.glob("seed-*/epoch-*.pt")):
            raise UserError(f"there are snapshots but no {path}: restore it, or choose a new --out")

        for seed in record["seeds"]:
            self._folder(seed).mkdir(exist_ok=True)
        _write(path, _json(record))

    def _seeds_with(self, config: Config) -> list[int]:
        """The run's seeds with those of a config, which must otherwise be the folder's."""
        # In an old folder, a default that has since moved means what it meant then.
        for format, name, then, now in _MOVED:
            was_default = self._record["format"] < format and getattr(self.config, name) == then
            if was_default and getattr(config, name) == now:
                config = replace(config, **{name: then})
        self._require(asdict(config))

        # A seed belongs to the run for as long as it has a folder.
        kept = [seed for seed in self.config.seeds if self._folder(seed).exists()]
        return sorted({*kept, *config.seeds})

    def _require(self, settings: Results) -> None:
        """Refuse settings that are not the folder's, apart from the seeds."""
        ours = asdict(self.config)
        names = [name for name in settings if name != "seeds" and settings[name] != ours[name]]
        made = ", ".join(f"{_flag(name)} {ours[name]} (not {settings[name]})" for name in names)
        if made:
            raise UserError(f"{self.out} was made with {made}: keep that, or use a new --out")

    def _is_trained(self) -> bool:
        """Is there work to lose? Epoch 0 is none, unless it has learned from stills."""
        snapshots = self.out.glob("seed-*/epoch-*.pt")
        return any(self.config.stills or path.stem != "epoch-000" for path in snapshots)

    def _forget_untrained(self) -> None:
        """Remove what earlier settings left, in a folder that holds no training."""
        for seed in self.seeds:
            with _locked(self._folder(seed)):
                self.snapshots(seed)[0].unlink(missing_ok=True)
        for export in ("stimuli.npz", "surprise.csv"):
            (self.out / export).unlink(missing_ok=True)


def _completed(settings: Results, record: Results) -> Results:
    """Saved settings, with those that were added after the folder's format."""
    added = {name: value for name, (format, value) in _ADDED.items() if record["format"] < format}
    return added | settings


def _read_config(path: Path) -> tuple[Results, Config]:
    if not path.exists():
        raise UserError(f"there is no {path}: run `train` first")
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise UserError(
                f"its format {record['format']} is newer than {FORMAT}; upgrade dev_sgd"
            )
        settings = _completed(record, record)
        return record, Config(**{each.name: settings[each.name] for each in fields(Config)})
    except KeyError as error:
        raise UserError(f"cannot use {path}: it lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot use {path}: {error}") from None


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


def _load(path: Path, keys: set[str]) -> Results:
    """What a .pt file holds, on the CPU."""
    if not path.exists():
        raise UserError(f"there is no {path}: run `train` first")
    content = None
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip() is None:  # torch.load would miss a flipped bit
                content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # damage can show as an error of any class
            if _out_of_memory(error):
                raise
    if content is None:
        raise UserError(f"{path} is damaged: delete it, and run `train` to make it again")
    if not isinstance(content, dict) or not keys <= content.keys():
        raise UserError(f"{path} was not written by dev_sgd: move it away")
    return content


def _out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error)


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


def _take_lock(file: Any) -> bool:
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


# ==== 15. Train, probe, report ====================================================================
# The pieces of `experiment`, with a run folder between them. `train` saves the snapshots, and goes
# on from wherever it was stopped, on one CPU to the very same weights. `probe` and `report` measure
# them afresh each time, and an unfinished run as far as it has come.
#
# More seeds extend a run. To drop one, delete its folder and leave it out of --seeds. Any other
# changed setting is refused once anything has been trained. If a snapshot is damaged, delete it,
# and `train` makes that seed again from the start.

_MOST_THREADS = 8  # more would add memory, and mostly wait for Python's lock
_PATIENCE = 6  # seconds between lines of progress
_OLDER = "dev_sgd.py has changed since training."
_Measured = dict[tuple[int, int], Results]  # by seed and epoch


def train(
    run: Run,
    device: str | None = None,
    float32: bool = False,
    until: int | None = None,
) -> None:
    """Train whichever of the run's seeds are not finished, or only up to the epoch `until`."""
    config = run.config
    last = config.epochs
    if until is not None:
        last = min(_checked_value("--until", until, int, (0, math.inf)), last)
    device = _checked_device(device)

    with ExitStack() as locks:
        jobs, newborn = [], []
        work = 0  # clips
        for seed in run.seeds:
            locks.enter_context(_locked(run._folder(seed)))
            model = make_model(config, seed, device)
            model.mixed &= not float32
            optimizer = make_optimizer(model, config)

            epochs = range(_resume(run, seed, model, optimizer), last + 1)
            if not epochs:
                _say(f"seed {seed} is already trained")
                continue
            _say(f"seed {seed} is being trained on {device}, from epoch {epochs[0]}")
            jobs.append(partial(_train_seed, run, seed, model, optimizer, epochs))
            if epochs[0] <= 1:
                newborn.append(seed)
            for epoch in epochs:
                work += config.val_size + config.train_size * (1 if epoch > 0 else config.stills)

        # Nothing was refused, so any new seeds join the run, if it still has our settings.
        Run(run.out)._require(asdict(config))
        run.config = Run(run.out, replace(config, seeds=tuple(run.seeds))).config
        if not jobs:
            return
        if newborn and (run.out / "surprise.csv").exists():  # its rows were an earlier network's
            _or_warn(_export_surprise, run, newborn, {})

        _say("simulating ...")
        clips = film(run._scenes(), device)
        held_out = film(validation_scenes(config), device)

        # A thread for each seed, however few the cores: the system shares them out, so five
        # seeds on two cores end together.
        jobs = [partial(job, clips, held_out) for job in jobs]
        _in_threads("training", jobs, work, config, device, threads=len(jobs))


def _train_seed(
    run: Run,
    seed: int,
    model: RSSM,
    optimizer: torch.optim.Optimizer,
    epochs: range,
    clips: Clips,
    held_out: Clips,
    watch: Callable,
) -> None:
    config = run.config
    watch(model)
    if epochs[0] <= 1:
        _set_aside(run, seed, first=epochs[0])

    for epoch in epochs:
        loss = None
        if epoch > 0:
            loss = train_epoch(model, optimizer, clips, config, seed, epoch)
        else:
            learn_to_see(model, clips, config, seed)

        val_loss = _validate(model, held_out, config)
        if epoch > 0:
            _checked_loss(val_loss, config, seed, epoch)  # the last step may be the one to diverge

        snapshot = {
            "model": {name: weight.cpu() for name, weight in model.state_dict().items()},
            "train_loss": loss,
            "val_loss": val_loss,
            "settings": run._settings(seed),
            "code": _CODE,
        }
        _save(run.snapshots(seed)[epoch], snapshot)
        resume = run._folder(seed) / "resume.pt"
        if epoch < config.epochs:
            _save(resume, {"epoch": epoch, "state": optimizer.state_dict()["state"]})
        else:
            resume.unlink(missing_ok=True)

        if epoch > 0:
            losses = f"loss {loss:.0f}  validation {val_loss:.0f}"
            _say(f"seed {seed}  epoch {epoch}/{config.epochs}  {losses}")


def validation_scenes(config: Config) -> Array:
    """Scenes of the same mix, which no network learns from."""
    return _everyday_scenes(config.val_size, config, _VALIDATION)


def _validate(model: RSSM, held_out: Clips, config: Config) -> float:
    """The mean loss of the held-out clips, with the same noise every time."""
    device = held_out.poses.device
    rng = torch.Generator(device).manual_seed(0)
    parts = held_out.split(_clips_at_once(config, device))
    with _measuring(model):
        losses = [-elbo(model, draw(part), config, rng) for part in parts]
    return torch.cat(losses).mean().item()


def _resume(run: Run, seed: int, model: RSSM, optimizer: torch.optim.Optimizer) -> int:
    """Put model and optimiser back as the seed left them. Returns the next epoch."""
    for leftover in run._folder(seed).glob(".*.part"):
        leftover.unlink()

    # Reading the snapshots names a damaged or a foreign one now, and not hours later.
    epoch = run._reached(seed)
    codes = {run._snapshot(seed, each).get("code") for each in range(epoch + 1)}

    if epoch < run.config.epochs:
        path = run._folder(seed) / "resume.pt"
        saved: Results = _load(path, {"epoch", "state"}) if path.exists() else {"epoch": 0}
        if 0 < saved["epoch"] <= epoch:
            epoch = saved["epoch"]
            _check_optimizer(optimizer, saved["state"], path)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        elif run.config.stills and epoch >= 0:  # epoch 1 was never finished, or a snapshot is gone
            epoch = 0  # but the stills are done, and the optimiser starts afresh after them
        else:
            return 0
        run._restore(model, seed, epoch)

    if codes != {_CODE}:
        _say(f"seed {seed}: {_OLDER}")
    return epoch + 1


def _check_optimizer(optimizer: torch.optim.Optimizer, states: dict, path: Path) -> None:
    """torch loads the state of other weights without a word, and may then crash."""
    shapes = [weight.shape for group in optimizer.param_groups for weight in group["params"]]
    for i, state in states.items():
        saved = {value.shape for name, value in state.items() if name != "step"}
        if i >= len(shapes) or saved - {shapes[i]}:
            raise UserError(f"the optimiser's weights were edited after {path}: use a new --out")


def _first_line(error: BaseException) -> str:
    """A first line that ends in a colon only announces the cause, so it runs on."""
    return str(error).strip().replace(":\n", ": ").partition("\n")[0]


def _set_aside(run: Run, seed: int, first: int) -> None:
    """Before a seed starts again, move its earlier training away, so that two are never mixed."""
    folder = run._folder(seed)
    (folder / "resume.pt").unlink(missing_ok=True)
    earlier = [path for path in run.snapshots(seed)[first:] if path.exists()]
    if earlier and earlier[-1].stem != "epoch-000":
        attic = Path(mkdtemp(prefix="replaced-", dir=folder))
        for path in earlier:
            path.rename(attic / path.name)
        _say(f"the earlier snapshots are now in {attic}")


def probe(run: Run, device: str | None = None) -> None:
    """Give every snapshot the paper's test, and export surprise.csv and stimuli.npz."""
    stimuli = make_stimuli(run.config.probes)
    _export_surprise(run, run.seeds, _measure(run, stimuli, {}, _checked_device(device)))
    _export_stimuli(run, stimuli)


def report(run: Run, copy_to: str | Path | None = None, device: str | None = None) -> Results:
    """Probe, and write results.json and the figures, in the run folder and perhaps `copy_to`."""
    device = _checked_device(device)
    stimuli = make_stimuli(run.config.probes)
    measured = _measure(run, stimuli, make_questions(), device)
    results = _results(run, measured, stimuli, device)

    _say("drawing the figures ...")
    pictures = _picture_files(results, run, stimuli)
    out = _publish(results, pictures, run.out, "figures")
    if copy_to:
        _publish(results, pictures, Path(copy_to).expanduser(), "")
    _or_warn(_export_surprise, run, run.seeds, measured)
    _or_warn(_export_stimuli, run, stimuli)

    print(f"\nThe figures are in {out / 'figures'}, and all the numbers in results.json.\n")
    print(summarise(results))
    if not results["finished"]:
        print(f"\nUnfinished: this is up to epoch {results['epochs'][-1]} of {run.config.epochs}.")
    if results["left_out"]:
        print(f"\nLeft out, with fewer than {_MIN_EPOCHS} epochs: seeds {results['left_out']}.")
    if results["older_than_code"]:
        print(f"\n{_OLDER}")
    return results


def _measure(run: Run, stimuli: Stimuli, questions: dict[str, Clips], device: str) -> _Measured:
    """Test every snapshot. With no questions, give only the paper's test."""
    run.config = Run(run.out).config  # seeds may have joined since the run was opened
    snapshots = []
    for seed in run.seeds:
        saved = run._saved(seed)
        gap = run._reached(seed) + 1
        if len(saved) > gap:
            missing = run.snapshots(seed)[gap]
            raise UserError(f"{missing} is missing: restore it, or `train` that seed again")
        snapshots += [(seed, epoch) for epoch in saved]
    if not snapshots:
        raise UserError(f"{run.out} has no snapshots: run `train` first")

    def measure(seed: int, epoch: int, watch: Callable) -> Results:
        measured = run._snapshot(seed, epoch) | {"model": None}  # the losses, without the weights
        model = watch(run.model(seed, epoch).to(device))
        measured["scores"] = evaluate(model.surprise, stimuli)
        if questions:
            measured["answers"] = ask(model.predict, questions)
        return measured

    jobs = [partial(measure, seed, epoch) for seed, epoch in snapshots]
    videos = sum(map(len, stimuli.values())) + sum(len(q.poses) for q in questions.values())
    done = _in_threads("probing", jobs, videos * len(jobs), run.config, device)
    return dict(zip(snapshots, done))


def _results(run: Run, measured: _Measured, stimuli: Stimuli, device: str) -> Results:
    """All that goes into results.json: the seeds with enough epochs, as far as all have come."""
    reached = {seed: epoch for seed, epoch in measured if epoch >= _MIN_EPOCHS}  # the last wins
    if not reached:
        raise UserError(f"no seed of {run.out} has {_MIN_EPOCHS} epochs yet: run `train` first")
    last = min(reached.values())

    def table(key: str) -> list[list[Any]]:
        return [[measured[seed, epoch].get(key) for epoch in range(last + 1)] for seed in reached]

    scenes = run._scenes()
    scenes = scenes[_deck(len(scenes))[:_SAMPLE].numpy()]
    sample = film(scenes)

    _say("checking ...")
    with cpu_settings(run.config):
        familiar = evaluate(familiarity(sample), stimuli)
    analysis = analyse(table("scores"), table("answers"), familiar, run.config)

    versions = {module.__name__: module.__version__ for module in (torch, np, scipy, matplotlib)}
    results = {
        "format": FORMAT,
        "versions": {"dev_sgd": __version__, **versions},
        "seeds": list(reached),
        "left_out": [seed for seed in run.seeds if seed not in reached],
        "finished": last == run.config.epochs,
        "older_than_code": set(itertools.chain(*table("code"))) != {_CODE},
        **analysis,
        "train_loss": table("train_loss"),
        "val_loss": table("val_loss"),
    }
    return _plain(results)


def _export_surprise(run: Run, seeds: list[int], measured: _Measured) -> None:
    """Write these seeds' rows of surprise.csv. Any other seeds keep theirs."""
    tables = run.surprise() if set(seeds) != set(run.config.seeds) else {}
    for seed in seeds:
        tables[seed] = run._no_surprise()
    for (seed, epoch), snapshot in measured.items():
        tables[seed][epoch] = [rule["surprise"] for rule in snapshot["scores"].values()]

    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(["seed", "epoch", "rule", "pair", *KINDS])
    for seed, table in tables.items():
        for epoch, rule, pair in np.argwhere(np.isfinite(table[..., 0])).tolist():
            nats = [f"{total:.6f}" for total in table[epoch, rule, pair]]
            rows.writerow([seed, epoch, list(RULES)[rule], pair, *nats])
    _write(run.out / "surprise.csv", text.getvalue().encode())


def _export_stimuli(run: Run, stimuli: Any) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **stimuli)
    _write(run.out / "stimuli.npz", buffer.getvalue())


def _publish(results: Results, pictures: dict[str, bytes], out: Path, subfolder: str) -> Path:
    """Write a report, and return the folder that it went to."""
    earlier: Results = {"seeds": [], "epochs": [], "rules": {}}
    with suppress(UserError):  # there may be none, or it is past reading
        earlier |= _checked_results(out / "results.json")

    # A report of part of the run never replaces one that has a seed or an epoch that it lacks.
    lacks = any(set(earlier[key]) - set(results[key]) for key in ("seeds", "epochs"))
    if lacks and not _is_whole(results):
        out = out / "unfinished"
    else:  # any report there is now out of date; only our own files go
        stale = out / "unfinished"
        for path in (stale / "results.json", *(stale / subfolder / name for name in pictures)):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            (stale / subfolder).rmdir()
            stale.rmdir()

    _write(out / "results.json", _json(results))
    for name, data in pictures.items():
        _or_warn(_write, out / subfolder / name, data)
    for name in set(earlier["rules"]) - set(results["rules"]):  # we drew these too
        (out / subfolder / f"surprise_{name}.png").unlink(missing_ok=True)
    return out


def _is_whole(results: Results) -> bool:
    """Does a report have every seed of its run, to the last epoch?"""
    return results["finished"] and results["seeds"] == results["config"]["seeds"]


def _or_warn(write: Callable, *arguments: Any) -> None:
    """A file that another program holds open should not cost the whole report."""
    try:
        write(*arguments)
    except UserError as error:
        print("warning:", error, file=sys.stderr)


def _in_threads(
    label: str, jobs: list, work: int, config: Config, device: str, threads: int = 0
) -> list[Any]:
    """Do the jobs side by side, and return their results in order.

    Torch computes outside Python's global lock, so threads use every core. Unlike processes, they
    share the clips and cannot outlive the program. A job is given `watch`, to call on its model.
    From then on we can stop it, and we count the clips that the model sees, of `work` in all.
    """
    stop = threading.Event()
    frames_seen = 0

    def at_each_frame(gru: nn.Module, inputs: tuple) -> None:
        nonlocal frames_seen
        frames_seen += len(inputs[0])
        if stop.is_set():
            raise futures.CancelledError

    def watch(model: RSSM) -> RSSM:
        model.gru.register_forward_pre_hook(at_each_frame)
        return model

    def do(job: Callable) -> Any:
        with cpu_settings(config):  # each thread has its own
            return job(watch)

    threads = threads or torch.get_num_threads()  # by default, one for each core
    if device != "cpu" or config.networks != "small":  # one network then keeps the device busy
        threads = 1

    _say(f"{label} ...")
    began = time.monotonic()
    pool = futures.ThreadPoolExecutor(min(threads, _MOST_THREADS))
    with cpu_settings(config), _seeded(0), pool:  # the jobs may move torch's random numbers
        try:
            started = [pool.submit(do, job) for job in jobs]
            while True:
                ended, waiting = futures.wait(started, _PATIENCE, futures.FIRST_EXCEPTION)
                results = [job.result() for job in started if job in ended]  # or raise its error
                if not waiting:
                    return results

                share = frames_seen / (work * FRAMES)
                if share > 0:
                    left = (time.monotonic() - began) * (1 / share - 1)
                    _say(f"{label} ... {share:.0%}, {timedelta(seconds=round(left))} left")
        finally:  # on an error, or Ctrl-C
            stop.set()
            pool.shutdown(cancel_futures=True)


def _say(line: str) -> None:
    """Print in one piece, so that two threads' lines do not run together."""
    print(line + "\n", end="", flush=True)


# ==== 16. Figures =================================================================================
# Plain functions of results. Nothing here uses pyplot, so no display is needed. Wherever a figure
# shows a network, it is the first seed's, and a rule's videos are those of its first probe.

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "black", "#F0E442"]


def plot(
    results: Results | str | Path, run: Run | None = None, models: Sequence[Any] | None = None
) -> dict[str, Figure]:
    """The figures of `analyse`'s, `experiment`'s or `report`'s results, or their path, by name.

    A run adds those with video. So do models, one for each epoch from 0, of any class that has
    `surprise(videos)` and perhaps `predict(held)`.

    Given {label: results, or the path of a results.json}, it returns one figure, "comparison".
    """
    if isinstance(results, dict) and results and not isinstance(results.get("epochs"), list):
        runs = {label: _checked_results(each) for label, each in results.items()}
        return {"comparison": _comparison_figure(runs)}

    results = _checked_results(results)
    figures = {"delta_kl": _delta_kl_figure(results), "accuracy": _accuracy_figure(results)}
    if "val_loss" in results:
        figures["loss"] = _loss_figure(results)
    if "predictions" in results:
        figures["development"] = _development_figure(results)
        figures["tipping_points"] = _tipping_figure(results)

    if models is not None:
        if len(models) != len(results["epochs"]):
            raise UserError(
                f"need {len(results['epochs'])} models, one an epoch; got {len(models)}"
            )
        figures |= _video_figures(results, lambda epoch: models[epoch], make_stimuli(1))
    elif run:
        model_at = partial(run.model, results.get("seeds", run.seeds)[0])
        figures |= _video_figures(results, model_at, make_stimuli(run.config.probes))
    return figures


def show(videos: dict[str, Video], path: str | Path | None = None) -> Figure:
    """Labelled videos as film strips, with every second frame. In a notebook, they play.

    With a path, it also writes them there as a GIF.
    """
    if path and Path(path).suffix.lower() not in (".gif", ""):
        raise UserError(f"`show` writes a GIF, so its path must end in .gif, unlike {path}")

    strips = [(label, video) for label, batch in videos.items() for video in _as_uint8(batch)]
    figure = _Picture(10, 0.2 + 0.8 * len(strips))
    figure.videos = strips
    for row, (label, video) in enumerate(strips):
        every_second = video[1::2] if len(video) > 1 else video
        _strip(figure.add_subplot(len(strips), 1, row + 1), every_second, label)
    if path:
        _write(Path(path).expanduser(), _gif(strips))
    return figure


class _Picture(Figure):
    """A figure that Jupyter can show by itself, and that plays there if it has videos."""

    videos: Sequence[tuple[str, Array]] = ()

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()

    def _repr_html_(self) -> str | None:
        if not self.videos:
            return None
        return f'<img src="data:image/gif;base64,{base64.b64encode(_gif(self.videos)).decode()}">'


def _picture_files(results: Results, run: Run, stimuli: Stimuli) -> dict[str, bytes]:
    """A report's pictures, by file name."""
    model_at = partial(run.model, results["seeds"][0])
    figures: Any = plot(results) | _video_figures(results, model_at, stimuli)
    files = {
        "imagination.gif": _gif(figures.pop("imagination").videos),
        "animation.gif": _gif(figures["rules"].videos, columns=len(RULES)),
    }
    return files | {f"{name}.png": figure._repr_png_() for name, figure in figures.items()}


def _video_figures(results: Results, model_at: Callable, stimuli: Stimuli) -> dict[str, Figure]:
    last = results["epochs"][-1]
    model = model_at(last)
    figures = {"rules": _rules_figure(model, stimuli)}
    for name, colour in _colours(RULES).items():
        figures[f"surprise_{name}"] = _surprise_figure(model, stimuli, name, colour)

    # One lopsided block, as it really goes, and as it is imagined at ages even on a log scale.
    if hasattr(model, "predict"):
        truth = _as_uint8(draw(film(sample_scenes(1, ranges=LOPSIDED))))
        videos: dict[str, Video] = {"what really\nhappens": truth}
        for power in (0.3, 0.5, 0.7, 1):
            epoch = round(last**power)
            videos[f"imagined at\nepoch {epoch}"] = _checked_prediction(
                model_at(epoch).predict, truth
            )
        figures["imagination"] = show(videos)
    return figures


def _development_figure(results: Results) -> Figure:
    """How often each snapshot expects a fall, and which theory that makes."""
    figure: Any = _Picture(8, 8)
    curves, key = figure.subfigures(2, height_ratios=[3, 1])
    top, bottom = curves.subplots(2, sharex=True)

    _falls_panel(top, results, results["epochs"], _problem_key(key, [results]))
    top.set_title("How often it imagines a fall, once it draws the block")
    top.set_ylabel("share of scenes, mean of seeds")

    # Each theory is a step of a staircase, on which each seed has a lane. Rivals stand below it.
    theories = results["predictions"]["theory"]
    rivals = [name for name in results["predictions"]["verdict"]["snapshots"] if name not in STAGES]
    steps = rivals + STAGES
    for lane, seed in zip(np.linspace(-0.4, 0.4, len(theories) + 2)[1:], theories):
        heights = [steps.index(theory) + lane if theory else np.nan for theory in seed]
        bottom.plot(results["epochs"], heights, "k.-", markersize=4, linewidth=1, clip_on=False)
    bottom.set_yticks(range(len(steps)), [f"rival: {name}" for name in rivals] + STAGES)
    bottom.set_title("The theory that fits, if any: a line for each seed")
    bottom.set(ylabel="a baby climbs from stays →", ylim=(-0.5, len(steps) - 0.5))
    bottom.grid(axis="y", alpha=0.4)
    _time_axis(bottom, results["epochs"])
    return figure


def _comparison_figure(runs: dict[str, Results]) -> Figure:
    """A column for each run: delta KL above, and the shares of falls below."""
    figure: Any = _Picture(max(2.6 * len(runs), 8), 7.5)
    curves, key = figure.subfigures(2, height_ratios=[3, 1])
    tops, bottoms = curves.subplots(2, len(runs), squeeze=False, sharex="col")

    # A rule or a problem has one colour, in whichever runs have it.
    rule_colours = _colours(name for results in runs.values() for name in results["rules"])
    problem_colours = _problem_key(key, [each for each in runs.values() if "predictions" in each])

    for top, bottom, (label, results) in zip(tops, bottoms, runs.items()):
        config = results.get("config", {})
        times, unit = np.array(results["epochs"]), "epoch"
        if config:
            times = times * config["train_size"] / 1000
            unit = "clips seen (thousands;\nearly ones stretched)"

        top.set_title(label)
        _seed_curves(top, times, _by_rule(results, "delta_kl"), rule_colours)
        lowest, highest = top.dataLim.intervaly
        if config.get("stills") and 0 < highest < -lowest:  # the first falls are a great shock
            top.set_ylim(-highest, highest)

        _time_axis(bottom, times, unit)
        if "predictions" in results:
            _falls_panel(bottom, results, times, problem_colours)
        else:
            bottom.text(0.5, 0.5, "no predictions", ha="center", transform=bottom.transAxes)

    lines = {line.get_label(): line for top in tops for line in top.lines}
    tops[0].legend(handles=[lines[name] for name in rule_colours], fontsize="small", frameon=False)
    tops[0].set_ylabel("extra surprise if the block\nstays (delta KL, nats)")
    bottoms[0].set_ylabel("share of scenes in which\nit imagines a fall")
    return figure


def _falls_panel(ax: Axes, results: Results, times: Any, colours: dict[str, str]) -> None:
    """The mean over the seeds that draw the block. Gray is the share of gaps that they draw."""
    predictions = results["predictions"]

    def mean(curves: Any) -> Array:
        return np.ma.array(curves, mask=np.logical_not(predictions["draws_block"])).mean(axis=0)

    for name, curves in predictions["falls"].items():
        style = "-" if _should_fall(name, results) else "--"
        ax.plot(times, mean(curves), style, color=colours[name], label=name)
    if "draws_gap" in predictions:
        ax.fill_between(times, mean(predictions["draws_gap"]), color="0.88")
    ax.set_ylim(-0.03, 1.03)


def _problem_key(figure: Any, runs: list[Results]) -> dict[str, str]:
    """The key: each problem, and the age from which babies expect its fall. Returns colours."""
    falls = {name: _should_fall(name, run) for run in runs for name in run["predictions"]["falls"]}
    colours = _colours(falls)
    if not falls:
        return colours

    scenes = [sample_scenes(1, ranges=PROBLEMS.get(name, {}) | {"side": 1}) for name in falls]
    starts = _as_uint8(draw(film(np.concatenate(scenes))))[:, 0]
    for i, name in enumerate(falls):
        ax = figure.add_subplot(1, len(falls), i + 1, xticks=[], yticks=[])
        ax.imshow(starts[i], visible=name in PROBLEMS)
        ax.set_title(name, color=colours[name], weight="bold")
        ages = [RULES[rule].months for rule in RULES if name in THEORIES.get(rule, [])]
        babies = f" (babies:\n{min(ages):g} months)" if ages else ""
        ax.set_xlabel("falls" + babies if falls[name] else "stays (dashed)")
    if "hovering" in falls:
        figure.suptitle("Gray: the share of hovering blocks whose gap it draws", size="medium")
    return colours


def _should_fall(problem: str, results: Results) -> bool:
    truth = results["predictions"].get("truth")  # which results of format 2 lack
    return truth[problem] > 0.5 if truth else problem in THEORIES["shape"]


def _tipping_figure(results: Results) -> Figure:
    figure = _Picture(7.5, 4.2)
    ax = figure.subplots()
    predictions = results["predictions"]
    _seed_curves(ax, results["epochs"], predictions["tipping_points"])
    for point, colour in zip(predictions["true_tipping_points"].values(), _COLOURS):
        ax.axhline(point, color=colour, linestyle="--")
    ax.set_title("Support that a block is thought to need (dashed: the truth; faint: seeds)")
    ax.set(ylabel=f"share of the base ({_LEAST_SUPPORT}: it never falls)", ylim=(0.05, 1))
    ax.legend(loc="upper right", ncols=3)
    _time_axis(ax, results["epochs"])
    return figure


def _delta_kl_figure(results: Results) -> Figure:
    """The paper's Fig. 3: a line through the mean over seeds, and around it the seeds."""
    figure = _Picture(7.5, 4.6)
    ax = figure.subplots()
    epochs = results["epochs"][1:]
    for name, colour in _colours(results["rules"]).items():
        curves = np.array(results["rules"][name]["delta_kl"])[:, 1:]
        fit = _fit(curves.mean(axis=0))
        ax.plot(epochs, curves.T, color=colour, alpha=0.4, linewidth=0.7)
        label = f"{name} (slope {fit['slope']:.3g})"
        ax.plot(epochs, fit["band"].mean(axis=0), color=colour, linewidth=2, label=label)
        ax.fill_between(epochs, *fit["band"], color=colour, alpha=0.25, linewidth=0)
    ax.set(xlabel="epoch", ylabel="extra surprise if the block stays (delta KL, nats)")
    ax.set_title("OLS fits with their 95% bands (thin: each seed)")
    ax.legend()
    return figure


def _accuracy_figure(results: Results) -> Figure:
    figure = _Picture(9, 4.2)
    left, right = figure.subplots(1, 2, sharey=True)
    mark = results.get("thresholds", {}).get("pass", PASS)  # results of format 1 have none
    for ax, key, rival in ((left, "accuracy", "expected"), (right, "control_accuracy", "control")):
        _seed_curves(ax, results["epochs"], _by_rule(results, key))
        ax.axhline(mark, color="black", linestyle="--", label="pass mark")
        ax.axhline(0.5, color="gray", linestyle=":", label="chance")
        ax.set(title=f"Violated surprises more than {rival}", ylim=(-0.02, 1.02))
        _time_axis(ax, results["epochs"])
    left.set_ylabel("share of probes (faint: each seed)")
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _loss_figure(results: Results) -> Figure:
    figure = _Picture(7, 4)
    ax = figure.subplots()
    losses = {"training": results["train_loss"], "validation": results["val_loss"]}
    _seed_curves(ax, results["epochs"], losses)
    ax.set(xlabel="epoch", ylabel="loss per clip (nats; faint: each seed)", yscale="log")
    ax.legend()
    return figure


def _rules_figure(model: Any, stimuli: Stimuli) -> Figure:
    """The paper's Fig. 1A, as each rule's three videos and the surprise at each."""
    videos: dict[str, Video] = {}
    for kind, name in itertools.product(KINDS, RULES):
        video = stimuli[f"{name}_{kind}"][:1]
        surprise = _checked_surprise(model.surprise, video)[0, RELEASE:].sum()
        videos[f"{name}, {kind}\nsurprise: {surprise:.3g}"] = video
    return show(videos)


def _surprise_figure(model: Any, stimuli: Stimuli, name: str, colour: str) -> Figure:
    """The paper's Figs. 2, 4, 5 and 6. Like them, it leaves out the first three frames."""
    first = 3
    videos = np.stack([stimuli[f"{name}_{kind}"][0] for kind in KINDS])
    strips = {"expected": videos[0], "violated": videos[1]}
    if hasattr(model, "predict"):
        strips["imagined"] = _as_uint8(_checked_prediction(model.predict, videos))[1]

    figure = _Picture(10, 4.8)
    top, *rows = figure.subplots(1 + len(strips), height_ratios=[3] + [1] * len(strips))
    surprises = _checked_surprise(model.surprise, videos)
    for surprise, kind, ink in zip(surprises, KINDS, ("black", colour, "silver")):
        top.plot(range(first, FRAMES), surprise[first:], "o-", color=ink, label=kind)
    top.axvline(RELEASE - 0.5, color="gray", linestyle=":", label="the block is let go")
    top.set(title=name, xlabel="frame", ylabel="surprise (nats)")
    top.set(xticks=range(FRAMES), xlim=(first - 0.5, FRAMES - 0.5))
    top.legend(ncols=2)

    for ax, (label, video) in zip(rows, strips.items()):
        _strip(ax, video[first:], label)
    return figure


def _gif(videos: Sequence[tuple[str, Array]], columns: int = 6) -> bytes:
    """Labelled videos, playing side by side."""
    columns = min(columns, len(videos))
    rows = math.ceil(len(videos) / columns)
    figure = _Picture(1.7 * columns, 2.3 * rows)
    for i, (label, video) in enumerate(videos):
        _strip(figure.add_subplot(rows, columns, i + 1, title=label), video[:1], "")
    figure.draw_without_rendering()  # lay it out once, not for every frame
    figure.set_layout_engine(None)

    def play(frame: int) -> Any:
        for ax, (_, video) in zip(figure.axes, videos):
            ax.images[0].set_data(video[min(frame, len(video) - 1)])

    length = max(len(video) for _, video in videos)
    with TemporaryDirectory() as folder:  # an animation can be saved only to a file
        path = Path(folder, "animation.gif")
        FuncAnimation(figure, play, frames=length).save(path, writer="pillow", fps=8, dpi=100)
        return path.read_bytes()


def _colours(names: Any) -> dict[str, str]:
    """A colour for each name, however often it comes."""
    return dict(zip(dict.fromkeys(names), itertools.cycle(_COLOURS)))


def _by_rule(results: Results, key: str) -> Results:
    return {name: rule[key] for name, rule in results["rules"].items()}


def _seed_curves(ax: Axes, times: Any, curves_by_label: Results, colours: Any = None) -> None:
    """For each label, its curves [seed][epoch] faintly, and their mean."""
    colours = colours or _colours(curves_by_label)
    for label in curves_by_label:
        colour = colours[label]
        curves = np.ma.masked_invalid(np.array(curves_by_label[label], dtype=float))
        ax.plot(times, curves.T, color=colour, alpha=0.25, linewidth=0.7)
        ax.plot(times, curves.mean(axis=0), color=colour, linewidth=2, label=label)


def _time_axis(ax: Axes, times: Any, unit: str = "epoch (early ones stretched)") -> None:
    """Most happens early, so the early times get more room."""
    last = times[-1]
    ax.set_xscale("asinh", linear_width=max(last / 10, 4))
    ticks = [2, 5, 10, 20, 40, 80, 200, 500, 1000, 2000, 5000, 20000]
    ticks = [0] + [tick for tick in ticks if tick >= last / 20]
    ax.set_xticks(ticks, list(map(str, ticks)))
    ax.minorticks_off()
    ax.set(xlim=(0, last), xlabel=unit)


def _strip(ax: Axes, frames: Array, label: str) -> None:
    """Frames (T, 64, 64, 3) side by side, each in a white border."""
    border = [(0, 0), (1, 1), (1, 1), (0, 0)]  # a pixel before and after the rows and the columns
    ax.imshow(np.hstack(list(np.pad(frames, border, constant_values=255))))
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.set_ylabel(label, rotation=0, ha="right", va="center")


# ==== 17. Command line ============================================================================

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
    """An error in one line. From Python, `train` and `report` give the whole traceback."""
    cause = _first_line(error)
    if isinstance(error, UserError | OSError):
        return cause
    if isinstance(error, torch.OutOfMemoryError):
        return "the card is out of memory: try a smaller --batch-size, in a new --out"
    if _out_of_memory(error):
        return "out of memory: `train` fewer --seeds at once, or try fewer --probes in a new --out"
    ours = [call for call in traceback.extract_tb(error.__traceback__) if call.filename == __file__]
    return f"{type(error).__name__} in {ours[-1].name}, line {ours[-1].lineno}: {cause}"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        usage=argparse.SUPPRESS,  # so that an error takes one line
        description="Does gradient descent learn physics in the order that babies do?",
        epilog="Limits are (lowest, highest), and defaults [so]. Section 14 lists a run's files.",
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
    comments = dict(re.findall(r"^    (\w+): .* = .*  # (.*)", _SOURCE, re.MULTILINE))
    for setting in fields(Config):  # the help is each one's comment there
        comment = comments.get(setting.name, "").replace("%", "%%")
        text = f"{comment}: {_ALLOWED.get(setting.name, 'any')} [{setting.default}]"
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
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    rank = int(os.environ.get("RANK", 0)) if ranks > 1 else 0
    if ranks > 1 and args.command != "train":
        raise UserError(f"only `train` runs under torchrun; run `{args.command}` without it")
    if ranks > 1 and args.device in (None, "cuda") and torch.cuda.is_available():
        args.device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    _checked_device(args.device)  # before anything is written

    run = _open_run(args)
    if ranks > 1:
        run.seeds = run.seeds[rank::ranks]
        if not run.seeds:
            _say(f"RANK={rank} has nothing to do: WORLD_SIZE={ranks} needs as many --seeds")
            return
        _say(f"RANK={rank} of WORLD_SIZE={ranks} takes the seeds {run.seeds}")

    if args.command == "stimuli":
        _export_stimuli(run, make_stimuli(run.config.probes))
    if args.command == "all":  # a senseless rule or theory is refused before training, not after
        make_stimuli(1)
        _check_tables(PROBLEMS)
    if args.command in ("train", "all"):
        if args.pool and args.pool < run.config.train_size:
            _say(f"--pool {args.pool} is less than an epoch, and is raised to one")
        train(run, args.device, args.float32, args.until)
    if args.command == "probe":
        probe(run, args.device)
    if args.command == "all" and max(map(run._reached, run.seeds)) < _MIN_EPOCHS:
        probe(run, args.device)
        _say(f"A report needs {_MIN_EPOCHS} epochs. Run the command without --until to go on.")
    elif args.command in ("report", "all"):
        results = report(run, device=args.device)
        if args.out is None and _is_whole(results):
            _update_project_figures(run, results)


def _open_run(args: argparse.Namespace) -> Run:
    """`probe` and `report` take their settings from the folder, and the others from a preset."""
    out = (args.out or Path("runs", args.preset)).expanduser()
    flags = {setting.name: getattr(args, setting.name) for setting in fields(Config)}
    flags = {name: value for name, value in flags.items() if value is not None}

    trained = (out / "config.json").exists() and Run(out)._is_trained()
    if args.command in ("train", "all", "stimuli") and not trained:
        run = Run(out, replace(PRESETS[args.preset], **flags))
    else:
        run = Run(out)
    if args.command in ("train", "all"):  # `train` records any new seeds, unless it is refused
        run.seeds = run._seeds_with(replace(PRESETS[args.preset], **flags))
    run._require(flags)

    if args.seeds and args.command != "all":  # `all` adds its seeds to the folder's earlier ones
        run.seeds = list(Config(seeds=args.seeds).seeds)
    return run


def _update_project_figures(run: Run, results: Results) -> None:
    """A run that the README reports is copied to figures/, rounded to four digits."""
    names = {
        PRESETS["default"]: "results.json",
        PRESETS["adam"]: "results_adam.json",
        replace(PRESETS["adam"], stacks=1): "results_stacks.json",
        PRESETS["sgd"]: "results_sgd.json",
    }
    if run.config in names:
        rounded = json.loads(_json(results), parse_float=lambda text: float(f"{float(text):.4g}"))
        _write(Path("figures", names[run.config]), _json(rounded))

    if run.config == PRESETS["default"]:
        for path in (run.out / "figures").glob("[!.]*.*"):
            if path.name != "loss.png":  # which neither the README nor the paper has
                _write(Path("figures", path.name), path.read_bytes())


if __name__ == "__main__":
    sys.exit(main())
