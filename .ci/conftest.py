"""The checks in this folder use the fixtures of test_dev_sgd.py."""

from test_dev_sgd import finished, model, out, own_tables, quickly, refused  # noqa: F401
