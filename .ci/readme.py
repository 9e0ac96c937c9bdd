"""Check that the README's tables and numbers are those of the results in figures/.

A table's row must stand whole. A number in the text must stand in the paragraph that has the
key words given here, however that is worded. A finding in words must be true of the results.
Whatever the README lacks is printed, ready to paste.
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import dev_sgd as d  # noqa: E402

PAPER_ERRORS = {"contact": 0.024, "type": 0.017, "overlap": 0.011, "shape": 0.007}
SCENES = "usual", "other"
QUESTIONS = d._SLOPES_IN_ORDER, d._EARLY_FIRST, d._ONSETS_IN_ORDER, d._STAGE
FIRST_TABLE = {  # the end of each file's name, and its row's label
    "": "Small, Muon",
    "_adam": "Small, Adam",
    "_sgd": "Small, SGD",
    "_narrow": "Narrow, Muon",
    "_muon_stacks": "Stacks only: small, Muon",
    "_stacks": "Stacks only: small, Adam",
    "_narrow_stacks": "Stacks only: narrow, Muon",
}
STACKS = [name for name in FIRST_TABLE if "stacks" in name]
MAIN = [name for name in FIRST_TABLE if name not in STACKS]
Runs = dict[str, d.Results]


def read(name: str) -> Any:
    return json.loads((ROOT / "figures" / f"results{name}.json").read_bytes())


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def pooled(runs: Runs, names: list[str], scenes: str) -> dict[str, np.ndarray]:
    """The verdicts that the summary counts, for all the networks of these runs."""
    each = [d._verdicts(runs[name], scenes) for name in names]
    return {question: np.concatenate([run[question] for run in each]) for question in each[0]}


def columns(runs: Runs) -> list[dict[str, np.ndarray]]:
    """Those of the opening table."""
    return [pooled(runs, MAIN, "usual"), pooled(runs, MAIN, "other"), pooled(runs, STACKS, "usual")]


def opening_table(runs: Runs) -> Iterator[str]:
    for question in QUESTIONS:
        cells = (d._count(each[question]) if question in each else "" for each in columns(runs))
        yield row(question, *cells)


def slopes(run: d.Results, key: str, first: int = 1, last: int | None = None) -> np.ndarray:
    """By [rule][seed], in the babies' order, fitted to the epochs from `first` to `last`."""
    epochs = np.arange(first, (last or run["epochs"][-1]) + 1)
    curves = [np.array(run[key][name]["delta_kl"])[:, epochs] for name in d.RULES]
    return np.array([np.polyfit(epochs, each.T, deg=1)[0] for each in curves])


def early_are_steeper(run: d.Results, last: int | None = None) -> str:
    found = slopes(run, "other_scenes", last=last)
    return d._count(found[:2].min(axis=0) > found[2:].max(axis=0))


def passes_only_the_early_rules(run: d.Results) -> Iterator[bool]:
    """By seed, in the test of surprise, for three epochs in a row."""
    rules = [run["rules"][name] for name in d.RULES]
    passed = np.array([np.minimum(r["accuracy"], r["control_accuracy"]) >= d.PASS for r in rules])
    for curve in passed[:2].all(axis=0) & ~passed[2:].any(axis=0):
        yield d._onset(curve) is not None


def slopes_table(runs: Runs) -> Iterator[str]:
    """Its cells are those that `summarise` prints."""
    theirs = (f"{slope:.3f}±{PAPER_ERRORS[name]}" for name, slope in d.PAPER_SLOPES.items())
    yield row("The paper", *theirs, "1/1")

    for file, label in FIRST_TABLE.items():
        run = runs[file]
        found = [d._findings(name, run["rules"][name], d._network_names(run)) for name in d.RULES]
        ours = [f"{rule['slope']}±{rule['+/-']}" for rule in found]
        in_order = d._count(d._verdicts(run, "usual")[d._SLOPES_IN_ORDER]).replace(" of ", "/")
        yield row(f"[{label}](figures/results{file}.json)", *ours, in_order)


def leads_table(stills: d.Results, none: d.Results) -> Iterator[str]:
    assert stills["config"] | {"stills": 0} == none["config"]  # so they pair up by seed
    for scenes in SCENES:
        after, without = (run["predictions"]["lead"][scenes] for run in (stills, none))
        gain = np.subtract(after, without)
        lists = (", ".join(map(str, leads)) for leads in (after, without))
        yield row(f"{scenes.title()} scenes", *lists, f"{gain.mean():.1f}±{d._margin(gain):.1f}")

        for run in (stills, none):
            onsets = run["predictions"]["onsets"][scenes]
            message = "say beside the leads that one involves a fall that is never dated"
            assert all(None not in onsets[name] for name in d.RULES), message


def fall_dates(run: d.Results, name: str) -> np.ndarray:
    return d._dates(run["predictions"]["onsets"]["usual"][name])


def stages_without_hovering(run: d.Results) -> Iterator[bool]:
    """By seed: does it hold a stage, if no theory is asked about the hovering block?"""
    theories = {name: set(falls) - {"hovering"} for name, falls in d.THEORIES.items()}
    falls = run["predictions"]["falls"]
    for seed, drawn in enumerate(run["predictions"]["draws_block"]):
        answers = [{name: falls[name][seed][epoch] for name in falls} for epoch in run["epochs"]]
        with mock.patch.object(d, "THEORIES", theories):
            held = [d._theory(answer) if yes else None for answer, yes in zip(answers, drawn)]
        yield d._holds_a_stage(held)


