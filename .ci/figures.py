"""Make figures/ again. Run by hand from the project's root:

    python .ci/figures.py [default] [adam] [stacks] [sgd] [planted] [seeing]
                          [plots] [comparison] [falls] [scenes]

With no argument it does them all, which takes most of a day on two cores. A stopped run goes on
from runs/. The networks of `planted` and `seeing` leave their results there as they finish: delete
those two folders after an edit. Those of the second line train nothing: they take seconds, and draw
from the results that are in figures/.

results_seeing_repeat.json is what `seeing` writes on a second machine, under a new name.
"""

import json
import multiprocessing
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

sys.path.insert(0, ".")
import dev_sgd as d  # noqa: E402

RUNS = {  # name: file in figures/, title, command line
    "default": ("results.json", "Muon", "all"),
    "adam": ("results_adam.json", "Adam", "all --preset adam"),
    "sgd": ("results_sgd.json", "SGD, after stills", "all --preset sgd"),
    "stacks": ("results_stacks.json", "Adam, stacks only", "all --preset adam --stacks 1"),
}
PLANTED = [(world, seed) for world in ("contact", "type", "overlap") for seed in range(3)]
SEEING = [(stills, seed) for seed in range(5, 10) for stills in (True, False)]
REASONS = {
    "contact": "it touches nothing",
    "type": "it touches only a side",
    "overlap": "too little of it is supported",
    "shape": "its weight is past the edge",
}


def publish(name: str, content: Any) -> None:
    """Write numbers into figures/, to four digits."""
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.4g}"))
    Path("figures", name).write_text(json.dumps(rounded, separators=(",", ":")) + "\n")


def run(name: str) -> None:
    file, _, command = RUNS[name]
    out = Path("runs", name)
    if d.main([*command.split(), "--out", str(out)]):
        sys.exit(f"{command} failed")
    publish(file, json.loads((out / "results.json").read_bytes()))
    if name == "default":
        for picture in out.glob("figures/[!.]*"):
            shutil.copy(picture, "figures")


def from_the_readme(pattern: str) -> dict[str, Any]:
    """The names that this stretch of an exercise defines, when it is run as it is printed."""
    notebook = dict(vars(d))
    exec(
        re.findall(pattern, Path("README.md").read_text(encoding="utf-8"), re.S | re.M)[0], notebook
    )
    return notebook


def train_in_a_planted_world(world: str, seed: int) -> d.Results:
    """The README's exercise as it is printed there, under the default preset."""
    path = Path("runs", "planted", f"{world}-{seed}.json")
    if not path.exists():
        notebook = from_the_readme(r"^def plant.*?return clips$")
        config = replace(d.PRESETS["default"], seeds=(seed,), probes=1)  # probes change no training
        clips = notebook["plant"](world, d.training_scenes(config))
        d._write(path, d._json(d.experiment(config, clips=clips)))

    results = json.loads(path.read_bytes())
    (theory,) = results["predictions"]["theory"]
    falls = {problem: curve for problem, (curve,) in results["predictions"]["falls"].items()}
    version = results["version"]
    return {"version": version, "world": world, "seed": seed, "theory": theory, "falls": falls}


def train_with_or_without_stills(stills: bool, seed: int) -> d.Results:
    """The README's exercise "Let it see first", as it is printed there."""
    path = Path("runs", "seeing", f"{'stills' if stills else 'none'}-{seed}.json")
    if not path.exists():
        notebook = from_the_readme(r"^def imagined_falls.*?^steady = .*?$")
        config = replace(notebook["steady"], seeds=(seed,))
        if not stills:
            config = replace(config, stills=0)

        row = {"version": d.__version__, "config": asdict(config)}
        for scenes, life in notebook["imagined_falls"](config, seed).items():
            falls = {name: [answer["falls"][name] for answer in life] for name in d.PROBLEMS}
            keys = "draws_block", "draws_gap", "theory"
            row[scenes] = {"falls": falls} | {key: [each[key] for each in life] for key in keys}
        d._write(path, d._json(row))
    return json.loads(path.read_bytes())


def train_all(name: str, train: Callable[..., d.Results], cases: list[tuple]) -> None:
    """A process for each core."""
    Path("runs", name).mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool() as pool:
        publish(f"results_{name}.json", pool.starmap(train, cases, chunksize=1))


def planted() -> None:
    train_all("planted", train_in_a_planted_world, PLANTED)


def seeing() -> None:
    train_all("seeing", train_with_or_without_stills, SEEING)


@d._our_style()
def plots() -> None:
    """Those of the default run's figures that need no network."""
    for name, figure in d.plot(json.loads(Path("figures/results.json").read_bytes())).items():
        figure.savefig(f"figures/{name}.png")


@d._our_style()
def comparison() -> None:
    """The seven problems, and under them a column for each run: delta KL, and imagined falls."""
    figure: Any = plt.figure(figsize=(10.5, 8))
    key, curves = figure.subfigures(2, height_ratios=[1, 2.7])
    tops, bottoms = curves.subplots(2, len(RUNS), sharex="col")

    for top, bottom, (file, title, _) in zip(tops, bottoms, RUNS.values()):
        results = json.loads(Path("figures", file).read_bytes())
        thousands = np.array(results["epochs"]) * results["config"]["train_size"] / 1000
        top.set_title(title)
        surprise_panel(top, thousands, results)
        falls_panel(bottom, thousands, results["predictions"])

        ticks = [0, 5, 10, 20, 40, 80]
        bottom.set_xscale("asinh", linear_width=thousands[-1] / 10)  # most happens early
        bottom.set_xticks(ticks, map(str, ticks))
        bottom.minorticks_off()
        bottom.set(xlim=(0, thousands[-1]), xlabel="clips seen (thousands;\nearly ones stretched)")

    problem_key(key, results["predictions"]["truth"])
    tops[0].legend(fontsize="small", frameon=False)
    tops[0].set_ylabel("extra surprise if the block\nstays (delta KL, nats)")
    bottoms[0].set_ylabel("share of scenes in which\nit imagines a fall")
    curves.supxlabel(
        "Faint: single seeds. Gray: hovering blocks whose gap is drawn.", size="medium"
    )
    figure.savefig("figures/comparison.png", dpi=120)


