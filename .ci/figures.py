"""Make figures/ again. Run by hand from the project's root:

    python .ci/figures.py [runs] [planted] [comparison]

With no argument it does all three, which takes about three hours on two cores. What is already
finished in runs/ is kept, so delete that folder after an edit to dev_sgd.py.
"""

import json
import multiprocessing
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, ".")
import dev_sgd as d  # noqa: E402

RUNS = {  # name: file in figures/, title, command line
    "default": ("results.json", "Muon", "all"),
    "adam": ("results_adam.json", "Adam", "all --preset adam"),
    "stacks": (
        "results_stacks.json",
        "Adam, stacks only",
        "all --preset adam --stacks 1 --seeds 0",
    ),
    "sgd": ("results_sgd.json", "SGD, after stills", "all --preset sgd"),
}

# Worlds that obey a baby's theory, with our mix of scenes. With stacks only, nothing would ever
# move in the worlds of contact and type, and no network would meet a hovering block.
PLANTED = {  # name: config, worlds, seeds
    "short": (replace(d.PRESETS["quick"], epochs=24), ["contact", "type", "overlap"], [0]),
}


def runs() -> None:
    for name, (_, _, command) in RUNS.items():
        out = Path("runs", name)
        if d.main([*command.split(), "--out", str(out)]):
            sys.exit(f"{command} failed")
        d._update_project_figures(d.Run(out), json.loads((out / "results.json").read_bytes()))


def train_in_a_planted_world(name: str, world: str, seed: int) -> dict[str, Any]:
    """The README's exercise, as it is printed there."""
    path = Path("runs", "planted", f"{name}-{world}-{seed}.json")
    if not path.exists():
        readme = Path("README.md").read_text(encoding="utf-8")
        notebook = dict(vars(d))
        exec(re.findall(r"^def plant.*?return clips$", readme, re.S | re.M)[0], notebook)

        config = replace(PLANTED[name][0], seeds=(seed,), probes=1)  # probes change no training
        clips = notebook["plant"](world, d.training_scenes(config))
        d._write(path, d._json(d.experiment(config, clips=clips)["predictions"]))

    predictions = json.loads(path.read_bytes())
    (theory,) = predictions["theory"]
    print(f"{name}, seed {seed}: {theory.count(world)} snapshots hold {world}", flush=True)
    falls = {key: [round(x, 2) for x in curve] for key, (curve,) in predictions["falls"].items()}
    return {"run": name, "world": world, "seed": seed, "theory": theory, "falls": falls}


def planted() -> None:
    jobs = [
        (name, world, seed)
        for name, (_, worlds, seeds) in PLANTED.items()
        for world in worlds
        for seed in seeds
    ]
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        rows = pool.starmap(train_in_a_planted_world, jobs, chunksize=1)
    lines = ",\n".join(map(json.dumps, rows))
    Path("figures", "results_planted.json").write_text(f"[\n{lines}\n]\n")


def comparison() -> None:
    labelled = {title: Path("figures", file) for file, title, _ in RUNS.values()}
    d.plot(labelled)["comparison"].savefig("figures/comparison.png", dpi=120)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (runs, planted, comparison)}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
