"""Does every number and picture in a report come from the right snapshot?

We plant a folder of two long runs. Each snapshot has a tag, such as 712 for seed 7 at epoch 12,
which shows in its losses, in its surprise, and in what it imagines.
"""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import dev_sgd as d
from test_dev_sgd import (
    FLAGS,
    OTHER_SCENES,
    PROBLEMS,
    RULES,
    SETTINGS,
    cli,
    curves_by_label,
    read,
    save_time,
    theorist,
)

SEEDS, EPOCHS = (2, 7), 18
TAGS = np.array([[100 * seed + epoch for epoch in range(EPOCHS + 1)] for seed in SEEDS])
TWO_RULES = {name: RULES[name] for name in ("type", "shape")}


def sees_the_picture(videos):
    return videos.double().std(dim=(2, 3, 4))


class Tagged(d.RSSM):
    def __init__(self, config):
        nn.Module.__init__(self)
        self.tag = nn.Parameter(torch.zeros(()), requires_grad=False)

    def surprise(self, videos):
        return self.tag * sees_the_picture(videos)

    def predict(self, held, frames):
        """The last frame that it saw, darkened by its tag."""
        return held[:, [-1] * len(frames)] * self.tag / 1000


def ask_for_the_tag(predictor, questions):
    tag = predictor.__self__.tag.item()
    share = tag if "resting" in questions else -tag  # so the other scenes' answers differ
    return theorist("stays")[1] | {"falls": dict.fromkeys(PROBLEMS, share), "draws_gap": tag}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """That folder after `report`, and its figures by name."""
    out, figures = tmp_path_factory.mktemp("planted"), {}
    record = SETTINGS | {"format": d.FORMAT, "seeds": SEEDS, "epochs": EPOCHS, "probes": 4}
    (out / "config.json").write_text(json.dumps(record))

    with pytest.MonkeyPatch.context() as patch:
        save_time(patch)
        run = d.Run(out)
        for tag in TAGS.flatten().tolist():
            snapshot = {"model": {"tag": torch.tensor(tag)}, "train_loss": tag, "val_loss": -tag}
            run.save(run.snapshot(*divmod(tag, 100)), **snapshot)

        patch.setattr(d, "RULES", TWO_RULES)
        patch.setattr(d, "OTHER_SCENES", OTHER_SCENES)
        patch.setattr(d, "make_model", lambda config, *_: Tagged(config))
        patch.setattr(d, "ask", ask_for_the_tag)
        patch.setattr(d, "_save_gif", lambda *_: None)
        patch.setattr(Figure, "savefig", lambda self, path: figures.update({path.stem: self}))
        assert cli("report", "--out", out) == 0
    return out, figures


def test_a_report_has_each_seeds_own_numbers_at_each_epoch(planted, own_tables, quickly):
    d.RULES = TWO_RULES
    results = read(planted[0] / "results.json")
    assert results["config"]["seeds"] == list(SEEDS)
    assert results["losses"] == {"train_loss": TAGS.tolist(), "val_loss": (-TAGS).tolist()}
    assert results["predictions"]["falls"]["type"] == TAGS.tolist()
    assert results["predictions"]["other_scenes"]["falls"]["type"] == (-TAGS).tolist()
    assert results["predictions"]["draws_gap"] == TAGS.tolist()

    for key, stimuli in (("rules", d.make_stimuli(4)), ("other_scenes", d.make_other_stimuli(4))):
        for name, untagged in d.evaluate(sees_the_picture, stimuli).items():
            assert np.allclose(results[key][name]["delta_kl"], TAGS * untagged["delta_kl"])


def test_each_row_of_the_csv_has_the_surprises_that_its_labels_say(planted, quickly):
    untagged = d.evaluate(sees_the_picture, d.make_stimuli(4, TWO_RULES))
    header, *rows = (planted[0] / "surprise.csv").read_text().splitlines()
    assert header == "seed,epoch,rule,pair,expected,violated,control"
    assert len(set(rows)) == len(rows) == TAGS.size * len(TWO_RULES) * 4
    for line in rows:
        seed, epoch, rule, pair, *surprises = line.split(",")
        truth = (100 * int(seed) + int(epoch)) * untagged[rule]["surprise"][int(pair)]
        assert list(map(float, surprises)) == pytest.approx(truth)


def test_a_report_shows_its_progress_and_the_time_left_for_all_seeds(out, capsys, monkeypatch):
    assert cli("train", *FLAGS, "--epochs", 9, "--seeds", 2, 7, "--out", out / "long") == 0
    tested, make_test = [], d._make_test

    def counted(*arguments):
        test = make_test(*arguments)
        return lambda model: tested.append(model) or test(model)

    monkeypatch.setattr(d, "_make_test", counted)
    monkeypatch.setattr(d, "time", SimpleNamespace(monotonic=lambda: 60 * len(tested)))
    capsys.readouterr()
    assert cli("report", "--out", out / "long") == 0

    # By that clock, each of the 20 snapshots takes a minute.
    progress = re.findall(r"seed (\d)\D+(\d) of 9 +(\d+)\.0 min left", capsys.readouterr().out)
    assert progress == [("2", "7", "12"), ("2", "9", "10"), ("7", "7", "2"), ("7", "9", "0")]


def first_picture(ax):
    """The first frame of a film strip, (3, 64, 64), without its border."""
    return torch.tensor(ax.images[0].get_array().data[1:65, 1:65]).permute(2, 0, 1)


@pytest.mark.parametrize("name", TWO_RULES)
def test_the_surprise_figures_show_the_first_seeds_last_network(name, planted, quickly):
    top, *strips, imagined = planted[1][f"surprise_{name}"].axes
    stimuli = d.make_stimuli(1, TWO_RULES)
    for kind, strip in zip(d.KINDS, strips):
        video = d.draw(stimuli[f"{name}_{kind}"])
        assert np.allclose(curves_by_label(top)[kind], TAGS[0, -1] * sees_the_picture(video)[0, 3:])
        assert torch.equal(first_picture(strip), video[0, 3])
    assert torch.allclose(first_picture(imagined), first_picture(strips[1]) * TAGS[0, -1] / 1000)


def test_each_imagined_film_is_the_first_seeds_at_the_epoch_on_its_label(planted, quickly):
    real, *imagined = planted[1]["imagination"].axes
    lopsided = d.draw(d.film(d.sample_scenes(1, ranges=d.LOPSIDED)))
    assert torch.equal(first_picture(real), lopsided[0, 0])

    epochs = [int(ax.get_ylabel().split()[-1]) for ax in imagined]
    assert epochs == sorted(set(epochs)) and epochs[-1] == EPOCHS
    for ax, epoch in zip(imagined, epochs):
        assert torch.allclose(first_picture(ax), first_picture(real) * TAGS[0, epoch] / 1000)


def test_the_curves_in_a_reports_figures_are_the_means_over_its_seeds(planted):
    out, figures = planted
    training, held_out = (line for line in figures["loss"].axes[0].get_legend_handles_labels()[0])
    assert np.array_equal(training.get_ydata(), TAGS.mean(axis=0))
    assert np.array_equal(held_out.get_ydata(), -TAGS.mean(axis=0))

    falls = curves_by_label(figures["development"].axes[0])
    assert np.array_equal(falls["type"], TAGS.mean(axis=0))

    curves = read(out / "results.json")["rules"]["type"]["delta_kl"]  # they are straight lines
    line = curves_by_label(figures["delta_kl"].axes[0])["type"]
    assert np.allclose(line, np.mean(curves, axis=0)[1:])
