import copy
import json
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from launcher.errors import ConfigError
from launcher.optim import build_optimizer
from tests.optim.formulas import NAMES

# Trajectories from TensorFlow 2.13: Addons' SGDW, Keras' RMSprop and Graphcore's LARS.
REFERENCE = json.loads((Path(__file__).parent / "reference" / "optimizers.json").read_text())


def conv_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))


def backward(model, seed):
    model.zero_grad()
    images = torch.randn(5, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    loss = model(images.to(model[0].weight.dtype)).square().mean()
    loss.backward()
    return loss


def assert_same_weights(first, second, **tolerances):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerances)


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["optimizer"])
def test_the_reference_trajectories(case):
    def tensors(values):
        shapes = REFERENCE["shapes"]
        return {name: torch.tensor(values[name]).view(shapes[name]) for name in shapes}

    weights = {name: nn.Parameter(value) for name, value in tensors(REFERENCE["initial"]).items()}
    options = {"name": case["optimizer"], **case["options"]}
    batch = options.pop("global_batch_size", 1)
    optimizer = build_optimizer(weights.items(), options, batch)
    steps = zip(REFERENCE["lr"], REFERENCE["grads"], case["weights_after_step"], strict=True)
    for lr, grads, expected in steps:
        optimizer.param_groups[0]["lr"] = lr
        for name, grad in tensors(grads).items():
            weights[name].grad = grad
        optimizer.step()
        torch.testing.assert_close(weights, tensors(expected), rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", ["adamw", "fused_ema_adamw"])
@pytest.mark.parametrize("peer", [torch.optim.AdamW, torch.optim.Adam])
def test_adamw_equals_torchs_under_a_scheduler_that_also_moves_the_betas(name, peer):
    models = conv_net(), conv_net()
    options = {"name": name, "adam_w_mode": peer is torch.optim.AdamW, "clip_grad": 0.1}
    optimizers = (
        build_optimizer(models[0].named_parameters(), options | {"weight_decay": 0.1}),
        peer(models[1].parameters(), weight_decay=0.1),
    )
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.02, 10) for each in optimizers]
    for step in range(8):
        for model in models:
            backward(model, step)
            if step % 3 == 0:
                model[3].bias.grad = None
        norm = nn.utils.clip_grad_norm_(models[1].parameters(), 0.1)
        for each in (*optimizers, *schedulers):
            each.step()
        assert optimizers[0].grad_norm == pytest.approx(norm.item(), rel=1e-5)
    assert_same_weights(*models, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["channels_last", "strided", "mixed_orders", "double"])
