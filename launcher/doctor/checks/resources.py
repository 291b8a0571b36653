"""Checks that measure: memory against the plan, speed, and the links between the ranks."""

import statistics
from typing import Any

from launcher.doctor.machine import Machine
from launcher.doctor.pool import RanksHungError
from launcher.doctor.results import CheckSkippedError, Result, verdict
from launcher.options.values import Values
from launcher.units import bytes_text, count_text

MODELS = ("dense", "moe")
MEMORY_TOLERANCE = 0.25
# These compile kernels and grow the heap.
WARM_UP_STEPS = 2


def all_reduce(machine: Machine) -> Result:
    if (ranks := machine.ranks) == 1:
        raise CheckSkippedError("it needs 2 ranks, and has 1")
    size = 2**28 if machine.is_full_size else 2**24
    try:
        found = machine.run("collectives:all_reduce", {"parallel.nproc": ranks}, size)
    except RanksHungError:
        # Every layout would wait as long again.
        machine.collectives_hang = True
        raise
    if wrong := [str(index) for index, each in enumerate(found) if not each["is_right"]]:
        return verdict(False, f"rank {', '.join(wrong)} got a wrong sum")
    # What each link carries in a ring, which can be compared with the hardware's figure.
    bandwidth = size / max(each["seconds"] for each in found) * 2 * (ranks - 1) / ranks
    return verdict(
        True,
        f"bus bandwidth {bandwidth / 1e9:.2f} GB/s, for {bytes_text(size)} over {ranks} ranks",
        bus_bytes_per_s=bandwidth,
    )


def memory(machine: Machine, model: str) -> Result:
    found = _measure(machine, model)
    peak, planned = max(each["peak_bytes"] for each in found), found[0]["planned_bytes"]
    return verdict(
        abs(planned - peak) <= MEMORY_TOLERANCE * peak,
        f"peak {bytes_text(peak)}, and plan says {bytes_text(planned)} "
        f"(limit {MEMORY_TOLERANCE:.0%} apart)",
        peak_bytes=peak,
        planned_bytes=planned,
    )


def speed(machine: Machine, model: str) -> Result:
    """A slow machine passes. The figures count only if the run learned."""
    ranks = _measure(machine, model)
    found, lines = ranks[0], ranks[0]["lines"]
    first, last = lines[0]["loss"], lines[-1]["loss"]
    if not last < first:
        return verdict(False, f"the loss did not fall: {first:.3f} to {last:.3f}")
    tokens_per_s = statistics.median(line["tokens_per_s"] for line in lines[WARM_UP_STEPS:])
    teraflops = tokens_per_s * found["flops_per_token"] / len(ranks) / 1e12
    mfu = teraflops / found["peak_teraflops"]
    return verdict(
        True,
        f"{tokens_per_s:,.0f} tokens/s, MFU {mfu:.0%} of {found['peak_teraflops']:.3g} TFLOP/s: "
        f"{count_text(found['parameters'])} parameters, {machine.usual_precision}, "
        f"{len(ranks)} rank(s)",
        tokens_per_s=tokens_per_s,
        teraflops_per_rank=teraflops,
        mfu=mfu,
    )


def _measure(machine: Machine, model: str) -> list[dict[str, Any]]:
    keys = _measured_run(model, machine.is_full_size, machine.working_ranks)
    keys["train.precision"] = machine.usual_precision
    keys["train.loss_scale"] = 128 if machine.usual_precision == "fp16" else None
    keys["train.compile"] = "auto"
    # These models are wider than the small one that the rate was chosen for.
    keys["optimizer.lr_scale"] = 0.1 * machine.settings.optimizer.get("lr_scale", 1.0)
    return machine.run("resources:measure", keys)


def _measured_run(model: str, is_full_size: bool, ranks: int) -> Values:
    """About 7 GiB on each device at full size, and otherwise 300 MiB."""
    width, rows = (2048, 4) if is_full_size else (512, 1)
    keys: Values = {
        "model.num_layers": 4,
        "model.hidden_size": width,
        "model.head_size": 128,
        "model.num_heads": width // 128,
        "model.num_query_groups": width // 512,
        "model.ffn_hidden_size": 4 * width,
        "dataset.seq_length": 2048 if is_full_size else 64,
        "train.steps": 12 if is_full_size else 4,
        "train.micro_batch_size": min(rows, 2),
        "train.global_batch_size": rows * ranks,
        "parallel.nproc": ranks,
    }
    if model == "moe":
        keys |= {"model.moe.num_experts": 8, "model.moe.ffn_hidden_size": width // 2}
    return keys
