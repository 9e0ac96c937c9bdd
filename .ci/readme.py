"""Check that the README's tables and numbers are those of the results in figures/.

A table's row must stand whole. A number in the text must stand in the paragraph that has the
key words given here, however that is worded. A finding in words must be true of the results.
Whatever the README lacks is printed, ready to paste.
"""

import json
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
FIRST_TABLE = {  # the end of each file's name, and its row's label
    "": "Small, Muon",
    "_adam": "Small, Adam",
    "_sgd": "Small, SGD",
    "_narrow": "Narrow, Muon",
    "_muon_stacks": "Stacks only: small, Muon",
    "_stacks": "Stacks only: small, Adam",
    "_narrow_stacks": "Stacks only: narrow, Muon",
}
Runs = dict[str, d.Results]


def read(name: str) -> Any:
    return json.loads((ROOT / "figures" / f"results{name}.json").read_bytes())


def row(label: str, *cells: str) -> str:
    """A count is written as a fraction, to keep the table narrow."""
    return f"| {label} | {' | '.join(cells).replace(' of ', '/')} |"


def count(runs: list[d.Results], key: str, claim: str) -> str:
    return d._count(np.concatenate([d._verdicts(run, "other")[claim] for run in runs]))


def slopes(run: d.Results, key: str = "rules") -> np.ndarray:
    """By [rule][seed], in the babies' order."""
    return np.array([run[key][name]["slope"] for name in d.RULES])


def early_are_steeper(run: d.Results, key: str) -> np.ndarray:
    return slopes(run, key)[:2].min(axis=0) > slopes(run, key)[2:].max(axis=0)


def slopes_table(runs: Runs) -> Iterator[str]:
    """Its cells are those that `summarise` prints."""
    theirs = (f"{slope:.3f}±{PAPER_ERRORS[name]}" for name, slope in d.PAPER_SLOPES.items())
    yield row("The paper", *theirs, "1 of 1")

    for file, label in FIRST_TABLE.items():
        run = runs[file]
        found = [d._findings(name, run["rules"][name], d._network_names(run)) for name in d.RULES]
        ours = [f"{rule['slope']}±{rule['+/-']}" for rule in found]
        counts = [
            d._count(d._verdicts(run, "usual")[q])
            for q in (d._SLOPES_IN_ORDER, d._EARLY_FIRST, d._PASSED)
        ]
        yield row(f"[{label}](figures/results{file}.json)", *ours, *counts)


def scenes_table(runs: Runs) -> Iterator[str]:
    groups = {"Small": [runs[""], runs["_adam"], runs["_sgd"]], "Narrow": [runs["_narrow"]]}
    for label, group in groups.items():
        key = "other_scenes"
        steeper = d._count(np.concatenate([early_are_steeper(run, key) for run in group]))
        in_order, first = (count(group, key, c) for c in (d._SLOPES_IN_ORDER, d._EARLY_FIRST))
        yield row(label, in_order, steeper, first)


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
    return d._dates([d._onset(curve) for curve in d._imagined(run["predictions"], name)])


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
    stacks = [runs[name] for name in FIRST_TABLE if "stacks" in name]
    steepest = np.concatenate([slopes(run).argmax(axis=0) for run in stacks])
    yield "contact usually has the steepest slope", np.mean(steepest == 0) > 0.5
    yield "none passes type", not np.any([run["rules"]["type"]["learned"] for run in stacks])
    yield "some pass type early", None not in runs["_muon_stacks"]["rules"]["type"]["onset"]

    others = [run for run in runs.values() if "other_scenes" in run]
    yield (
        "none keeps the order",
        not np.any([d._verdicts(o, "other")[d._SLOPES_IN_ORDER] for o in others]),
    )

    type_of_contact, contact = (fall_dates(runs["_seeing"], name) for name in ("type", "contact"))
    yield "type comes before contact", (type_of_contact < contact).all()

    dates = {name: [fall_dates(run, name) for run in runs.values()] for name in d.PROBLEMS}
    hovering = np.concatenate(dates["hovering"])
    rest = np.max([np.concatenate(dates[name]) for name in d.RULES], axis=0)
    curves = [curve for run in runs.values() for curve in run["predictions"]["draws_gap"]]
    gap = d._dates([d._onset(curve) for curve in curves])
    dated = np.isfinite(hovering)
    yield "hovering usually comes last", np.mean((hovering > rest)[dated]) > 0.5
    yield "about when the gap is drawn", np.median(abs(hovering[dated] / gap[dated] - 1)) < 0.15
    yield "some reach neither", (~dated & np.isinf(gap)).any()


def numbers(runs: Runs) -> Iterator[tuple[str, str]]:
    """Key words, and a number that their paragraph must have."""
    narrow, paper = d.Config(**runs["_narrow"]["config"]), d.PRESETS["paper"]
    assert len(d.training_scenes(narrow)) == narrow.epochs * narrow.train_size
    yield "quarter of their width", f"{narrow.epochs * narrow.train_size:,} clips once"
    yield "quarter of their width", f"{paper.train_size:,} clips {paper.epochs} times"

    early = [fall_dates(runs["_seeing"], name) for name in ("contact", "type", "hovering")]
    late = [fall_dates(runs["_seeing"], name) for name in ("overlap", "shape")]
    yield "hovering counts as", d._count(np.min(late, axis=0) > np.max(early, axis=0))

    theories = [each for run in runs.values() for each in run["predictions"]["theory"]]
    yield "*stages*", d._count([d._holds_a_stage(each) for each in theories])
    yield "*stages*", d._count([y for run in runs.values() for y in stages_without_hovering(run)])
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

    rows = [*slopes_table(runs), *scenes_table(runs)]
    rows += leads_table(runs["_seeing"], runs["_no_stills"])
    missing = [line for line in rows if line not in readme]
    missing += [f"no longer that {words}" for words, is_so in findings(runs) if not is_so]
    for words, number in numbers(runs):
        paragraphs = [line for line in readme.splitlines() if words in line]
        if not any(re.search(rf"\b{number}\b", paragraph) for paragraph in paragraphs):
            missing.append(f"{number}, in the paragraph that has {words!r}")
    sys.exit("\n".join(["README.md should say:", *missing]) if missing else 0)
