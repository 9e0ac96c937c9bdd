"""Time dev_sgd beside its last release. Run by hand, on an idle Linux machine with two cores:

    python .ci/bench.py [busy] [quick] [all]

With no argument it does all three, which takes 15 to 45 minutes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from released import CURRENT, check_out

TARGET = "at most 1.2 times as long, in at most 2.2 GB"


class Timing(NamedTuple):
    seconds: float
    gigabytes: float
    epoch_seconds: float  # from the line of one epoch to the next
    longest_silence: float
    val_loss: float


def timed(script: Path, command: str) -> Timing:
    """Run a command line in a process and a folder of its own."""
    with tempfile.TemporaryDirectory() as out:
        arguments = [sys.executable, "-u", str(script), *command.split(), "--out", out]
        lines, epochs = [time.monotonic()], []
        with subprocess.Popen([*arguments, "--device=cpu"], stdout=subprocess.PIPE) as process:
            assert process.stdout
            for line in process.stdout:
                lines.append(time.monotonic())
                if b"  epoch " in line:
                    epochs.append(lines[-1])
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{script.name} {command} failed")

        results = Path(out, "results.json")
        losses = json.loads(results.read_text())["val_loss"] if results.exists() else [[np.nan]]
        return Timing(
            seconds=time.monotonic() - lines[0],
            gigabytes=usage.ru_maxrss * 1024 / 1e9,
            epoch_seconds=np.diff(epochs).mean(),
            longest_silence=np.diff(lines).max(),
            val_loss=np.mean(losses, axis=0)[-1],
        )


def busy(release: Path) -> None:
    command = "train --quick --epochs 3 --train-size 192 --val-size 16"
    print(f"{command}, beside one busy process (target: at most twice the idle time)")
    for name, script in (("release", release), ("now", CURRENT)):
        idle = timed(script, command).epoch_seconds
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
            try:
                crowded = timed(script, command).epoch_seconds
            finally:
                spinner.kill()
        print(f"  {name}: {idle:.1f} s an epoch, then {crowded:.1f}: {crowded / idle:.1f} times")


def side_by_side(release: Path, command: str, target: str) -> None:
    print(f"{command} (target: {target})")
    seconds = []
    for name, script in (("release", release), ("now", CURRENT)):
        timing = timed(script, command)
        seconds.append(timing.seconds)
        print(
            f"  {name}: {timing.seconds:.0f} s, {timing.gigabytes:.2f} GB, validation loss "
            f"{timing.val_loss:.1f}, longest silence {timing.longest_silence:.0f} s"
        )
    print(f"  {seconds[1] / seconds[0]:.2f} times as long")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["busy", "quick", "all"]
    if not set(parts) <= {"busy", "quick", "all"}:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        release = check_out(Path(folder))
        if "busy" in parts:
            busy(release)
        if "quick" in parts:
            side_by_side(release, "--quick", TARGET)
        if "all" in parts:
            side_by_side(release, "all --epochs 10", TARGET)
