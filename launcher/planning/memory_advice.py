"""What to tell a user whose run is too large for its device, before it starts or after it fails."""

import shlex
from dataclasses import dataclass

from launcher.planning.host_memory import rank_host_bytes, usable_memory
from launcher.planning.layout_search import USABLE_SHARE, fitting_layouts
from launcher.planning.plan import Plan, make_plan, with_vocabulary
from launcher.schema import Config
from launcher.units import bytes_text

# After a layout has failed, the estimate for the next must be at most this share of its own.
SHARE_AFTER_FAILURE = 0.8
# `eval` builds the model as training does, but no optimizer, and keeps no activations.
PARTS_IN_EVAL = ("weights", "gradients", "master_weights")


@dataclass(frozen=True)
class Capacity:
    """A rank's device, the precision that it computes in, and the memory that it has."""

    device: str
    precision: str
    memory_bytes: int

    @classmethod
    def of_cpu(cls, config: Config) -> "Capacity":
        """The node's ranks share its memory."""
        precision = "fp32" if config.train.precision == "auto" else config.train.precision
        return cls("cpu", precision, usable_memory() // config.parallel.nproc)

    def plan(self, config: Config) -> Plan:
        train = config.train.model_copy(update={"precision": self.precision})
        return make_plan(config.model_copy(update={"train": train}), self.device)


def warning_before_start(config: Config, capacity: Capacity, trains: bool = True) -> str | None:
    """None when the plan fits."""
    needed = _needed(config, capacity, trains)
    if needed <= USABLE_SHARE * capacity.memory_bytes:
        return _host_warning(config, capacity) if trains else None
    budget = capacity.memory_bytes
    advice = _layout_advice(config, capacity, budget) if trains else _eval_advice(capacity)
    return f"The run may run out of memory. {_comparison(needed, capacity)} {advice}"


def _host_warning(config: Config, capacity: Capacity) -> str | None:
    plan = capacity.plan(config)
    if plan.memory.offloaded and config.parallel.nproc * rank_host_bytes(plan) > usable_memory():
        return f"The host may run out of memory. {host_advice(config, capacity.device)}"
    return None


def advice_after_failure(config: Config, capacity: Capacity, trains: bool = True) -> str:
    """For a device whose memory ran out, even though the estimate may have fitted."""
    needed = _needed(config, capacity, trains)
    advice = _comparison(needed, capacity)
    if needed <= USABLE_SHARE * capacity.memory_bytes:
        advice += " So the estimate is too low, or another process holds some of it."
    budget = min(capacity.memory_bytes, int(SHARE_AFTER_FAILURE * needed / USABLE_SHARE))
    remedy = _layout_advice(config, capacity, budget) if trains else _eval_advice(capacity)
    return f"{advice} {remedy}"


def host_advice(config: Config, device: str) -> str:
    """For a host whose memory ran out."""
    if device == "cpu":
        return advice_after_failure(config, Capacity.of_cpu(config))
    ranks = config.parallel.nproc
    needed = ranks * rank_host_bytes(make_plan(config, device))
    remedies = ["checkpoint.async_save=false"] * config.checkpoint.async_save
    if config.optimizer.offload:
        is_replicated = config.parallel.data_parallel * config.parallel.context > 1
        if is_replicated and not config.parallel.distributed_optimizer:
            remedies += ["parallel.distributed_optimizer=true"]
        remedies += ["optimizer.offload=false"]
    remedies += ["a lower dataset.workers"] * bool(config.dataset.workers)
    remedies += ["more memory for the job (under Slurm, hydra.launcher.mem_gb or --mem)"]
    return (
        f"The node's {ranks} rank(s) need about {bytes_text(needed)} of host memory, and may use "
        f"{bytes_text(usable_memory())}. Try {', or '.join(remedies)}."
    )


def _needed(config: Config, capacity: Capacity, trains: bool) -> int:
    memory = capacity.plan(config).memory
    return memory.total if trains else sum(memory.parts[part] for part in PARTS_IN_EVAL)


def _comparison(needed: int, capacity: Capacity) -> str:
    size = bytes_text(capacity.memory_bytes)
    has = f"its {capacity.device.upper()} device has {size}"
    if capacity.device == "cpu":
        has = f"its share of the machine's memory is {size}"
    return f"A rank needs about {bytes_text(needed)}, and {has}."


def _eval_advice(capacity: Capacity) -> str:
    if capacity.device == "cpu":
        # More ranks on one machine's CPU would only share the same memory.
        return "Split the model over more nodes (parallel.nnodes, parallel.pipeline)."
    return "Split the model further (parallel.tensor, parallel.pipeline), or use train.device=cpu."


def _layout_advice(config: Config, capacity: Capacity, budget: int) -> str:
    layouts = fitting_layouts(with_vocabulary(config), capacity.device, capacity.precision, budget)
    if layouts:
        needs = bytes_text(layouts[0].memory_bytes)
        if (best := layouts[0].config).optimizer.offload:
            on_host = best.parallel.nproc * rank_host_bytes(capacity.plan(best))
            needs += f", and {bytes_text(on_host)} of each node's host memory"
        return f"For a layout that needs about {needs}, add:\n  {shlex.join(layouts[0].overrides)}"
    # More ranks on one machine's CPU would only share the same memory.
    more = "nodes (parallel.nnodes)"
    if capacity.device != "cpu":
        more = "ranks (parallel.nproc, parallel.nnodes)"
    lora = "" if config.finetune.lora else f", finetune={config.finetune.name_with_adapters}"
    if config.finetune.lora and not config.finetune.lora.base_precision:
        lora = "" if config.model.is_on_transformers else ", finetune.lora.base_precision=nf4"
    outcome = "fits" if budget == capacity.memory_bytes else "needs much less"
    return (
        f"No layout of {config.parallel.world_size} rank(s) {outcome}. "
        f"Try more {more}{lora}, or a shorter dataset.seq_length."
    )
