"""Checks that train a small model twice, in two ways that must agree."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.doctor.machine import Machine, value_type
from launcher.doctor.results import CheckFailedError, CheckSkippedError, Result, verdict
from launcher.options.values import Values

# Conversations need longer rows, so these models are smaller.
CHAT: Values = {"model.num_heads": 2, "model.num_query_groups": 1}
MODELS: dict[str, Values] = {
    "dense": {},
    "moe": {"model.moe.num_experts": 4, "model.qk_norm": True},
    "packed": CHAT | {"finetune.name": "sft", "dataset.neat_pack": True, "dataset.seq_length": 256},
    "lora": CHAT | {"finetune.name": "lora", "dataset.seq_length": 128},
}


class LayoutCase(NamedTuple):
    model: str
    # None: any number above one.
    ranks: int | None
    parallel: Values


SHARDED = {"distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
SEQUENCE = {"tensor": 2, "sequence": True}
ALL_TO_ALL = {"context": 2, "context_algorithm": "all_to_all"}
LAYOUTS = {
    "data": LayoutCase("dense", None, {}),
    "sharded": LayoutCase("dense", None, SHARDED),
    "tensor": LayoutCase("dense", 2, {"tensor": 2}),
    "sequence": LayoutCase("dense", 2, SEQUENCE),
    "pipeline": LayoutCase("dense", 2, {"pipeline": 2}),
    "interleaved": LayoutCase("dense", 2, {"pipeline": 2, "virtual_pipeline": 2}),
    "context": LayoutCase("dense", 2, {"context": 2}),
    "all_to_all": LayoutCase("dense", 2, ALL_TO_ALL),
    "expert": LayoutCase("moe", 2, {"expert": 2}),
    "tensor_pipeline": LayoutCase("dense", 4, SEQUENCE | {"pipeline": 2} | SHARDED),
    "tensor_expert": LayoutCase("moe", 4, SEQUENCE | {"expert": 2}),
    # A tensor rank has one key head, which both of its context ranks need.
    "tensor_all_to_all": LayoutCase("dense", 4, SEQUENCE | ALL_TO_ALL),
    "tensor_pipeline_context": LayoutCase("dense", 8, SEQUENCE | {"pipeline": 2, "context": 2}),
}

LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 2e-2, "fp8": 5e-2}
# Rounding can break a near tie in the router, which sends a token to another expert.
ROUTED_LOSS_TOLERANCE = 1e-3
# Adam's update ignores the gradient's scale, so the losses alone would not show a wrong one.
NORM_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 2e-2, "fp8": 5e-2}
RESUMED_TOLERANCE = 1e-5
STOP_STEP = 3
# What other samples may change, as a share of what they change when nothing keeps them apart.
LEAK_TOLERANCE = 1e-3

Lines = Sequence[Mapping[str, Any]]


def losses(machine: Machine, model: str, precision: str) -> Result:
    machine.require(precision)
    return _against_the_cpu(machine, MODELS[model], model, precision)


def optimizer(machine: Machine, name: str) -> Result:
    options = {"name": name, "lr_scale": 0.2, "clip_grad": 1.0, "l2_regularization": 0.001}
    return _against_the_cpu(machine, {"optimizer": options}, "dense", machine.precisions[0])


def compiled(machine: Machine, model: str) -> Result:
    if machine.device == "npu":
        raise CheckSkippedError("layers are not compiled on an NPU")
    if machine.device == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        raise CheckSkippedError("on CPU, train.compile needs a C++ compiler")
    precision = machine.usual_precision
    keys = MODELS[model] | {"train.precision": precision, "train.loss_scale": 128}
    found, expected = (
        machine.run("runs:take_steps", keys | {"train.compile": each})[0] for each in (True, False)
    )
    for name, is_active, why, _ in found["compiled"]:
        if not is_active:
            return verdict(False, f"{name} did not run to the end: {why or 'nothing says why'}")
    result = compare_runs(found["lines"], expected["lines"], model, precision)
    return _all_of("compiled against plain", [result])


def fp8_layout(machine: Machine) -> Result:
    """Sequence parallelism is the one layout that sends FP8 values."""
    machine.require("fp8")
    return layout(machine, "sequence", ["fp8"])


def layout(machine: Machine, name: str, precisions: Sequence[str] = ()) -> Result:
    model, fewest, parallel = LAYOUTS[name]
    if machine.ranks < (fewest or 2):
        raise CheckSkippedError(f"it needs {fewest or 2} ranks, and has {machine.ranks}")
    ranks = machine.split_ranks if fewest else machine.ranks
    split = {f"parallel.{key}": value for key, value in (parallel | {"nproc": ranks}).items()}
    layers = 2 * parallel.get("virtual_pipeline", 1)
    keys = MODELS[model] | _shared_batch(machine) | {"model.num_layers": layers}
    results = []
    # A second type doubles the time, which only a fast device can spare.
    for precision in precisions or _exact_and_usual(machine)[: 2 if machine.is_full_size else 1]:
        found, expected = _train(machine, keys | split, precision), _train(machine, keys, precision)
        results.append(compare_runs(found, expected, model, precision))
    return _all_of(f"{ranks} ranks against one", results)


def packing(machine: Machine) -> Result:
    details, is_right = [], True
    # In FP8 the samples of a row share scales, which can move their last bits.
    for precision in map(value_type, _exact_and_usual(machine)):
        # Large weights, so that a token's loss depends much on what it sees.
        keys = MODELS["packed"] | {"train.precision": precision, "model.init_std": 0.1}
        (change,) = machine.run("runs:change_by_other_samples", keys)
        is_right &= change["kept_apart"] < LEAK_TOLERANCE * change["together"]
        details.append(
            f"{precision}: other samples change a sample's loss by {change['kept_apart']:.1e}, "
            f"and by {change['together']:.1e} when they are not kept apart"
        )
    return verdict(is_right, "; ".join(details))


def resume(machine: Machine) -> Result:
    ranks, precision = machine.working_ranks, machine.precisions[0]
    keys: Values = {"model.dropout": 0.1, "checkpoint.async_save": True, "parallel.nproc": ranks}
    keys |= {"parallel.distributed_optimizer": ranks > 1} | _shared_batch(machine)
    whole, parts = ({"run_dir": machine.new_folder()} for _ in range(2))
    expected = _train(machine, keys | whole, precision)
    stopped = _train(machine, keys | parts | {"train.stop_after_steps": STOP_STEP}, precision)
    found = _train(machine, keys | parts, precision)
    # A run that began again would reach the same weights, but write these lines anew.
    if len(stopped) != STOP_STEP or found[:STOP_STEP] != stopped:
        raise CheckFailedError(f"the run did not stop after step {STOP_STEP} and go on from there")
    (tensors,) = machine.run("runs:checkpoint_difference", {}, parts["run_dir"], whole["run_dir"])
    loss = _largest([a["loss"] - b["loss"] for a, b in zip(found, expected, strict=True)])
    return verdict(
        loss <= RESUMED_TOLERANCE and tensors <= RESUMED_TOLERANCE,
        f"{ranks} rank(s) with dropout, against an unbroken run: losses differ by {loss:.1e}, "
        f"weights and optimizer state by {tensors:.1e} (limit {RESUMED_TOLERANCE:.0e})",
    )


def offload(machine: Machine) -> Result:
    """Sharded and offloaded against one plain rank, and then resumed with the option changed."""
    if machine.device == "cpu":
        raise CheckSkippedError("on CPU, optimizer.offload changes nothing")
    ranks, results = machine.working_ranks, []
    plain = _shared_batch(machine) | {"optimizer.offload": False}
    sharded = plain | {"parallel.nproc": ranks, "parallel.distributed_optimizer": ranks > 1}
    for precision in _exact_and_usual(machine):
        keys = sharded | {"run_dir": machine.new_folder()}
        # On the host at first, then on the device, then on the host again.
        for is_offloaded, stop in ((True, 2 * STOP_STEP), (False, 2 * STOP_STEP + 1), (True, None)):
            start = {"optimizer.offload": is_offloaded, "train.stop_after_steps": stop}
            found = _train(machine, keys | start, precision)
        results.append(compare_runs(found, _train(machine, plain, precision), "dense", precision))
    return _all_of(f"{ranks} rank(s) against one without", results)


def compare_runs(found: Lines, expected: Lines, model: str, precision: str) -> Result:
    """Judges two runs by their lines of metrics.jsonl."""
    if [line["tokens"] for line in found] != [line["tokens"] for line in expected]:
        return verdict(False, f"{precision}: the runs trained on different numbers of tokens")
    if skipped := [line["step"] for line in (*found, *expected) if line.get("skipped")]:
        return verdict(False, f"{precision}: step {skipped[0]} overflowed")
    loss = _largest(
        [
            line.get(key, math.nan) - reference[key]
            for line, reference in zip(found, expected, strict=True)
            for key in reference
            if "loss" in key and key != "loss_scale"
        ]
    )
    # The first step's, when both runs still have the same weights.
    norm = abs(found[0]["grad_norm"] / expected[0]["grad_norm"] - 1)
    limit = max(LOSS_TOLERANCES[precision], ROUTED_LOSS_TOLERANCE if model == "moe" else 0)
    first, last = found[0]["loss"], found[-1]["loss"]
    detail = (
        f"{precision}: losses differ by {loss:.1e} (limit {limit:.0e}), "
        f"gradient norms by {norm:.1e} (limit {NORM_TOLERANCES[precision]:.0e})"
    )
    if not last < first:
        return verdict(False, f"{detail}; the loss did not fall: {first:.3f} to {last:.3f}")
    return verdict(loss <= limit and norm <= NORM_TOLERANCES[precision], detail)


def _all_of(title: str, results: Sequence[Result]) -> Result:
    details = "; ".join(result.detail for result in results)
    return verdict(all(result.status == "passed" for result in results), f"{title}, {details}")


def _against_the_cpu(machine: Machine, keys: Values, model: str, precision: str) -> Result:
    found = _train(machine, keys, precision)
    return compare_runs(found, machine.run_on_reference("runs:train", keys), model, precision)


def _train(machine: Machine, keys: Values, precision: str) -> Lines:
    # A static scale, because a dynamic one skips its first steps.
    typed = {"train.precision": precision, "train.loss_scale": 128}
    return list(machine.run("runs:train", keys | typed)[0])


def _shared_batch(machine: Machine) -> Values:
    """Every rank of every layout gets two micro-batches or more, and so has to accumulate."""
    return {"train.global_batch_size": 4 * math.lcm(machine.ranks, machine.split_ranks)}


def _exact_and_usual(machine: Machine) -> list[str]:
    """The exact type shows small faults, and the usual one has kernels of its own."""
    return list(dict.fromkeys([machine.precisions[0], machine.usual_precision]))


def _largest(differences: Sequence[float]) -> float:
    return max(math.inf if math.isnan(each) else abs(each) for each in differences)
