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

PAPER_ERRORS = {"contact": 0.024, "type": 0.017, "overlap": 0.011, "shape": 0.007}


def read(name: str) -> Any:
    return json.loads((ROOT / "figures" / f"results{name}.json").read_bytes())


def row(label: str, *cells: str) -> str:
    return f"| {label} | {' | '.join(cells)} |"


def table(runs: list[d.Results], key: str, with_paper: bool) -> Iterator[str]:
    def paper(cell: str) -> list[str]:
        return [cell] if with_paper else []

    found = [{name: d._findings(name, rule) for name, rule in run[key].items()} for run in runs]
    for name, slope in d.PAPER_SLOPES.items():
        ours = [f"{rules[name]['slope']}±{rules[name]['+/-']}" for rules in found]
        yield row(f"Slope of {name}", *paper(f"{slope:.3f}±{PAPER_ERRORS[name]}"), *ours)

    onsets = [", ".join(rule["median onset"] for rule in rules.values()) for rules in found]
    yield row("Median onsets of the four", *paper(""), *onsets)

    for claim in (d._SLOPES_IN_ORDER, d._EARLY_FIRST, d._PASSED):
        ours = [d._count(d._claims(run[key])[claim]) for run in runs]
        yield row(claim.capitalize(), *paper("1 of 1" * (claim == d._SLOPES_IN_ORDER)), *ours)


def total(runs: list[d.Results], key: str, claim: str) -> int:
    return sum(d._claims(run[key])[claim].sum() for run in runs)


def span(numbers: Any) -> str:
    return f"{min(numbers)} to {max(numbers)}"


def longest_streak(yes: Any) -> int:
    return max(len(list(epochs)) * bool(is_yes) for is_yes, epochs in itertools.groupby(yes))


def fits_without_hovering(predictions: d.Results, theory: str, tolerance: float) -> d.Array:
    """(seeds, epochs): does the theory fit the other six problems?"""
    fits = np.array(predictions["draws_block"])
    for name in d.PROBLEMS.keys() - {"hovering"}:
        says = name in d.THEORIES[theory]
        fits &= abs(np.array(predictions["falls"][name]) - says) <= tolerance
    return fits


def slopes(runs: list[d.Results], stacks: d.Results) -> Iterator[str]:
    yield from table([*runs, stacks], "rules", with_paper=True)
    yield from table(runs, "other_scenes", with_paper=False)

    claims = d._EARLY_FIRST, d._SLOPES_IN_ORDER
    early, in_order = (total(runs, "rules", claim) for claim in claims)
    yield f"all {early} networks learn the two early rules first, and {in_order} have slopes"
    early, in_order = (total(runs, "other_scenes", claim) for claim in claims)
    yield f"those counts are {early} and {in_order}"

    assert not any(stacks["rules"]["type"]["learned"])
    yield f"comes back in {total([stacks], 'rules', d._SLOPES_IN_ORDER)} of 5"

    muon, adam, sgd = map(slope_against_height, runs)
    yield f"{muon:.3f} under Muon, {adam:.3f} under Adam and {sgd:.2f} under SGD"


def slope_against_height(run: d.Results) -> float:
    """Their correlation, over rules, seeds and both sets of scenes."""
    rules = [*run["rules"].values(), *run["other_scenes"].values()]
    slopes = np.ravel([rule["slope"] for rule in rules])
    heights = np.array([rule["delta_kl"] for rule in rules])[:, :, -1].ravel()
    return np.corrcoef(slopes, heights)[0, 1]


def hovering_comes_last(predictions: d.Results, seed: int) -> bool:
    """A fall is dated like an onset: by the share imagined, in snapshots that draw the block."""
    dates = {}
    for name in d.THEORIES["shape"]:
        falls = np.multiply(predictions["falls"][name][seed], predictions["draws_block"][seed])
        onset = d._onset(falls)
        dates[name] = np.inf if onset is None else onset
    return dates.pop("hovering") > max(dates.values())


def near_a_stage(predictions: d.Results, tolerance: float) -> int:
    """How many networks hold a stage for long enough, if the hovering block is left out?"""
    fits = [fits_without_hovering(predictions, stage, tolerance) for stage in d.STAGES]
    return sum(max(map(longest_streak, seed)) >= d.STREAK for seed in zip(*fits))


def stages(runs: list[d.Results]) -> Iterator[str]:
    everyone = [run["predictions"] for run in runs]
    last = blind = 0
    for predictions in everyone:
        assert not set(d.STAGES) & set(itertools.chain(*predictions["theory"]))
        all_six = fits_without_hovering(predictions, "shape", d.TOLERANCE)
        for seed, gaps in enumerate(predictions["draws_gap"]):
            last += hovering_comes_last(predictions, seed)
            blind += gaps[list(all_six[seed]).index(True)] <= 0.5
    yield f"for {last} of 15, the last fall"
    yield f"{blind} of the 15 still draw"

    assert [near_a_stage(predictions, d.TOLERANCE) for predictions in everyone] == [0, 0, 0]
    muon, adam, sgd = (near_a_stage(predictions, 1 / 3) for predictions in everyone)
    assert muon == adam == 0
    yield f"{sgd} of the SGD networks come near a stage"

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