def surprise_panel(ax: Any, times: d.Array, results: d.Results) -> None:
    for (name, rule), colour in zip(results["rules"].items(), d._COLOURS):
        curves = np.array(rule["delta_kl"])
        ax.plot(times, curves.T, color=colour, alpha=0.25, linewidth=0.7)
        ax.plot(times, curves.mean(axis=0), color=colour, linewidth=2, label=name)

    if results["config"]["stills"]:  # the first falls are so great a shock that they hide the rest
        highest = ax.dataLim.ymax
        ax.set_ylim(-highest, highest)


def falls_panel(ax: Any, times: d.Array, predictions: d.Results) -> None:
    def mean(curves: Any) -> d.Array:
        """Over the seeds that draw the block."""
        return np.ma.array(curves, mask=np.logical_not(predictions["draws_block"])).mean(axis=0)

    for (name, curves), colour in zip(predictions["falls"].items(), d._COLOURS):
        ax.plot(times, mean(curves), "-" if predictions["truth"][name] else "--", color=colour)
    ax.fill_between(times, mean(predictions["draws_gap"]), color="0.88")
    ax.set_ylim(-0.03, 1.03)


def problem_key(figure: Any, truth: dict[str, float]) -> None:
    """A scene of each problem, and the age from which babies expect its fall."""
    for ax, name, colour in zip(figure.subplots(1, len(truth)), truth, d._COLOURS):
        scene = d.sample_scenes(1, ranges=d.PROBLEMS[name] | {"side": 1})
        d._strip(ax, d.draw(d.film(scene))[0, :1], "")
        ax.set_title(name, color=colour, weight="bold")
        ages = [rule.months for stage, rule in d.RULES.items() if name in d.THEORIES[stage]]
        ax.set_xlabel(f"falls (babies:\n{min(ages):g} months)" if truth[name] else "stays (dashed)")


@d._our_style()
def falls() -> None:
    """The falls that the networks of `seeing` imagine, with and without stills."""
    lives = json.loads(Path("figures/results_seeing.json").read_bytes())
    figure, rows = plt.subplots(2, 2, sharex=True, sharey=True, figsize=(10.5, 6))
    for axes, scenes in zip(rows, ("usual", "other")):
        for ax, stills in zip(axes, (True, False)):
            arm = [life[scenes] for life in lives if bool(life["config"]["stills"]) == stills]
            seeing_panel(ax, arm)
            ax.set_title(f"{'After' if stills else 'Without'} stills: {scenes} scenes")
        axes[0].set_ylabel("share of scenes in which\nit imagines a fall")

    for ax in rows[-1]:
        ax.set_xlabel("epoch of moving clips")
    title = f"Means of {len(arm)} networks.\nOne that draws no\nblock counts as 0.\n"
    handles, labels = rows[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", title=title, frameon=False)
    figure.savefig("figures/seeing.png")


def seeing_panel(ax: Any, arm: list[d.Results]) -> None:
    drawn = np.array([life["draws_block"] for life in arm])
    for name, colour in zip(d.PROBLEMS, d._COLOURS):
        shares = np.mean(drawn * [life["falls"][name] for life in arm], axis=0)
        if name in d.THEORIES["shape"]:
            ax.plot(shares, color=colour, label=name)
        else:
            label = f"{name} (false alarm)"
            ax.plot(shares, "--", color=colour, alpha=0.5, linewidth=1, zorder=1, label=label)
    ax.fill_between(range(len(shares)), 1 - drawn.mean(axis=0), color="0.9", label="no block drawn")
    ax.axhline(d.PASS, color="gray", linestyle=":", linewidth=1, label="pass mark")
    ax.set(xlim=(0, len(shares) - 1), ylim=(-0.03, 1.03))


@d._our_style()
def scenes() -> None:
    """For the README's first screen: a probe of each rule, with where its block goes."""
    figure, axes = plt.subplots(1, len(d.RULES), figsize=(10, 2.9))
    for ax, (name, rule) in zip(axes, d.RULES.items()):
        plain = {"side": 1, "l_shaped": -1, "roll": 0, "hue": 0.58, "hue_step": 0.47}
        clip = d.film(d.sample_scenes(1, ranges=plain | rule.test))
        video = d.draw(clip)[0]
        d._strip(ax, video[:1].lerp(video[-1:], 0.2), "")

        # The path of its centre of mass, in the picture's rows and columns.
        x, y, _ = clip.poses[0].T.numpy()
        ax.plot(d.PIXELS / 2 + 0.5 + x, d.PIXELS / 2 + 0.5 - y, "k.", markersize=3)
        ax.set(xlim=(4, 52), ylim=(62, 18), xlabel=REASONS[name])
        ax.set_title(f"{name}: {rule.months} months", weight="bold")
    figure.savefig("figures/scenes.png")


if __name__ == "__main__":
    others = {job.__name__: job for job in (planted, seeing, plots, comparison, falls, scenes)}
    if not set(sys.argv[1:]) <= {*RUNS, *others}:
        sys.exit(__doc__)
    for name in sys.argv[1:] or [*RUNS, *others]:
        if name in RUNS:
            run(name)
        else:
            others[name]()
