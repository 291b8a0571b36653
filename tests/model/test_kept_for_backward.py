"""What a layer lets go of before backward, and that no gradient changes by it."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support import probes
from tests.support.configs import small_config

pytestmark = pytest.mark.engine

IDS = torch.randint(0, 256, (2, 24), generator=torch.Generator().manual_seed(0))


def config_with(settings):
    return small_config(None, "model.num_layers=1", "dataset.seq_length=24", *settings.split())


def held_after_forward(config, rank):
    from launcher.train.local_model import LocalModel
    from launcher.train.passes import Passes

    state, storages = LocalModel(config, rank), {}
    (model,) = state.chunks
    (layer,) = model.decoder.layers

    def watch(name, tensor):
        storages[name] = StorageWeakRef(tensor.untyped_storage())

    layer.self_attention.linear_qkv.register_forward_hook(lambda *call: watch("qkv", call[2][0]))
    layer.mlp.linear_fc1.register_forward_hook(lambda *call: watch("gate and up", call[2][0]))
    layer.mlp.linear_fc2.register_forward_hook(lambda *call: watch("activated", call[1][0]))
    output = model(Passes(state).arranger.arrange(probes.plain_batch(IDS)))
    held = {name for name, storage in storages.items() if not storage.expired()}
    del output
    return held


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        ("", {"gate and up"}),
        ("model.activation=geglu train.precision=bf16", {"gate and up"}),
        ("model.position_embedding=learned", {"gate and up", "qkv"}),
        ("model.activation=gelu", {"gate and up", "activated"}),
    ],
)
def test_a_layer_holds_only_what_backward_needs(one_rank, settings, held):
    assert one_rank.call(held_after_forward, config_with(settings)) == [held]


def gradients_of(config, rank, recomputes, has_hook):
    from launcher.model import layers
    from launcher.train.local_model import LocalModel
    from launcher.train.passes import Passes

    state = LocalModel(config, rank)
    if has_hook:
        second = state.chunks[0].decoder.layers[0].mlp.linear_fc2
        second.register_forward_pre_hook(lambda layer, inputs: inputs[0].mul_(3))
    keeping = mock.patch.object(layers, "_recomputing", lambda *unused: nullcontext())
    with nullcontext() if recomputes else keeping:
        Passes(state).train([probes.plain_batch(IDS, labels=IDS.roll(-1))], 1, 1.0)
    return {entry.name: entry.parameter.main_grad.clone() for entry in state.table}


@pytest.mark.parametrize(
    ("settings", "has_hook"),
    [
        ("", False),
        ("", True),
        ("model.bias=true model.activation=clamped_swiglu train.precision=bf16", False),
        ("model.activation=geglu train.recompute=full", False),
    ],
)
def test_recomputing_the_activation_changes_no_bit(one_rank, settings, has_hook):
    (found,), (expected,) = (
        one_rank.call(gradients_of, config_with(settings), recomputes, has_hook)
        for recomputes in (True, False)
    )
    assert all(gradient.any() for name, gradient in expected.items() if ".mlp." in name)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
