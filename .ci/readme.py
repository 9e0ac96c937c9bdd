"""Check that the README's tables and counts are those of the results in figures/.

The tables quote what `summarise` prints. Any line that the README lacks is printed, ready to paste.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import dev_sgd as d  # noqa: E402

STAGES = ("contact", "type", "overlap")  # the theories of a baby who has some of the rules
PAPER = {
    "slope of contact": "0.390±0.024",
    "slope of type": "0.261±0.017",
    "slope of overlap": "0.170±0.011",
    "slope of shape": "0.059±0.007",
    "lead of the two early rules": "2.8",
    "slopes in the babies' order": "1 of 1",
}


def read(name: str) -> Any:
    return json.loads((ROOT / "figures" / f"results{name}.json").read_bytes())


def table(runs: list[d.Results], key: str, with_paper: bool) -> Iterator[str]:
    columns = [d._findings(run[key]) for run in runs]
    for label in columns[0]:
        if not label.startswith("onset of"):
            cells = [PAPER.get(label, "")] if with_paper else []
            for column in columns:
                cell = column[label].replace(" +/- ", "±")
                cells.append(cell.removesuffix(" networks").removesuffix(" times as steep"))
            yield f"| {label.capitalize()} | {' | '.join(cells)} |"


def in_order(runs: list[d.Results], key: str) -> int:
    return sum(d._in_order(run[key], "slope").sum() for run in runs)


def span(numbers: Any) -> str:
    return f"{min(numbers)} to {max(numbers)}"


def longest_streak(yes: Any) -> int:
    return max(len(list(epochs)) * bool(is_yes) for is_yes, epochs in itertools.groupby(yes))


def fits_without_hovering(predictions: d.Results, theory: str) -> d.Array:
    """(seeds, epochs): does the theory fit the other six problems?"""
    fits = np.array(predictions["draws_block"])
    for name in d.PROBLEMS.keys() - {"hovering"}:
        says = name in d.THEORIES[theory]
        fits &= abs(np.array(predictions["falls"][name]) - says) <= d.TOLERANCE
    return fits


def slopes(runs: list[d.Results], stacks: d.Results) -> Iterator[str]:
    yield from table([*runs, stacks], "rules", with_paper=True)
    yield from table(runs, "other_scenes", with_paper=False)
    yield f"comes back in {in_order(runs, 'rules')} of 15 networks"
    yield f"and in {in_order([stacks], 'rules')} of 5 that"
    yield f"holds in {in_order(runs, 'other_scenes')} of those 15"

    adam = {name: np.median(rule["onset"]) for name, rule in runs[1]["other_scenes"].items()}
    yield "{contact:g} and {type:g} for the free falls".format(**adam)
    yield "{overlap:g} and {shape:g} for the tumbles".format(**adam)
    assert not any(stacks["rules"]["type"]["learned"])


def stages(runs: list[d.Results]) -> Iterator[str]:
    blind = staged = 0
    for predictions in (run["predictions"] for run in runs):
        assert not set(STAGES) & set(itertools.chain(*predictions["theory"]))
        fits = {theory: fits_without_hovering(predictions, theory) for theory in d.THEORIES}
        for seed, gaps in enumerate(predictions["draws_gap"]):
            blind += gaps[list(fits["shape"][seed]).index(True)] <= 0.5
            staged += any(longest_streak(fits[stage][seed]) >= d.STREAK for stage in STAGES)
    yield f"{blind} of the 15 still draw"
    yield f"{staged} of the 15 hold a stage"

    planted = read("_planted")
    ended = sum(life["theory"][-1] == life["world"] for life in planted)
    yield f"{ended} of {len(planted)} networks end at that stage"
    firsts = [life["theory"].index(life["world"]) for life in planted]
    yield f"at epochs {span(firsts)}"
    a, b, c = (life["theory"].count("shape") for life in planted if life["world"] == "overlap")
    yield f"for {a}, {b} and {c} epochs"


if __name__ == "__main__":
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    runs = [read(""), read("_adam"), read("_sgd")]  # "the 15", which saw floating blocks
    claims = [*slopes(runs, read("_stacks")), *stages(runs)]
    missing = [claim for claim in claims if claim not in readme]
    sys.exit("\n".join(["README.md should say:", *missing]) if missing else 0)
