"""Check a config, and show its model, layout, batch, memory and time.

It takes the same overrides as training, but starts nothing and needs none of
the hardware. To plan for another machine, set train.device or --accelerator.
The time is an estimate, unless you give --mfu or --tokens-per-s from a run.
"""

import argparse
import json
import logging
import math
import re
import shlex
import shutil
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from launcher.cli.arguments import command_parser, number_argument
from launcher.cli.compose import compose_config
from launcher.devices import guess_device
from launcher.errors import UserError
from launcher.hiding import with_hidden_variables
from launcher.launch.preflight import check_branch_if_here
from launcher.options.model import ModelOptions
from launcher.planning.accelerators import ACCELERATORS
from launcher.planning.duration import Interval, Speed, estimate_speed
from launcher.planning.host_memory import rank_host_bytes
from launcher.planning.layout_search import (
    USABLE_SHARE,
    FittingLayout,
    fitting_layouts,
    pipeline_idle_share,
)
from launcher.planning.plan import (
    Plan,
    make_plan,
    tokenizer_origin,
    weights_origin,
    with_vocabulary,
)
from launcher.planning.stages import stage_layers
from launcher.schema import PLANNED
from launcher.train.start.inputs import cached_data, check_teacher, check_weights_folder
from launcher.train.start.length_warnings import doubts_about_length, doubts_about_repeats
from launcher.units import bytes_text, count_text, duration_text
from launcher.weights.reference import named_reference

LAYOUTS_SHOWN = 10
SOURCES_SHOWN = 20
LABEL_WIDTH = 11
PART_LABELS = {
    "ema": "EMA",
    "fp8_weights": "FP8 weights",
    "teacher_pass": "more in the teacher's pass",
}

log = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "plan",
        __doc__,
        "[options] [overrides]",
        example="experiment=pretrain_8gpu --device-memory 80GB",
    )
    add = parser.add_argument
    add(
        "--json", action="store_true", help="print the plan and the whole config as one JSON object"
    )
    add(
        "--patches",
        action="store_true",
        help="list each patch of Megatron that the run needs, with its reason",
    )
    add(
        "--device-memory",
        type=parse_size,
        metavar="SIZE",
        help="say whether the run fits in 90%% of a device of this size, and list the layouts of"
        " the same ranks that do. 80, 80GB and 80GiB all mean 80 GiB",
    )
    add(
        "--accelerator",
        type=_accelerator_name,
        metavar="NAME",
        help=f"the device to estimate the time for: {', '.join(ACCELERATORS)}. "
        "Under train.device=auto it also chooses CUDA or NPU (default: H100 on CUDA, 910B on NPU)",
    )
    speed = parser.add_mutually_exclusive_group().add_argument
    speed(
        "--mfu",
        type=number_argument(float, "above 0 and at most 1, such as 0.4", lambda mfu: 0 < mfu <= 1),
        metavar="SHARE",
        help="the share of the device's peak speed that a run has reached, such as 0.42. Use it"
        " to carry a measured speed over to more ranks",
    )
    speed(
        "--tokens-per-s",
        type=number_argument(float, "at least 0.001", lambda speed: 1e-3 <= speed < math.inf),
        metavar="N",
        help="the measured speed of all ranks together, as a run logs it. This works for any "
        "device, also a CPU",
    )
    add(
        "--sbatch",
        action="store_true",
        help="print only the batch script that a launch with hydra/launcher=slurm would submit",
    )
    return parser


def main(arguments: list[str]) -> int:
    options, overrides = make_parser().parse_known_args(arguments)
    if options.sbatch:
        if any(value for flag, value in vars(options).items() if flag != "sbatch"):
            raise UserError("--sbatch: it prints only the script. Leave out the other flags")
        from launcher.cli.hydra.sweep.sbatch import sbatch_script

        print(sbatch_script(overrides), end="")
        return 0
    config = compose_config(overrides, PLANNED)
    device = guess_device(config.train.device)
    if options.accelerator and config.train.device == "auto":
        device = ACCELERATORS[options.accelerator].device
    check_teacher(config)
    plan = make_plan(config, device)
    speed = estimate_speed(plan, options.accelerator, options.mfu, options.tokens_per_s)
    warnings = [*plan.warnings, *check_weights_folder(config), *check_branch_if_here(config)]
    total_steps, sources = config.train.planned_steps(config.dataset.seq_length), None
    if (data := cached_data(config)) is not None:
        total_steps = data.total_steps
        sources = data.course.usage(max(total_steps, data.course.start.step), estimate=True)
        warnings += doubts_about_length(config, total_steps, data.steps_per_epoch)
        warnings += doubts_about_repeats(config, sources)
    plan = replace(plan, warnings=warnings)
    teacher = _teacher_as_json(plan, total_steps, data)
    layouts = None
    if options.device_memory:
        layouts = fitting_layouts(
            with_vocabulary(config), plan.device, plan.precision, options.device_memory
        )
    if options.json:
        document = _as_json(plan, total_steps, speed, layouts)
        print(json.dumps(document | {"sources": sources, "teacher": teacher}, indent=2))
    else:
        _print_plan(plan, total_steps, options)
        _say("Teacher", *_teacher_lines(teacher))
        _say("Sources", *_source_lines(plan, sources))
        _say("Time", *_time_lines(plan, total_steps, speed, options))
        if layouts is not None:
            _print_layouts(plan, layouts, options.device_memory)
    for warning in plan.warnings:
        log.warning("%s", warning)
    return 0


