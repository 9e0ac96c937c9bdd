"""Check that the README's tables and counts are those of the results in figures/.

The tables quote what `summarise` prints. Any line that the README lacks is printed, ready to paste.
"""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import dev_sgd as d  # noqa: E402

PAPER_ERRORS = {"contact": 0.024, "type": 0.017, "overlap": 0.011, "shape": 0.007}
EARLY, LATE = ["contact", "type"], ["overlap", "shape"]
SCENES = "usual", "other"


def read(name: str) -> Any:
    return json.loads((ROOT / "figures" / f"results{name}.json").read_bytes())


def row(label: str, *cells: str) -> str:
    return f"| {label} | {' | '.join(cells)} |"


def table(runs: list[d.Results], key: str, with_paper: bool) -> Iterator[str]:
    def paper(cell: str) -> list[str]:
        return [cell] if with_paper else []

    found = []
    for run in runs:
        networks = d._network_names(run)
        found.append({name: d._findings(name, rule, networks) for name, rule in run[key].items()})
    for name, slope in d.PAPER_SLOPES.items():
        ours = [f"{rules[name]['slope']}±{rules[name]['+/-']}" for rules in found]
        yield row(f"Slope of {name}", *paper(f"{slope:.3f}±{PAPER_ERRORS[name]}"), *ours)

    onsets = [", ".join(rule["median onset"] for rule in rules.values()) for rules in found]
    yield row("Median onsets, in epochs", *paper(""), *onsets)

    for claim in (d._SLOPES_IN_ORDER, d._EARLY_FIRST, d._PASSED):
        ours = [d._count(d._claims(run[key])[claim]) for run in runs]
        yield row(claim.capitalize(), *paper("1 of 1" * (claim == d._SLOPES_IN_ORDER)), *ours)


def total(runs: list[d.Results], key: str, claim: str) -> int:
    return sum(d._claims(run[key])[claim].sum() for run in runs)


def span(numbers: Any) -> str:
    return f"{min(numbers)} to {max(numbers)}"


def longest_streak(yes: Any) -> int:
    return max(len(list(epochs)) * bool(is_yes) for is_yes, epochs in itertools.groupby(yes))


def slopes(runs: list[d.Results], stacks: d.Results) -> Iterator[str]:
    yield from table([*runs, stacks], "rules", with_paper=True)
    yield from table(runs, "other_scenes", with_paper=False)

    n = sum(len(run["config"]["seeds"]) for run in runs)
    early, in_order = (total(runs, "rules", c) for c in (d._EARLY_FIRST, d._SLOPES_IN_ORDER))
    assert early == n and total(runs, "other_scenes", d._SLOPES_IN_ORDER) == 0
    yield f"We trained {n} such networks"
    yield f"All {n} learn the two early rules before the two late ones, and {in_order} have slopes"
    yield f"{total(runs, 'other_scenes', d._EARLY_FIRST)} of the {n} still learn the early rules"
    yield f"coarse order holds in {early} of the {n}"

    onsets = [np.array([d._onsets(rule) for rule in run["rules"].values()]) for run in runs]
    muon, adam, sgd = ((each[:-1] < each[1:]).all(axis=0).sum() for each in onsets)
    assert muon == sgd == 0 and (onsets[0][0] == onsets[0][1]).all()
    yield f"onsets holds in {adam} of the {n}, all under Adam"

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


def lives_of(run: d.Results) -> list[d.Results]:
    """Each network's predictions, in the form that results_seeing.json has."""
    found = run["predictions"]
    lives = []
    for i, theory in enumerate(found["theory"]):
        falls = {name: curves[i] for name, curves in found["falls"].items()}
        lives.append({"falls": falls, "draws_block": found["draws_block"][i], "theory": theory})
    return lives


def arm(stills: bool, scenes: str, name: str = "_seeing") -> list[d.Results]:
    return [life[scenes] for life in read(name) if bool(life["config"]["stills"]) == stills]


def shares(life: d.Results, name: str) -> d.Array:
    """Of falls imagined, by epoch. A snapshot that draws no block imagines none."""
    return np.multiply(life["falls"][name], life["draws_block"])


def dates(lives: list[d.Results], names: Iterable[str]) -> d.Array:
    """(falls, networks). A fall is dated like an onset, and "never" comes last."""
    onsets = [[d._onset(shares(life, name)) for life in lives] for name in names]
    return np.array([d._onsets({"onset": each}) for each in onsets])


def lead(lives: list[d.Results]) -> d.Array:
    """By network, the epochs from the last early fall to the first late one."""
    return dates(lives, LATE).min(axis=0) - dates(lives, EARLY).max(axis=0)


def early_first(lives: list[d.Results]) -> d.Array:
    return lead(lives) > 0  # a tie does not count, and nor does NaN, from "never" on both sides


def medians(lives: list[d.Results], names: Iterable[str]) -> str:
    middle = np.median(dates(lives, names), axis=1)
    return ", ".join(f"{onset:g}".replace("inf", "never") for onset in middle)


