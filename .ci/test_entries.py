"""The tests of each entry in NETWORKS catch a student's slips, and pass what is merely unusual."""

import numpy as np
import pytest
import torch
from torch import nn

import dev_sgd as d
import test_dev_sgd as tests


class InAList(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = [layer]

    def forward(self, x):
        return self.layers[0](x)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def transformer(**settings):
    layer = nn.TransformerEncoderLayer(4, nhead=2, dim_feedforward=8, **settings)
    return nn.Sequential(nn.Unflatten(1, (4, 4)), layer, nn.Flatten())


def behind_a_shut_gate(layers):
    block = d._Residual(1)
    block.layers = layers
    return block


LAYERS = {  # each takes 16 numbers a frame, and has the words of the failure that it should cause
    "a plain list": (lambda: InAList(nn.Linear(16, 16)), "plain list"),
    "a gated list": (lambda: behind_a_shut_gate(InAList(nn.Linear(16, 16))), "plain list"),
    "made in forward": (lambda: Apply(lambda x: nn.Linear(16, 16)(x)), "made in `forward`"),
    "batch second": (transformer, "batch_first"),
    "gated, batch second": (lambda: behind_a_shut_gate(transformer()), "batch_first"),
    "the past alone": (lambda: Apply(lambda x: x.cumsum(dim=0)), "axis 0"),
    "batch first": (lambda: transformer(batch_first=True), None),
    "batch norm": (lambda: nn.BatchNorm1d(16), None),
    "frozen": (lambda: nn.Linear(16, 16).requires_grad_(False), None),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d()), None),
    "noise in training": (nn.Dropout, None),
    "noise in tests": (tests.AlwaysNoisy, None),
    "a sample": (lambda: Apply(lambda x: torch.distributions.Normal(x, 1).rsample()), None),
    "NumPy's noise": (lambda: Apply(lambda x: x + torch.Tensor(np.random.rand(*x.shape))), None),
}


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("kind", LAYERS)
def test_only_a_slip_fails_and_it_is_told_what_to_look_for(kind, part, monkeypatch):
    make_layer, advice = LAYERS[kind]

    def encoder():
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 16), make_layer())

    def decoder():
        picture = nn.Sequential(nn.Linear(16, 3 * 64 * 64), nn.Unflatten(1, (3, 64, 64)))
        return nn.Sequential(nn.Linear(d.H_SIZE + d.S_SIZE, 16), make_layer(), picture)

    def check():
        d._require_own_weights(d.Config(networks="mine"))
        tests.test_an_entry_makes_new_weights_each_time("mine")
        tests.test_an_entry_hides_no_weight_from_the_optimiser("mine", part)
        tests.test_an_entry_keeps_the_frames_of_a_batch_apart("mine", part)

    np.random.seed(0)
    monkeypatch.setitem(d.NETWORKS, "mine", d.Networks(encoder, decoder))
    if advice:
        with pytest.raises(AssertionError, match=advice):
            check()
    else:
        check()
