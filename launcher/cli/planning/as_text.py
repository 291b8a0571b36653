"""A plan as text for the terminal."""

import argparse
import shlex
import shutil
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any

from launcher.cli.planning.as_json import device_hours, tokens_in
from launcher.options.model import ModelOptions
from launcher.planning.duration import Interval, Speed
from launcher.planning.host_memory import rank_host_bytes
from launcher.planning.layout_search import (
    USABLE_SHARE,
    FittingLayout,
    pipeline_idle_share,
)
from launcher.planning.plan import (
    Plan,
    tokenizer_origin,
    weights_origin,
)
from launcher.planning.stages import stage_layers
from launcher.units import bytes_text, count_text, counted, duration_text

LAYOUTS_SHOWN = 10
SOURCES_SHOWN = 20
LABEL_WIDTH = 11
PART_LABELS = {
    "ema": "EMA",
    "fp8_weights": "FP8 weights",
    "teacher_pass": "more in the teacher's pass",
}


def teacher_lines(teacher: dict[str, Any] | None) -> list[str]:
    if teacher is None:
        return []
    size, each = teacher["bytes_on_disk"], f"{teacher['bytes_per_token']:,} bytes a trained token"
    on_disk = f"{each} on disk; their total is known once `preview` has cached the data"
    if size is not None:
        about = "at most about" if teacher["is_upper_bound"] else "about"
        on_disk = f"{about} {bytes_text(size)} on disk, at {each}"
    return [
        f"{teacher['path']}, {count_text(teacher['parameters'])} parameters",
        f"its pass takes about {bytes_text(teacher['memory_bytes_per_rank'])} on the fullest rank",
        f"its log-probabilities take {on_disk}",
    ]


def say(label: str, *lines: str) -> None:
    width = max(60, shutil.get_terminal_size((100, 0)).columns)
    for line in filter(None, lines):
        print(
            textwrap.fill(
                line,
                width,
                initial_indent=label.ljust(LABEL_WIDTH),
                subsequent_indent=" " * (LABEL_WIDTH + 2),
                break_long_words=False,
                break_on_hyphens=False,
            )
        )
        label = ""


def print_plan(plan: Plan, total_steps: int | None, options: argparse.Namespace) -> None:
    config = plan.config
    dataset, train = config.dataset, config.train
    say("Model", *_model_lines(plan))
    say("Weights", weights_origin(config))
    say("Branch", f"of {parent}" if (parent := config.checkpoint.branch_from) else "")
    say("Tokenizer", tokenizer_origin(config))
    kind, unit = config.finetune.row_kind, config.finetune.row_noun
    say(
        "Data",
        f"{', '.join(dataset.paths) or dataset.name} ({kind}{', packed' * dataset.pack})",
    )
    is_guessed = train.device == "auto" and not options.accelerator
    origin = " (assumed from this machine; set train.device)" * is_guessed
    say("Device", f"{plan.device}{origin}, {plan.precision}", *_fp8_lines(plan))
    say("Layout", *_layout_lines(plan))
    at_most = "up to " if config.finetune.is_instruction_dataset else ""
    say(
        "Batch",
        f"{counted(train.global_batch_size, unit)} = {config.parallel.data_parallel} data "
        f"x {counted(plan.micro_batches, 'micro-batch', 'micro-batches')} "
        f"x {counted(train.micro_batch_size, unit)}",
        f"{at_most}{config.tokens_in_row:,} tokens a {unit}, "
        f"{at_most}{plan.tokens_per_step:,} a step",
        f"that is the largest batch: {train.batch_sizes}" if train.batch_schedule else "",
    )
    epochs = [] if train.epochs is None else [counted(train.epochs, "epoch")]
    if total_steps is None:
        say("Length", f"{epochs[0]}; the data fixes the step count")
    else:
        tokens = f"{at_most}{count_text(tokens_in(plan, total_steps))} tokens"
        say("Length", ", ".join([*epochs, counted(total_steps, "step"), tokens]))
    say(
        "Optimizer",
        f"{config.optimizer.name}, peak rate {plan.peak_lr:g}, {config.schedule.name} schedule",
    )
    if options.patches and plan.patches:
        say("Patches", *(f"{patch.name}: {patch.reason}" for patch in plan.patches))
    else:
        say("Patches", f"{len(plan.patches)}, which --patches explains" if plan.patches else "none")
    stage = f" (pipeline stage {plan.memory.stage})" if config.parallel.pipeline > 1 else ""
    say(
        "Memory",
        f"about {bytes_text(plan.memory.total)} on the fullest rank{stage}",
        *_part_lines(plan.memory.parts),
    )
    if plan.memory.offloaded:
        on_host = rank_host_bytes(plan)
        say(
            "Host",
            f"about {bytes_text(on_host)} for that rank, and "
            f"{bytes_text(config.parallel.nproc * on_host)} for a node. Offloaded and pinned:",
            *_part_lines(plan.memory.offloaded),
        )


