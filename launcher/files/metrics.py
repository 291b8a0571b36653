"""The keys of metrics.jsonl: which are the loop's own, and which are an objective's metrics."""

import re

# They measure the machine, so they differ between two runs that learn the same.
MEASURED_KEYS = (
    *("tokens_per_s", "tflops", "mfu", "peak_memory_bytes"),
    *("data_seconds", "passes_seconds", "update_seconds"),
)
# What the loop writes about a step. An objective's metrics stand beside them.
LOOP_KEYS = (
    *("step", "loss", "lr", "grad_norm", "loss_scale", "skipped"),
    *("tokens", *MEASURED_KEYS),
    *("balancing_loss", "sequence_balancing_loss", "expert_load_max", "expert_load_min"),
    "mtp_loss",
)
HELD_OUT_PREFIXES = ("val_", "test_", "initial_val_")


def is_metric_name(name: object) -> bool:
    """Whether an objective may use it: neither it nor its held-out forms can be another key."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) is not None
        and name not in LOOP_KEYS
        and not name.startswith(HELD_OUT_PREFIXES)
        and not name.endswith("_ema")
    )
