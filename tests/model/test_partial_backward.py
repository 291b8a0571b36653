"""Our layers add to their weights' gradients themselves, but only when autograd would."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.support import probes
from tests.support.configs import losses, small_config

pytestmark = pytest.mark.engine

EXPERTS = "model.moe.num_experts=4"
FP8 = "train.precision=fp8 model.hidden_size=32 model.ffn_hidden_size=64 model.num_heads=2"
MODELS = ["", EXPERTS, f"{EXPERTS} finetune.name=lora", f"{EXPERTS} {FP8} model.num_query_groups=2"]


def forward_pass(config, rank):
    from launcher.train.local_model import LocalModel
    from launcher.train.passes import Passes

    state, embedded = LocalModel(config, rank), []
    (model,) = state.chunks
    model.embedding.register_forward_hook(
        lambda layer, inputs, output: embedded.append(output.requires_grad_())
    )
    ids = torch.arange(48).view(2, 24)
    batch = Passes(state).arranger.arrange(probes.plain_batch(ids, labels=ids + 1))
    loss = model.token_losses(model(batch), batch).sum()
    weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return SimpleNamespace(loss=loss, embedded=embedded[0], weights=weights)


def gradients(weights):
    return {name: each.main_grad.clone() for name, each in weights.items() if each.main_grad.any()}


def after_the_inputs_gradient(config, rank):
    run = forward_pass(config, rank)
    run.embedded.retain_grad()
    (found,) = torch.autograd.grad(run.loss, run.embedded, retain_graph=True)
    touched = list(gradients(run.weights))
    run.embedded.grad = None
    run.loss.backward()
    return touched, bool(found.any()) and torch.equal(found, run.embedded.grad)


@pytest.mark.parametrize("settings", MODELS)
def test_the_gradient_of_an_input_leaves_the_weights_alone(one_rank, settings):
    config = small_config(None, "model.num_layers=1", *settings.split())
    assert one_rank.call(after_the_inputs_gradient, config) == [([], True)]


def backward_for_each_weight(config, rank):
    run = forward_pass(config, rank)
    run.loss.backward(retain_graph=True)
    whole = gradients(run.weights)
    assert whole.keys() == run.weights.keys()
    for name, weight in run.weights.items():
        for each in run.weights.values():
            each.main_grad.zero_()
        run.loss.backward(inputs=[weight], retain_graph=True)
        torch.testing.assert_close(gradients(run.weights), {name: whole[name]})


@pytest.mark.parametrize("settings", ["", EXPERTS])
def test_backward_for_one_weight_gives_that_weights_gradient(one_rank, settings):
    config = small_config(None, "model.num_layers=1", *settings.split())
    one_rank.call(backward_for_each_weight, config)


def returned_gradients_of_matrices(config, rank):
    run = forward_pass(config, rank)
    for name, weight in run.weights.items():
        if weight.dim() > 1 and "router" not in name:
            with pytest.raises(NotImplementedError, match="main_grad"):
                torch.autograd.grad(run.loss, weight, retain_graph=True, allow_unused=True)
    return list(gradients(run.weights))


def test_returning_a_weights_gradient_is_refused(one_rank):
    config = small_config(None, "model.num_layers=1", EXPERTS)
    assert one_rank.call(returned_gradients_of_matrices, config) == [[]]


def probed_layer(config):
    from launcher.model.linear import ColumnLinear
    from launcher.model.spec import layer_spec

    class Probed(ColumnLinear):
        def forward(self, hidden, *arguments, **options):
            output, bias = super().forward(hidden, *arguments, **options)
            if output.requires_grad:
                torch.autograd.grad(output.square().sum(), hidden, retain_graph=True)
            return output, bias

    spec = layer_spec(config)
    spec.submodules.self_attention.submodules.linear_qkv = Probed
    return spec


@pytest.mark.slow
@pytest.mark.both_releases
@pytest.mark.parametrize(
    "layout", ["", "train.recompute=full", "parallel.tensor=2 parallel.sequence=true"]
)
def test_a_layer_that_looks_at_a_gradient_trains_the_same(train, tmp_path, layout):
    train(small_config(tmp_path / "plain", *layout.split()))
    train(small_config(tmp_path / "probed", *layout.split(), f"model.spec={__name__}:probed_layer"))
    assert losses(tmp_path / "probed") == losses(tmp_path / "plain")


class Recomputation(torch.autograd.Function):
    @staticmethod
    def forward(context, run, hidden, *weights):
        context.run, context.weights = run, weights
        context.save_for_backward(hidden)
        return run(hidden)

    @staticmethod
    def backward(context, upstream):
        hidden = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = context.run(hidden)
        inputs = hidden, *context.weights
        return None, *torch.autograd.grad(output, inputs, upstream, allow_unused=True)


def recomputed_layer(config, asks_for_weights=True):
    from launcher.model.linear import ColumnLinear
    from launcher.model.spec import layer_spec

    class Recomputed(ColumnLinear):
        def forward(self, hidden):
            forward, weights = super().forward, self.parameters() if asks_for_weights else ()
            return Recomputation.apply(lambda given: forward(given)[0], hidden, *weights), None

    spec = layer_spec(config)
    spec.submodules.self_attention.submodules.linear_qkv = Recomputed
    return spec


def recomputed_for_its_input(config):
    return recomputed_layer(config, asks_for_weights=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "warnings"), [("recomputed_layer", 0), ("recomputed_for_its_input", 1)]
)
def test_a_users_own_recomputation_trains_the_same(train, tmp_path, spec, warnings):
    train(small_config(tmp_path / "plain"))
    train(small_config(tmp_path / "own", f"model.spec={__name__}:{spec}"))
    assert losses(tmp_path / "own") == losses(tmp_path / "plain")
    summary = json.loads((tmp_path / "own/summary.json").read_text())
    assert str(summary["warnings"]).count("backward of Recomputation") == warnings
