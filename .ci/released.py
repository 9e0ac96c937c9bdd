"""The released dev_sgd.py files, from git history, for the scripts that compare against them."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CURRENT = ROOT / "dev_sgd.py"
RELEASES = {1: "a1ec7f5", 2: "f90484c", 3: "73d0b21"}  # by the format of their run folders


def check_out(folder: Path, format: int = max(RELEASES)) -> Path:
    path = folder / f"release_{format}.py"
    command = ["git", "show", f"{RELEASES[format]}:dev_sgd.py"]
    path.write_bytes(subprocess.check_output(command, cwd=ROOT))
    return path