def source_lines(plan: Plan, sources: list[dict[str, Any]] | None) -> list[str]:
    if sources is None:
        is_blend = len(plan.config.dataset.paths) > 1
        return ["their tokens and epochs are known once `preview` has cached the data"] * is_blend
    lines = [
        f"{each['name']}: {count_text(each['tokens'])} tokens, {each['epochs']:,.2f} epochs"
        for each in sources[:SOURCES_SHOWN]
    ]
    return lines + [f"--json lists {len(sources) - len(lines)} more"] * (len(sources) > len(lines))


def _range_text(ends: Interval, text: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(text, ends)))


def time_lines(
    plan: Plan, total_steps: int | None, speed: Speed | None, options: argparse.Namespace
) -> list[str]:
    if speed is None:
        return ["unknown; give --tokens-per-s from a short run, or name an --accelerator"]
    step = _range_text(speed.seconds_for(plan.tokens_per_step), "{:.3g}".format)
    lines = [f"{step} s a step, at {_range_text(speed.tokens_per_s, count_text)} tokens/s"]
    if total_steps is not None:
        seconds = speed.seconds_for(tokens_in(plan, total_steps))
        hours = _range_text(device_hours(plan, seconds), count_text)
        lines.insert(0, f"{_range_text(seconds, duration_text)}; {hours} device-hours")
    if plan.config.finetune.is_instruction_dataset:
        lines[0] += ", if every row is full"
    if speed.mfu is not None:
        whose = "an" if speed.is_measured else "an assumed"
        lines.append(
            f"{whose} MFU of {_range_text(speed.mfu, '{:.0%}'.format)} of the "
            f"{speed.accelerator}'s {speed.peak_teraflops:,.0f} TFLOP/s"
        )
        flags = ["--accelerator"] * (not options.accelerator)
        flags += ["a measured --tokens-per-s"] * (not speed.is_measured)
        lines.append(f"for your own devices, give {' or '.join(flags)}" if flags else "")
    return lines


def _part_lines(parts: dict[str, int]) -> list[str]:
    return [
        f"{bytes_text(size):>11}  {PART_LABELS.get(name, name.replace('_', ' '))}"
        for name, size in parts.items()
        if size
    ]


def _widths(model: ModelOptions) -> str:
    moe, widths = model.moe, {"a head": model.head_size}
    if moe is None or moe.dense_layers:
        widths["the MLP"] = model.ffn_hidden_size
    if moe is not None:
        widths["an expert"] = moe.ffn_hidden_size
    return "widths: " + ", ".join(f"{width} in {part}" for part, width in widths.items())


def _model_lines(plan: Plan) -> list[str]:
    config, model = plan.config, plan.config.model
    lines = [
        model.name,
        f"{counted(model.num_layers, 'layer')} of width {model.hidden_size}, "
        f"{counted(model.num_heads, 'head')}, vocabulary {model.vocab_size or 'unknown'}",
        "on transformers' own layers" if model.is_on_transformers else _widths(model),
        f"{plan.parameters:,} parameters ({count_text(plan.parameters)})",
    ]
    if model.num_mtp_layers:
        ahead = counted(model.num_mtp_layers, "more layer")
        lines.append(
            f"of them {count_text(plan.mtp_parameters)} in {ahead} for multi-token prediction"
        )
    if model.layer_pattern != ("full",):
        window = f"with a window of {model.sliding_window}"
        names = {"full": "full", "sliding": window, "linear": "delta net"}
        types = Counter(names[model.layer_type(number)] for number in range(model.num_layers))
        lines.append("attention: " + ", ".join(f"{count} {name}" for name, count in types.items()))
    if model.moe:
        lines.append(
            f"{count_text(plan.active_parameters)} active for each token: "
            f"{model.moe.top_k} of {model.moe.num_experts} experts"
            + (", and a shared one" if model.moe.shared_ffn_hidden_size else "")
        )
    if config.finetune.lora:
        share = plan.trainable_parameters / plan.parameters
        whole = ", ".join(config.finetune.lora.also_train or ())
        trained = f"trained in adapters and {whole}" if whole else "more in adapters"
        lines.append(f"frozen, with {plan.trainable_parameters:,} {trained} ({share:.2%})")
    if plan.nf4_parameters:
        lines.append(
            f"its linear layers take {bytes_text(plan.nf4_bytes)} in nf4, "
            f"{plan.nf4_bytes / (2 * plan.nf4_parameters):.2f} of their size in bf16"
        )
    if model.spec:
        lines.append("counted for the built-in layers, which model.spec replaces")
    return lines


