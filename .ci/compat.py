"""Check that run folders of each release work with today's dev_sgd.py."""

import contextlib
import importlib
import io
import itertools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from released import RELEASES, ROOT, check_out

SIZES = "--train-size 4 --batch-size 2 --val-size 2 --probes 2 --device cpu --float32".split()
TINY = ["--quick", "--epochs", "3", *SIZES]

# Results that a release got wrong, or read off in a worse way. Only their keys must stay.
CORRECTED = {"format", "versions", "stay_or_fall", "copy_stay_or_fall", "min_drop"}
CORRECTED |= {"older_than_code", "falls", "tipping_points", "draws_block", "wrong_at_end"}


def run(module: Any, *arguments: Any, status: int = 0) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        assert module.main([str(argument) for argument in arguments]) == status, arguments
    return printed.getvalue()


REMOVED = {"open_loop", "exposure", "could_show", "verdict_by_tolerance"}
REMOVED |= {"seeds_in_childrens_order_by_pass_mark"}


def assert_holds(old: Any, new: Any, where: str) -> None:
    """Everything in `old` is also in `new`, to rounding."""
    if isinstance(old, dict):
        assert old.keys() - REMOVED <= new.keys(), (where, old.keys() - new.keys())
        for key in old.keys() - CORRECTED - REMOVED:
            assert_holds(old[key], new[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(old) == len(new), where
        for i, (was, now) in enumerate(zip(old, new)):
            assert_holds(was, now, f"{where}[{i}]")
    elif isinstance(old, float):
        assert np.isclose(old, new, rtol=5e-3, atol=1e-4), (where, old, new)
    else:
        assert old == new, (where, old, new)


def a_finished_folder(old: Any, new: Any, folder: Path) -> None:
    run(old, *TINY, "--out", folder)
    results = json.loads((folder / "results.json").read_text())
    table = old.Run(folder).surprise()[0]
    assert np.allclose(new.Run(folder).surprise()[0], table, rtol=0, atol=1e-6)

    # Today's figures and summary of that release's results.
    figures = new.plot(results, new.Run(folder)) | new.plot({"old": results})
    assert "slope" in new.summarise(results)
    if hasattr(old, "plot"):
        assert old.plot(results, old.Run(folder)).keys() <= figures.keys()

    assert "already trained" in run(new, *TINY, "--out", folder)
    assert_holds(results, json.loads((folder / "results.json").read_text()), "results")
    assert np.allclose(new.Run(folder).surprise()[0], table, rtol=1e-4)
    assert np.array_equal(new.Run(folder).losses(0), old.Run(folder).losses(0), equal_nan=True)


def a_killed_folder(old: Any, new: Any, folder: Path, *flags: str) -> None:
    """With Muon's state in it, and the number of epochs that the release's quick preset had."""
    command = ["train", "--quick", *SIZES, *flags, "--out"]
    last = old.PRESETS["quick"].epochs
    write = old._write

    def stop_near_the_end(path: Path, data: Any) -> None:
        if path.name == f"epoch-{last - 2:03}.pt":
            raise KeyboardInterrupt
        write(path, data)

    with mock.patch.object(old, "_write", stop_near_the_end):
        with contextlib.redirect_stderr(io.StringIO()):
            run(old, *command, folder / "new", status=130)
    shutil.copytree(folder / "new", folder / "old")
    run(old, *command, folder / "old")
    printed = run(new, *command, folder / "new")
    trained = [int(epoch) for epoch in re.findall(rf"epoch (\d+)/{last}", printed)]
    assert trained == [last - 2, last - 1, last], printed

    was, now = (new.Run(folder / name).model(0, last).state_dict() for name in ("old", "new"))
    assert all(torch.allclose(was[name], now[name], atol=1e-5) for name in was)


def a_killed_folder_of_adams(old: Any, new: Any, folder: Path) -> None:
    a_killed_folder(old, new, folder, "--optimizer", "adam")


CHECKS = [a_finished_folder, a_killed_folder, a_killed_folder_of_adams]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.path += [scratch, str(ROOT)]
        paths = [check_out(Path(scratch), format) for format in RELEASES]
        new = importlib.import_module("dev_sgd")
        for path, check in itertools.product(paths, CHECKS):
            check(
                importlib.import_module(path.stem), new, Path(scratch, path.stem + check.__name__)
            )
            print(f"compatible with {path.stem}: {check.__name__.replace('_', ' ')}", flush=True)