def parse_size(text: str) -> int:
    """Memory is sold in powers of two, so 80, 80GB and 80GiB are all the same."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([MGT])(?:i?B)?)?", text, re.IGNORECASE)
    size = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or "G").upper())) if match else 0
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 512MB")
    return size


def _accelerator_name(text: str) -> str:
    names = {name.lower(): name for name in ACCELERATORS}
    if name := names.get(re.sub(r"^(nvidia|ascend)-?", "", re.sub("[ _]", "-", text.lower()))):
        return name
    raise argparse.ArgumentTypeError(
        f"{text!r} is none of {', '.join(ACCELERATORS)}. For another, give --tokens-per-s"
    )


def _as_json(
    plan: Plan, total_steps: int | None, speed: Speed | None, layouts: list[FittingLayout] | None
) -> dict[str, Any]:
    parallel = plan.config.parallel
    document = {
        "format_version": 1,
        "config": with_hidden_variables(plan.config.model_dump(mode="json")),
        "device": plan.device,
        "precision": plan.precision,
        "weights": weights_origin(plan.config),
        "tokenizer": tokenizer_origin(plan.config),
        "total_steps": total_steps,
        "total_tokens": None if total_steps is None else _tokens_in(plan, total_steps),
        "world_size": parallel.world_size,
        "data_parallel": parallel.data_parallel,
        "micro_batches": plan.micro_batches,
        "tokens_per_step": plan.tokens_per_step,
        "peak_lr": plan.peak_lr,
        "patches": [
            {"name": patch.name, "reason": patch.reason, "targets": list(patch.targets)}
            for patch in plan.patches
        ],
        "parameters": plan.parameters,
        "trainable_parameters": plan.trainable_parameters,
        "active_parameters": plan.active_parameters,
        "nf4_parameters": plan.nf4_parameters,
        "nf4_bytes": plan.nf4_bytes,
        "flops_per_token": plan.flops_per_token,
        "fp8_flops_per_token": plan.fp8_flops_per_token,
        "memory_bytes_per_rank": plan.memory.total,
        "memory_parts": plan.memory.parts,
        "offloaded_parts": plan.memory.offloaded,
        "host_bytes_per_rank": rank_host_bytes(plan),
        "fullest_stage": plan.memory.stage,
        "time": None if speed is None else _time_as_json(plan, total_steps, speed),
        "warnings": plan.warnings,
    }
    if layouts is not None:
        document["layouts"] = [
            {
                "overrides": layout.overrides,
                "memory_bytes_per_rank": layout.memory_bytes,
                "pipeline_idle_share": pipeline_idle_share(layout.config),
            }
            for layout in layouts
        ]
    return document


def _teacher_as_json(plan: Plan, total_steps: int | None, data: Any) -> dict[str, Any] | None:
    """Until the data is cached, its size on disk counts every row as new and full."""
    if (teacher := plan.teacher) is None:
        return None
    tokens = None
    if data is not None:
        from launcher.train.start.stored_tokens import stored_tokens

        tokens = stored_tokens(data)
    elif total_steps is not None:
        held_out = plan.config.train.most_evaluated_rows * plan.config.tokens_in_row
        tokens = _tokens_in(plan, total_steps) + held_out
    return {
        "path": named_reference(plan.config),
        "parameters": teacher.parameters,
        "memory_bytes_per_rank": teacher.memory.total,
        "bytes_per_token": teacher.bytes_per_token,
        "bytes_on_disk": tokens and tokens * teacher.bytes_per_token,
        "is_upper_bound": data is None,
    }


def _teacher_lines(teacher: dict[str, Any] | None) -> list[str]:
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


def _time_as_json(plan: Plan, total_steps: int | None, speed: Speed) -> dict[str, Any]:
    seconds = None if total_steps is None else speed.seconds_for(_tokens_in(plan, total_steps))
    return vars(speed) | {
        "seconds_per_step": speed.seconds_for(plan.tokens_per_step),
        "seconds": seconds,
        "device_hours": seconds and _device_hours(plan, seconds),
    }


def _device_hours(plan: Plan, seconds: Interval) -> Interval:
    return Interval(*(each / 3600 * plan.config.parallel.world_size for each in seconds))


def _tokens_in(plan: Plan, steps: int) -> int:
    return plan.config.train.batch_sizes.rows_in(steps) * plan.config.tokens_in_row


def _say(label: str, *lines: str) -> None:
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


def _counted(count: float, noun: str, plural: str = "") -> str:
    number = f"{count:,}" if isinstance(count, int) else f"{count:g}"
    return f"{number} {noun if count == 1 else plural or noun + 's'}"


def _print_plan(plan: Plan, total_steps: int | None, options: argparse.Namespace) -> None:
    config = plan.config
    dataset, train = config.dataset, config.train
    _say("Model", *_model_lines(plan))
    _say("Weights", weights_origin(config))
    _say("Branch", f"of {parent}" if (parent := config.checkpoint.branch_from) else "")
    _say("Tokenizer", tokenizer_origin(config))
    kind, unit = config.finetune.row_kind, config.finetune.row_noun
    _say(
        "Data",
        f"{', '.join(dataset.paths) or dataset.name} ({kind}{', packed' * dataset.pack})",
    )
    is_guessed = train.device == "auto" and not options.accelerator
    origin = " (assumed from this machine; set train.device)" * is_guessed
    _say("Device", f"{plan.device}{origin}, {plan.precision}", *_fp8_lines(plan))
    _say("Layout", *_layout_lines(plan))
    at_most = "up to " if config.finetune.is_instruction_dataset else ""
    _say(
        "Batch",
        f"{_counted(train.global_batch_size, unit)} = {config.parallel.data_parallel} data "
        f"x {_counted(plan.micro_batches, 'micro-batch', 'micro-batches')} "
        f"x {_counted(train.micro_batch_size, unit)}",
        f"{at_most}{config.tokens_in_row:,} tokens a {unit}, "
        f"{at_most}{plan.tokens_per_step:,} a step",
        f"that is the largest batch: {train.batch_sizes}" if train.batch_schedule else "",
    )
    epochs = [] if train.epochs is None else [_counted(train.epochs, "epoch")]
    if total_steps is None:
        _say("Length", f"{epochs[0]}; the data fixes the step count")
    else:
        tokens = f"{at_most}{count_text(_tokens_in(plan, total_steps))} tokens"
        _say("Length", ", ".join([*epochs, _counted(total_steps, "step"), tokens]))
    _say(
        "Optimizer",
        f"{config.optimizer.name}, peak rate {plan.peak_lr:g}, {config.schedule.name} schedule",
    )
    if options.patches and plan.patches:
        _say("Patches", *(f"{patch.name}: {patch.reason}" for patch in plan.patches))
    else:
        _say(
            "Patches", f"{len(plan.patches)}, which --patches explains" if plan.patches else "none"
        )
    stage = f" (pipeline stage {plan.memory.stage})" if config.parallel.pipeline > 1 else ""
    _say(
        "Memory",
        f"about {bytes_text(plan.memory.total)} on the fullest rank{stage}",
        *_part_lines(plan.memory.parts),
    )
    if plan.memory.offloaded:
        on_host = rank_host_bytes(plan)
        _say(
            "Host",
            f"about {bytes_text(on_host)} for that rank, and "
            f"{bytes_text(config.parallel.nproc * on_host)} for a node. Offloaded and pinned:",
            *_part_lines(plan.memory.offloaded),
        )


def _source_lines(plan: Plan, sources: list[dict[str, Any]] | None) -> list[str]:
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


def _time_lines(
    plan: Plan, total_steps: int | None, speed: Speed | None, options: argparse.Namespace
) -> list[str]:
    if speed is None:
        return ["unknown; give --tokens-per-s from a short run, or name an --accelerator"]
    step = _range_text(speed.seconds_for(plan.tokens_per_step), "{:.3g}".format)
    lines = [f"{step} s a step, at {_range_text(speed.tokens_per_s, count_text)} tokens/s"]
    if total_steps is not None:
        seconds = speed.seconds_for(_tokens_in(plan, total_steps))
        hours = _range_text(_device_hours(plan, seconds), count_text)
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
        f"{_counted(model.num_layers, 'layer')} of width {model.hidden_size}, "
        f"{_counted(model.num_heads, 'head')}, vocabulary {model.vocab_size or 'unknown'}",
        "on transformers' own layers" if model.is_on_transformers else _widths(model),
        f"{plan.parameters:,} parameters ({count_text(plan.parameters)})",
    ]
    if model.num_mtp_layers:
        ahead = _counted(model.num_mtp_layers, "more layer")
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
        f"{_counted(parallel.world_size, 'rank')} on {_counted(parallel.nnodes, 'node')} = "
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


def _print_layouts(plan: Plan, layouts: list[FittingLayout], device_bytes: int) -> None:
    config = plan.config
    fits = plan.memory.total <= USABLE_SHARE * device_bytes
    print(
        f"\nThis layout {'fits' if fits else 'does not fit'} in {USABLE_SHARE:.0%} of "
        f"{bytes_text(device_bytes)}."
    )
    scope = (
        f"{_counted(config.parallel.world_size, 'rank')} and a global batch of "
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