def test_memory_order_and_fp64_change_no_result(name, kind):
    plain, odd = conv_net(), conv_net()
    if kind in ("channels_last", "mixed_orders"):
        odd.to(memory_format=torch.channels_last)
    elif kind == "strided":
        odd[3].weight = nn.Parameter(torch.zeros(2, 32)[:, ::2].copy_(odd[3].weight.detach()))
    else:
        odd.double()
    for model in (plain, odd):
        optimizer = build_optimizer(model.named_parameters(), {"name": name, "lr": 1e-3}, 256)
        for step in range(3):
            backward(model, step)
            if kind == "mixed_orders":
                model[0].weight.grad = model[0].weight.grad.contiguous()
            grads = [parameter.grad.clone() for parameter in model.parameters()]
            optimizer.step()
            assert all(map(torch.equal, grads, (p.grad for p in model.parameters())))
    assert_same_weights(plain, odd.float(), rtol=1e-5, atol=1e-6)
    assert not torch.equal(plain[0].weight, conv_net()[0].weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_of_half_weights_add_up_and_a_later_write_is_kept(dtype):
    weight = nn.Parameter(torch.ones(2, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    optimizer = build_optimizer([("w", weight)], {"name": "sgd", "momentum": 0, "lr": 2**-14})
    for _ in range(128):
        optimizer.step()
    assert weight.tolist() == [1 - 2**-7] * 2
    optimizer.step()
    with torch.no_grad():
        weight[0] = 5
    optimizer.step()
    assert optimizer.state[weight]["master_weight"].tolist() == [5 - 2**-14, 1 - 130 * 2**-14]


def test_frozen_and_unused_parameters_stay_and_a_tied_one_moves_once():
    used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    pairs = [("used", used), ("unused", unused), ("frozen", frozen), ("tied", used)]
    optimizer = build_optimizer(iter(pairs), {"name": "sgd", "lr": 0.25, "weight_decay": 1})
    optimizer.step()
    (used * frozen).sum().backward()
    optimizer.step()
    assert [used.tolist(), unused.tolist(), frozen.tolist()] == [[0.5] * 2, [1] * 2, [1] * 2]
    assert optimizer.state_dict()["names"] == {0: "used", 1: "unused", 2: "frozen"}


def test_a_sparse_gradient_counts_as_dense():
    table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    build_optimizer(table.named_parameters(), {"name": "sgd", "lr": 0.25}).step()
    assert table.weight[:, 0].tolist() == [1, 0.5, 1]


def test_a_closure_runs_with_gradients_on():
    model = conv_net()
    optimizer = build_optimizer(model.named_parameters(), {"name": "sgd", "lr": 0.05})
    with torch.no_grad():
        losses = [optimizer.step(lambda: backward(model, 0)).item() for _ in range(2)]
    assert losses[1] < losses[0]


def test_autograd_notices_an_update_between_forward_and_backward():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    loss = weight.square().sum()
    build_optimizer([("w", weight)], {}).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_groups_have_their_own_settings_and_share_one_clip():
    a, b, c = (nn.Parameter(torch.ones(1)) for _ in range(3))
    groups = ({"named_params": iter([pair]), **own} for pair, own in [
        (("a", a), {"name": "my label"}), (("b", b), {"lr": 0.5, "weight_decay": 0.1})
    ])  # fmt: skip
    options = {"name": "sgd", "lr": 0.05, "lr_scale": 2, "clip_grad": 1.5}
    optimizer = build_optimizer(groups, options | {"groups": [{"match": "a", "lr_scale": 4}]})
    optimizer.add_param_group({"named_params": [("c", c)], "lr": 0.2})
    for parameter, grad in ((a, 1.0), (b, 2.0), (c, 2.0)):
        parameter.grad = torch.tensor([grad])
    optimizer.step()
    assert [a.item(), b.item(), c.item()] == pytest.approx([0.8, 0.45, 0.8], abs=1e-6)


def test_a_bad_group_is_refused_and_leaves_no_trace():
    optimizer = build_optimizer([("a", nn.Parameter(torch.ones(1)))], {"name": "sgd"})
    pairs = [("b", nn.Parameter(torch.ones(1)))]
    with pytest.raises(ValidationError, match="momentum"):
        optimizer.add_param_group({"named_params": pairs, "momentum": 2})
    with pytest.raises(ConfigError, match="betas: a parameter group of sgd can't set this"):
        optimizer.add_param_group({"named_params": pairs, "betas": (0.9, 0.9)})
    optimizer.add_param_group({"named_params": pairs})
    assert optimizer.state_dict()["names"] == {0: "a", 1: "b"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_using_the_ema_weights_does_not_disturb_training(dtype):
    models = conv_net().to(dtype), conv_net().to(dtype)
    for model in models:
        optimizer = build_optimizer(
            model.named_parameters(), {"name": "fused_ema_adamw", "lr": 0.1}
        )
        for step in range(3):
            backward(model, step)
            optimizer.step()
            if model is models[0]:
                own, average = model[3].weight.clone(), optimizer.ema_state_dict()["3.weight"]
                with optimizer.ema_weights():
                    assert torch.equal(model[3].weight, average.to(dtype))
                    assert not torch.equal(model[3].weight, own)
    assert_same_weights(*models, rtol=0, atol=0)


def test_the_ema_starts_from_weights_that_were_loaded_after_the_optimizer_was_built():
    weight = nn.Parameter(torch.zeros(1))
    options = {"name": "fused_ema_adamw", "ema_decay": 1, "ema_warmup": False}
    optimizer = build_optimizer([("w", weight)], options)
    weight.data.fill_(3)
    weight.grad = torch.ones(1)
    optimizer.step()
    assert optimizer.ema_state_dict()["w"].item() == 3


def test_a_deep_copy_trains_alike_on_its_own_weights():
    model = conv_net()
    optimizer = build_optimizer(model.named_parameters(), {"lr": 0.1})
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    backward(model, 0)
    optimizer.step()
    other_model, other = copy.deepcopy((model, optimizer))
    for own_model, own in ((model, optimizer), (other_model, other)):
        backward(own_model, 1)
        own.step()
    assert_same_weights(model, other_model, rtol=0, atol=0)