def seeing_table() -> Iterator[str]:
    arms = [{scenes: arm(stills, scenes) for scenes in SCENES} for stills in (True, False)]
    for scenes in SCENES:
        counts = [d._count(early_first(each[scenes])) for each in arms]
        yield row(f"Early falls first, in the {scenes} scenes", *counts)
        onsets = [medians(each[scenes], EARLY + LATE) for each in arms]
        yield row(f"Median onsets, {scenes} scenes", *onsets)

    both = [d._count(early_first(each["usual"]) & early_first(each["other"])) for each in arms]
    yield row("Early falls first, in both", *both)
    yield row("Median onset of hovering", *(medians(each["usual"], ["hovering"]) for each in arms))


def seeing_text(runs: list[d.Results]) -> Iterator[str]:
    stills, none = arm(True, "usual"), arm(False, "usual")
    wide, narrow = lead(stills), lead(none)
    yield f"by {span(wide.astype(int))} epochs after stills"
    yield f"by at most {narrow.max():g} without"

    def percent(names: list[str]) -> d.Array:
        """(falls, epochs), over the networks that had stills."""
        return 100 * np.mean([[shares(life, name) for name in names] for life in stills], axis=0)

    false_alarms = percent(["resting", "balanced"])
    assert false_alarms[:, :7].max() > 25 and false_alarms[:, 7:11].max() < 5
    late = percent(LATE)[:, 7:11].round().astype(int).ravel()
    yield f"In epochs 7 to 10, when that is over, the networks already imagine {span(late)}%"

    steady = early_first(none) & early_first(arm(False, "other"))
    assert all(early_first(stills) & early_first(arm(True, "other")))
    yield f"Without the stills, {sum(steady)} of the 5 do so"

    both_sets = stills + arm(True, "other")
    contact, type_of_contact = dates(both_sets, EARLY)
    assert (type_of_contact <= contact).all()
    lags = dates(stills, ["hovering"])[0] > dates(stills, EARLY).max(axis=0)
    yield f"{sum(lags)} of the {len(lags)} networks learn it after both early falls"

    gaps = d._onsets({"onset": [d._onset(np.array(life["draws_gap"])) for life in none]})
    yield f"none reliably draws the gap under that block before epoch {gaps.min():g}"

    assert [bool(run["config"]["stills"]) for run in runs] == [False, False, True]
    muon, adam, sgd = (sum(early_first(lives_of(run))) for run in runs)
    yield f"{sgd} of 5 networks imagine the early falls first"
    yield f"against {muon} under Muon and {adam} under Adam"
    yield f"one Adam network has a gap of {lead(lives_of(runs[1])).max():g} epochs"


def repeat() -> Iterator[str]:
    """The same ten networks, trained on another machine."""
    name = "_seeing_repeat"
    assert [life["config"] for life in read(name)] == [life["config"] for life in read("_seeing")]

    leads = np.array([lead(arm(True, scenes, name)) for scenes in SCENES])
    without = [early_first(arm(False, scenes, name)) for scenes in SCENES]
    yield f"in {d._count((leads > 0).all(axis=0))} networks after stills"
    yield f"and in {d._count(np.all(without, axis=0))} without"
    narrowest = SCENES[leads.min(axis=1).argmin()]
    yield f"lead after stills was {leads.min():g} epoch, in the {narrowest} scenes"

    stills = arm(True, "usual", name)
    lags = dates(stills, ["hovering"])[0] > dates(stills, EARLY).max(axis=0)
    yield f"Hovering came after both early falls in {sum(lags)} of the {len(lags)}"
    yield f"In the repeat, only {sum(fits(life, 'type', 1 / 3).any() for life in stills)} would fit"

    def fitted(scenes: str) -> list[list[str]]:
        """For each network that fits a stage at all, the stage at each such epoch."""
        lives = [[t for t in life[scenes]["theory"] if t in d.STAGES] for life in read(name)]
        return [life for life in lives if life]

    assert not fitted("usual") and all(life == ["type"] for life in fitted("other"))
    yield f"{len(fitted('other'))} networks fit the stage *type* in the other scenes, each for a"


def fits(life: d.Results, theory: str, tolerance: float) -> d.Array:
    """By epoch. The results are rounded to four digits."""
    misses = [abs(np.array(life["falls"][n]) - (n in d.THEORIES[theory])) for n in d.PROBLEMS]
    return (np.max(misses, axis=0) <= tolerance + 1e-4) & life["draws_block"]


def stages(runs: list[d.Results]) -> Iterator[str]:
    everyone = [life for run in runs for life in lives_of(run)]
    everyone += [life[scenes] for life in read("_seeing") for scenes in SCENES]
    assert not any(set(d.STAGES) & set(life["theory"]) for life in everyone)

    streaks = np.array([longest_streak(fits(life, "type", 1 / 3)) for life in arm(True, "usual")])
    yield f'all {sum(streaks > 0)} networks in the column "After stills"'
    yield f"{sum(streaks >= d.STREAK)} of them for three epochs in a row"

    middle = sum("middle" in life["theory"] for run in runs[:3] for life in lives_of(run))
    yield f"{middle} of the 15 Muon, Adam and SGD networks"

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
    stacks = read("_stacks")
    claims = [*slopes(runs, stacks), *seeing_table(), *seeing_text(runs), *stages([*runs, stacks])]
    claims += repeat()
    missing = [claim for claim in claims if claim not in readme]
    sys.exit("\n".join(["README.md should say:", *missing]) if missing else 0)