def findings(runs: Runs) -> Iterator[tuple[str, Any]]:
    """What the README says in words, and whether it is so."""
    usual, *elsewhere = columns(runs)
    yield "most repeat the paper's result", usual[d._SLOPES_IN_ORDER].mean() > 0.5
    for each in elsewhere:
        yield "the slopes lost the babies' order", not each[d._SLOPES_IN_ORDER].any()

    for run in (runs[name] for name in STACKS):
        falls, rule = d._imagined(run["predictions"], "type"), run["rules"]["type"]
        yield "they imagine the fall of type", (falls[:, -1] >= d.PASS).all()
        yield "they pass its control", (np.array(rule["control_accuracy"])[:, -1] >= d.PASS).all()
        accuracy = np.array(rule["accuracy"])[:, -1].mean()
        yield "the drop surprises about as much as the violation", abs(accuracy - 0.5) < 0.15
    early_first = [name for name in STACKS if pooled(runs, [name], "usual")[d._EARLY_FIRST].any()]
    yield "those with early onsets first are small Muon ones", early_first == ["_muon_stacks"]

    contact, type_of_contact, *_ = slopes(runs["_narrow"], "other_scenes").mean(axis=1)
    yield "contact and type are about level", abs(contact / type_of_contact - 1) < 0.1

    type_of_contact, contact = (fall_dates(runs["_seeing"], name) for name in ("type", "contact"))
    yield "type comes before contact", (type_of_contact < contact).all()

    dates = {name: [fall_dates(run, name) for run in runs.values()] for name in d.RULES}
    hovering = np.concatenate([fall_dates(run, "hovering") for run in runs.values()])
    rest = np.max([np.concatenate(dates[name]) for name in d.RULES], axis=0)
    predictions = [run["predictions"] for run in runs.values()]
    curves = [
        c for each in predictions for c in np.multiply(each["draws_gap"], each["draws_block"])
    ]
    gap = d._dates([d._onset(curve) for curve in curves])
    dated = np.isfinite(hovering)
    yield "hovering usually comes last", np.mean((hovering > rest)[dated]) > 0.5
    yield "about when the gap is drawn", np.median(abs(hovering[dated] / gap[dated] - 1)) < 0.15
    yield "some reach neither", (~dated & np.isinf(gap)).any()


def numbers(runs: Runs) -> Iterator[tuple[str, str]]:
    """Key words, and a number that their paragraph must have."""
    yield "first two columns", f"same {len(pooled(runs, MAIN, 'usual')[d._PASSED])} networks"
    yield "By chance", f"in {math.factorial(len(d.RULES))}"
    passes_type = [runs[name]["rules"]["type"]["learned"] for name in STACKS]
    yield "passing type", d._count(np.concatenate(passes_type))
    in_order = (np.diff(slopes(runs["_sgd"], "rules", first=10), axis=0) < 0).all(axis=0)
    yield "shock of motion", f"epoch 10, {d._count(in_order)}"

    yield "early slopes", f"{early_are_steeper(runs['_narrow'])} narrow"
    yield "early slopes", f"{early_are_steeper(runs[''], last=36)} small Muon.*epoch 36"
    yield "early slopes", f"{early_are_steeper(runs[''], last=60)} at epoch 60"

    narrow, paper = d.Config(**runs["_narrow"]["config"]), d.PRESETS["paper"]
    seen = narrow.epochs * narrow.train_size
    assert round(paper.epochs * paper.train_size / seen, -2) == 1000
    yield "quarter of their width", f"{seen:,} clips, a thousandth"

    early = [fall_dates(runs["_seeing"], name) for name in ("contact", "type", "hovering")]
    late = [fall_dates(runs["_seeing"], name) for name in ("overlap", "shape")]
    yield "hovering counts as", d._count(np.min(late, axis=0) > np.max(early, axis=0))

    without_hovering = [yes for run in runs.values() for yes in stages_without_hovering(run)]
    only_early = [yes for run in runs.values() for yes in passes_only_the_early_rules(run)]
    yield "baby's stage", f"falls, {d._count(pooled(runs, list(runs), 'usual')[d._STAGE])}"
    yield "baby's stage", f"falls, {d._count(without_hovering)}"
    yield "baby's stage", f"surprise, {d._count(only_early)}"
    yield "planted", d._count([each["theory"][-1] == each["world"] for each in read("_planted")])

    config = d.Config()
    adam, sgd = (d.make_optimizer(d.RSSM(config), d.PRESETS[name]) for name in ("adam", "sgd"))
    yield "betas", "{}, {}".format(*adam.defaults["betas"])
    yield "betas", f"momentum {sgd.defaults['momentum']}"
    yield "clips gradients", f"{d.MAX_GRADIENT:g}"
    yield "clips gradients", f"{config.free_nats:g} free nat"
    yield "patches", f"{d.PATCHES} four-sided"
    yield "every pixel", f"every {config.pixel_stride}"
    yield "variance", f"variance of {config.pixel_variance:g}"

    source = (ROOT / "dev_sgd.py").read_text(encoding="utf-8")
    yield "Part I", f"{round(source[: source.index('# Part II')].count(chr(10)), -2):,} lines"


if __name__ == "__main__":
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    runs = {name: read(name) for name in (*FIRST_TABLE, "_seeing", "_no_stills")}

    rows = [*opening_table(runs), *slopes_table(runs)]
    rows += leads_table(runs["_seeing"], runs["_no_stills"])
    missing = [line for line in rows if line not in readme]
    missing += [f"no longer that {words}" for words, is_so in findings(runs) if not is_so]
    for words, number in numbers(runs):
        paragraphs = [line for line in readme.splitlines() if words in line]
        if not any(re.search(rf"\b{number}\b", paragraph) for paragraph in paragraphs):
            missing.append(f"{number}, in the paragraph that has {words!r}")
    sys.exit("\n".join(["README.md should say:", *missing]) if missing else 0)
