"""Checks of the layers' and the optimizers' kernels, at real sizes and on every device."""

from collections.abc import Sequence
from typing import Any

from launcher.doctor.machine import Machine
from launcher.doctor.results import Result, verdict

OPERATIONS = (
    "matmul",
    "add_matmul",
    "grouped_matmul",
    "add_grouped_matmul",
    "sum_of_rows",
    "rms_norm",
    "swiglu",
    "geglu",
    "clamped_swiglu",
    "rotate",
    "softmax_loss_",
    "softmax_statistics",
    "softmax_gradient_",
    "gated_delta_rule",
    "attention",
    "packed_attention",
    "window_attention",
    "capped_attention",
    "sink_attention",
)


def trials(machine: Machine) -> Result:
    """Training goes on without a kernel that fails its trial, so only this check shows it."""
    found = machine.run_on_each_device("device:kernel_outcomes", machine.precisions)
    machine.kernels = found[0]
    outcomes = [
        (use, outcome) for device in found for use, group in device.items() for outcome in group
    ]
    if broken := [f"{one['name']} ({use}): {one['why']}" for use, one in outcomes if one["broken"]]:
        return verdict(False, "\n".join(dict.fromkeys(broken)))
    active = dict.fromkeys(outcome["name"] for _, outcome in outcomes if outcome["active"])
    return verdict(True, f"none was rejected. In use: {', '.join(active) or 'plain torch only'}")


def layer(machine: Machine, operation: str) -> Result:
    arguments = (operation, machine.value_types, machine.is_full_size)
    return _judge(machine.run_on_each_device("layer_kernels:errors", *arguments))


def fp8_matmuls(machine: Machine) -> Result:
    machine.require("fp8")
    return _judge(machine.run_on_each_device("fp8_kernels:errors", machine.is_full_size))


def update(machine: Machine, name: str) -> Result:
    arguments = (name, machine.value_types, machine.is_full_size)
    return _judge(machine.run_on_each_device("update_kernels:errors", *arguments))


def _judge(by_device: Sequence[Sequence[dict[str, Any]]]) -> Result:
    """Each finding has a `case`, a `precision`, an `error` and its `limit`."""
    wrong = [
        f"{found['case']}, {found['precision']}, device {index}: off by {found['error']:.1e} "
        f"(limit {found['limit']:.0e})"
        for index, findings in enumerate(by_device)
        for found in findings
        if not found["error"] <= found["limit"]
    ]
    if wrong:
        return verdict(False, "\n".join(wrong))
    largest: dict[str, float] = {}
    for found in (found for findings in by_device for found in findings):
        largest[found["precision"]] = max(largest.get(found["precision"], 0.0), found["error"])
    errors = ", ".join(f"{error:.0e} in {precision}" for precision, error in largest.items())
    cases = "; ".join(dict.fromkeys(found["case"] for found in by_device[0]))
    return verdict(True, f"off by at most {errors} ({cases})")
