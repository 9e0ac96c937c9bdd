"""Check that the released README's cells, and each release's run folders, work with today's file.

The releases come from git's history. Set OMP_NUM_THREADS=1, so that all versions round alike.
"""

import contextlib
import importlib
import io
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import dev_sgd as new  # noqa: E402
from test_dev_sgd import contents, remembering  # noqa: E402

# By the format of their folders.
RELEASES = {
    1: "a1ec7f5",
    2: "f90484c",
    3: "73d0b21",
    4: "9258ed6",
    5: "97d480a",
    6: "6eb08dc",
    7: "160a9cf",
    8: "8058962",
}
LATEST = "8f432aa"  # whose weights and README cells are kept
SIZES = "--train-size 4 --batch-size 2 --val-size 2 --probes 2 --device cpu".split()
TINY = ["--quick", *SIZES]


def released(commit: str, name: str) -> str:
    return subprocess.check_output(["git", "show", f"{commit}:{name}"], cwd=ROOT, encoding="utf-8")


def run(module: Any, *arguments: Any, status: int = 0) -> str:
    """What a command prints. Early releases are told to use float32, as today's file does."""
    words = [*map(str, arguments), *(["--float32"] if module.FORMAT < 5 else [])]
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        assert module.main(words) == status, (words, printed.getvalue())
    return printed.getvalue()


def save_time(module: Any) -> None:
    """The commands here film the same few scenes again and again, so the poses are kept."""
    module.simulate = remembering(module)
    module._SCENES_PER_PROBLEM = 4


def imported(commit: str) -> Any:
    """That release's file, by way of the working folder."""
    source = released(commit, "dev_sgd.py")
    Path(f"release_{commit}.py").write_text(source, encoding="utf-8")
    importlib.invalidate_caches()
    module = importlib.import_module(f"release_{commit}")
    save_time(module)
    return module


def surprises(folder: Path) -> np.ndarray:
    return np.loadtxt(
        folder / "surprise.csv", delimiter=",", skiprows=1, usecols=(0, 1, 3, 4, 5, 6)
    )


def a_finished_folder(old: Any, folder: Path) -> None:
    run(old, *TINY, "--epochs", 3, "--out", folder)
    before, table = contents(folder), surprises(folder)

    for epoch in range(4):
        saved = torch.load(folder / f"seed-0/epoch-00{epoch}.pt", weights_only=True)["model"]
        opened = new.Run(folder).model(0, epoch).state_dict()
        assert all(torch.equal(saved[name], opened[name]) for name in saved)

    assert contents(folder) == before, "opening a folder wrote to it"

    # Early releases rounded videos to 8 bits, which moves a young network's surprise a little.
    assert "Another dev_sgd.py" in run(new, "report", "--device", "cpu", "--out", folder)
    assert np.allclose(surprises(folder), table, rtol=0.01, atol=0.03)

    after = contents(folder)
    assert before.keys() <= after.keys()
    assert all(
        data in after.values() for path, data in before.items() if "figures" not in path.parts
    )
    assert after[folder / "config.json"] == before[folder / "config.json"]

    if old.FORMAT >= 7:  # its snapshots have a reaction, and stay checked
        with mock.patch.object(new, "GRAVITY", 5.0):
            assert "another world" in run(new, "report", "--out", folder, status=2)


def a_killed_folder(old: Any, folder: Path) -> None:
    """Today's file reports on it and leaves the training to its release, which can still do it."""
    command = ["train", *TINY, "--epochs", 5, "--out", folder]
    write = old._write

    def stop_near_the_end(path: Path, data: Any) -> None:
        if path.name == "epoch-005.pt":
            raise KeyboardInterrupt
        write(path, data)

    with mock.patch.object(old, "_write", stop_near_the_end):
        run(old, *command, status=130)

    before = contents(folder)
    refusal = run(new, *command, status=2)
    assert contents(folder) == before
    assert "to epoch 4 of 5" in run(new, "report", "--device", "cpu", "--out", folder)

    copy = folder / "dev_sgd.py"
    assert (str(copy) in refusal) == (old.FORMAT >= 7), refusal
    assert ("first command's flags" in refusal) == (old.FORMAT < 8), refusal
    if old.FORMAT < 7:
        run(old, *command)
    else:
        flags = command if old.FORMAT == 7 else ["train"]
        subprocess.run([sys.executable, copy, *map(str, flags)], check=True, capture_output=True)
    assert new.Run(folder).last_epoch(0) == 5


def the_same_training(old: Any, preset: str) -> None:
    """A preset keeps every setting, and trains to the same weights."""
    was, now = (asdict(module.PRESETS[preset]) for module in (old, new))
    assert was == now, (was, now)

    flags = ["--preset", preset, "--seeds", 0, "--epochs", 3, "--pool", 8]
    flags += ["--stills", min(now["stills"], 1), *SIZES]
    with tempfile.TemporaryDirectory() as scratch:
        for module in (old, new):
            run(module, "train", *flags, "--out", Path(scratch, module.__name__))
        for epoch in (0, 3):
            runs = map(new.Run, Path(scratch).iterdir())
            was, now = (each.model(0, epoch).state_dict() for each in runs)
            assert all(torch.equal(was[name], now[name]) for name in was), (preset, epoch)


def the_released_readme() -> None:
    """Its commands and cells as they were printed, with tiny runs in place of whole ones."""
    readme = released(LATEST, "README.md")
    cells = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert len(cells) == 10

    sizes = {"train_size": 4, "batch_size": 2, "val_size": 2, "probes": 2, "epochs": 3}
    quick, seeing = (replace(new.PRESETS[name], **sizes) for name in ("quick", "seeing"))
    notebook: dict[str, Any] = {}
    with mock.patch.dict(new.PRESETS, quick=quick, seeing=replace(seeing, stills=1)):
        for command in ["--quick", *re.findall(r"(?m)^python dev_sgd.py (.*)", readme)]:
            run(new, *command.split())
        with contextlib.redirect_stdout(io.StringIO()):
            for cell in cells:
                exec(cell, notebook)
    assert (notebook["fooled"]["accuracy"], notebook["fooled"]["control_accuracy"]) == (1, 0.5)
    assert all(map(os.path.getsize, ["film.gif", "lines.png", "cameras.gif", "stills.png"]))


if __name__ == "__main__":
    save_time(new)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.path.append(scratch)
        for format, commit in RELEASES.items():
            old = imported(commit)
            a_finished_folder(old, Path(f"finished-{format}"))
            a_killed_folder(old, Path(f"killed-{format}"))
            print(f"folders of format {format} open and report", flush=True)

        old = imported(LATEST)
        for preset in old.PRESETS:
            the_same_training(old, preset)
        print("every preset trains to the last release's weights", flush=True)

        the_released_readme()
        print("the released README's cells run")
        os.chdir(ROOT)
