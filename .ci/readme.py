"""Check that the README's tables and numbers are those of the results in figures/.

A table's row must stand whole. A number in the text must stand in the paragraph that has the
key words given here, however that is worded. Whatever the README lacks is printed, ready to paste.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import dev_sgd as d  # noqa: E402

PAPER_ERRORS = {"contact": 0.024, "type": 0.017, "overlap": 0.011, "shape": 0.007}
SCENES = "usual", "other"
AFTER_THE_SHOCK = 10  # the first epoch of the SGD networks' second regression


def read(name: str) -> Any:
    return json.loads((ROOT / "figures" / f"results{name}.json").read_bytes())


def row(label: str, *cells: str) -> str:
    return f"| {label} | {' | '.join(cells)} |"


def count(runs: list[d.Results], key: str, claim: str) -> str:
    return d._count(np.concatenate([d._claims(run[key])[claim] for run in runs]))


def slopes_table(runs: list[d.Results]) -> Iterator[str]:
    """Its cells are those that `summarise` prints."""
    for name, slope in d.PAPER_SLOPES.items():
        found = [d._findings(name, run["rules"][name], d._network_names(run)) for run in runs]
        ours = [f"{rule['slope']}±{rule['+/-']}" for rule in found]
        yield row(f"Slope of {name}", f"{slope:.3f}±{PAPER_ERRORS[name]}", *ours)

    for claim, paper in ((d._SLOPES_IN_ORDER, "1 of 1"), (d._EARLY_FIRST, ""), (d._PASSED, "")):
        yield row(claim.capitalize(), paper, *(count([run], "rules", claim) for run in runs))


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


def after_the_shock(run: d.Results) -> str:
    """How many networks have their slopes in order, if the first epochs are left out?"""
    rules = {}
    for name, rule in run["rules"].items():
        slopes = [d.regress(curve[AFTER_THE_SHOCK - 1 :]).slope for curve in rule["delta_kl"]]
        rules[name] = rule | {"slope": slopes}
    return count([{"rules": rules}], "rules", d._SLOPES_IN_ORDER)


def numbers(runs: dict[str, d.Results]) -> Iterator[tuple[str, str]]:
    """Key words, and a number that their paragraph must have."""
    three = [runs[""], runs["_adam"], runs["_sgd"]]  # which saw blocks in mid-air
    yield "shock", f"epoch {AFTER_THE_SHOCK}"
    yield "shock", after_the_shock(runs["_sgd"])

    for key in ("rules", "other_scenes"):
        for claim in (d._SLOPES_IN_ORDER, d._EARLY_FIRST):
            yield "Counting", count(three, key, claim)

    onsets = runs["_seeing"]["predictions"]["onsets"]["usual"]
    contact, type_of_contact = d._dates(onsets["contact"]), d._dates(onsets["type"])
    yield (
        "exact order",
        d._count((type_of_contact < contact) & (contact < d._dates(onsets["hovering"]))),
    )

    lives = [life for run in runs.values() for life in run["predictions"]["theory"]]
    yield "*stages*", d._count([d._holds_a_stage(life) for life in lives])
    yield "*middle*", d._count(["middle" in life for life in lives])
    yield "planted", d._count([life["theory"][-1] == life["world"] for life in read("_planted")])

    source = (ROOT / "dev_sgd.py").read_text(encoding="utf-8")
    yield "Part I", f"{round(source[: source.index('# Part II')].count(chr(10)), -2):,} lines"


if __name__ == "__main__":
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    runs = {name: read(name) for name in ("", "_adam", "_sgd", "_stacks", "_seeing", "_no_stills")}

    rows = [*slopes_table([*runs.values()][:4]), *leads_table(runs["_seeing"], runs["_no_stills"])]
    missing = [line for line in rows if line not in readme]
    for words, number in numbers(runs):
        paragraphs = [line for line in readme.splitlines() if words in line]
        if not any(re.search(rf"\b{number}\b", paragraph) for paragraph in paragraphs):
            missing.append(f"{number}, in the paragraph that has {words!r}")
    sys.exit("\n".join(["README.md should say:", *missing]) if missing else 0)