def _fp8_lines(plan: Plan) -> list[str]:
    if plan.precision != "fp8":
        return []
    needs = {
        "cpu": "on a CPU that is for checking numbers, and slower than bf16",
        "cuda": "it needs compute capability 8.9 or above",
        "npu": "it needs Ascend 950 or later",
    }
    share = plan.fp8_flops_per_token / plan.flops_per_token
    return [f"{share:.0%} of the FLOPs in FP8, the rest in bf16; {needs[plan.device]}"]


def _layout_lines(plan: Plan) -> list[str]:
    config, parallel = plan.config, plan.config.parallel
    switches = {
        f"experts over {parallel.expert} ranks": parallel.expert > 1,
        f"context by {parallel.context_algorithm}": parallel.context > 1,
        "sequence parallel": parallel.sequence,
        "sharded optimizer": parallel.distributed_optimizer,
        f"{config.train.recompute} recompute": config.train.recompute != "none",
    }
    lines = [
        f"{counted(parallel.world_size, 'rank')} on {counted(parallel.nnodes, 'node')} = "
        f"{parallel.data_parallel} data x {parallel.tensor} tensor "
        f"x {parallel.pipeline} pipeline x {parallel.context} context",
        ", ".join(name for name, is_on in switches.items() if is_on),
    ]
    if parallel.pipeline > 1:
        layers = stage_layers(config)
        shares = ", ".join(map(str, layers if len(set(layers)) > 1 else layers[:1]))
        chunks = f" in {parallel.virtual_pipeline} chunks" * (parallel.virtual_pipeline > 1)
        idle = pipeline_idle_share(config)
        lines.append(f"layers on each stage: {shares}{chunks}; idle for {idle:.0%} of a step")
    return lines


def print_layouts(plan: Plan, layouts: list[FittingLayout], device_bytes: int) -> None:
    config = plan.config
    fits = plan.memory.total <= USABLE_SHARE * device_bytes
    print(
        f"\nThis layout {'fits' if fits else 'does not fit'} in {USABLE_SHARE:.0%} of "
        f"{bytes_text(device_bytes)}."
    )
    scope = (
        f"{counted(config.parallel.world_size, 'rank')} and a global batch of "
        f"{config.train.global_batch_size}"
    )
    if not layouts:
        print(
            f"No layout of {scope} fits. Try more ranks (parallel.nnodes, parallel.nproc), "
            "a shorter dataset.seq_length, or finetune=lora."
        )
        return
    print(f"Layouts that fit, for {scope}, the likely fastest first:\n")
    rows: list[list[object]] = [
        ["data", "tensor", "pipeline", "context", "expert", "micro-batch", "recompute", "idle"]
    ]
    rows[0].append("memory")
    any_offloads = any(layout.config.optimizer.offload for layout in layouts[:LAYOUTS_SHOWN])
    rows[0] += ["offload"] * any_offloads
    for layout in layouts[:LAYOUTS_SHOWN]:
        parallel, train = layout.config.parallel, layout.config.train
        chunks = parallel.virtual_pipeline
        pipeline = f"{parallel.pipeline}{f' in {chunks} chunks' * (chunks > 1)}"
        context = f"{parallel.context}{' all_to_all' * parallel.exchanges_heads}"
        rows.append(
            [
                *(parallel.data_parallel, parallel.tensor, pipeline, context),
                *(parallel.expert, train.micro_batch_size, train.recompute),
                *(f"{pipeline_idle_share(layout.config):.0%}", bytes_text(layout.memory_bytes)),
                *["yes" if layout.config.optimizer.offload else "no"] * any_offloads,
            ]
        )
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        print("".join(str(cell).rjust(width + 2) for cell, width in zip(row, widths, strict=True)))
    if len(layouts) > LAYOUTS_SHOWN:
        print(f"  --json lists {len(layouts) - LAYOUTS_SHOWN} more")
    print(f"\nFor the first, add:\n  {shlex.join(layouts[0].overrides)}")
