"""A student's edited copy of dev_sgd.py."""

import importlib.util
from pathlib import Path

from test_dev_sgd import remembering

ROOT = Path(__file__).resolve().parents[1]
SOURCE = (ROOT / "dev_sgd.py").read_text(encoding="utf-8")
FOOT = 'if __name__ == "__main__":'


def edited(old, new, source=SOURCE):
    assert old in source
    return source.replace(old, new)


def loaded(path):
    """The file as a module. To save time, it asks only eight scenes a problem."""
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("mine", path))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    module._SCENES_PER_PROBLEM = 8
    return module


def imported(source, folder, **how_saved):
    """That text, saved in the folder and loaded. It simulates no scenes twice."""
    path = folder / "student.py"
    path.write_text(source, **{"encoding": "utf-8"} | how_saved)
    module = loaded(path)
    module.simulate = remembering(module)
    return module
