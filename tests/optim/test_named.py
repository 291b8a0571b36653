import copy
import io

import pytest
import torch
from torch import nn

from launcher.optim import NamedOptimizer, build_optimizer
from launcher.optim.standalone.named import NamedStateError
from tests.optim.formulas import NAMES

WRAPPED = {"torch_adam": torch.optim.Adam, "torch_adafactor": torch.optim.Adafactor}
SHAPES = {"a": (3, 4), "b": (3, 4), "c": (4,), "unused": (2,)}


def parameters(dtype=torch.float32, **shapes):
    torch.manual_seed(0)
    return {name: nn.Parameter(torch.randn(s).to(dtype)) for name, s in (SHAPES | shapes).items()}


def build(kind, named, lr=0.01):
    if kind in WRAPPED:
        return NamedOptimizer(named, lambda groups: WRAPPED[kind](groups, lr=lr))
    return build_optimizer(named, {"name": kind, "lr": lr})


def train(optimizer, weights, steps):
    for step in steps:
        torch.manual_seed(step)
        for name in "abc":
            weights[name].grad = torch.randn_like(weights[name])
        optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("kind", [*NAMES, *WRAPPED])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_loads_by_name_in_another_order_and_grouping(kind, steps_before, dtype):
    weights = parameters(dtype)
    optimizer = build(kind, weights.items())
    train(optimizer, weights, range(steps_before))
    others = copy.deepcopy(weights)
    reverse = list(others.items())[::-1]
    resumed = build(kind, [{"named_params": reverse[:2]}, {"named_params": reverse[2:]}], lr=9.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, weights, [5, 6])
    train(resumed, others, [5, 6])
    torch.testing.assert_close(others, weights, rtol=0, atol=0)
    assert resumed.state_dict()["names"] == {0: "unused", 1: "c", 2: "b", 3: "a"}


@pytest.mark.parametrize("kind", ["fused_ema_adamw", "torch_adam"])
class TestLoading:
    def trained(self, kind, **shapes):
        weights = parameters(**shapes)
        optimizer = build(kind, weights.items())
        train(optimizer, weights, [0])
        return optimizer, weights

    def test_all_problems_are_listed_and_nothing_changes(self, kind):
        saved = self.trained(kind, c=(5,), extra=(1,))[0].state_dict()
        del saved["state"][0]["exp_avg"]
        saved["state"][1]["exp_avg_sq"] = torch.zeros(4, 3)
        saved["param_groups"][0]["lr"] = 7.0
        optimizer, _ = self.trained(kind, new=(1,))
        before = copy.deepcopy(optimizer.state_dict())
        with pytest.raises(NamedStateError) as caught:
            optimizer.load_state_dict(saved)
        assert caught.value.problems == [
            "missing: exp_avg of a",
            "misshapen: exp_avg_sq of b is [4, 3], not [3, 4]",
            "misshapen: c was saved as [5], and is [4]",
            "unexpected: extra",
            "missing: new",
        ]
        torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
        assert optimizer.param_groups[0]["lr"] == 0.01

    def test_state_without_names_or_of_another_optimizer_is_refused(self, kind):
        optimizer, weights = self.trained(kind)
        with pytest.raises(ValueError, match="has no 'names'"):
            optimizer.load_state_dict(torch.optim.Adam(weights.values()).state_dict())
        with pytest.raises(ValueError, match="the state of sgd"):
            optimizer.load_state_dict(self.trained("sgd")[0].state_dict())
        with pytest.raises(ValueError, match="version 2"):
            optimizer.load_state_dict(optimizer.state_dict() | {"format_version": 2})

    def test_the_loaded_tensors_stay_the_callers(self, kind):
        saved = self.trained(kind)[0].state_dict()
        before = copy.deepcopy(saved["state"])
        optimizer, weights = self.trained(kind)
        optimizer.load_state_dict(saved, map_location="cpu")
        train(optimizer, weights, [1])
        torch.testing.assert_close(saved["state"], before, rtol=0, atol=0)

    def test_map_location_places_the_state(self, kind):
        optimizer, weights = self.trained(kind)
        optimizer.load_state_dict(optimizer.state_dict(), map_location="meta")
        assert optimizer.state[weights["a"]]["exp_avg"].is_meta

    def test_a_tied_weight_answers_to_either_name(self, kind):
        weight = nn.Parameter(torch.ones(2))
        weight.grad = torch.ones(2)
        first = build(kind, [("embedding", weight), ("head", weight)])
        second = build(kind, [("head", weight), ("embedding", weight)])
        first.step()
        second.load_state_dict(first.state_dict())
        assert torch.equal(second.state[weight]["exp_avg"], first.state[weight]["exp_avg"])


ONE = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize("kind", ["sgd", "torch_adam"])
@pytest.mark.parametrize(
    ("named", "message"),
    [
        ([], "no parameters"),
        ([ONE], r"expected \(name, tensor\) pairs"),
        ([("", ONE)], "empty"),
        ([("a", ONE), ("a", nn.Parameter(torch.ones(1)))], "duplicate name a"),
        ([("a", nn.Parameter(torch.ones(0, 3)))], "a is an empty tensor"),
        ([{"lr": 1.0}], "no named_params"),
        ([{"named_params": [("a", ONE)]}, {"named_params": [("b", ONE)]}], "b is tied to a"),
    ],
)
def test_bad_parameters_are_refused(kind, named, message):
    with pytest.raises(ValueError, match=message):
        build(kind, named)


def test_schedulers_and_new_groups_reach_the_wrapped_optimizer_after_a_load():
    a, b = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = NamedOptimizer([("a", a)], lambda groups: torch.optim.SGD(groups, lr=0.5))
    optimizer.add_param_group({"named_params": [("b", b)], "lr": 0.25})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.step(lambda: (a + b).backward())
        scheduler.step()
    assert (a.item(), b.item()) == (0.25, 0.625)
