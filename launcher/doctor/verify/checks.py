"""The checks of one config. Each compares two ways to compute the same thing."""

import subprocess
import sys
from functools import partial
from typing import Any

from launcher.doctor.checks.training import RESUMED_TOLERANCE
from launcher.doctor.report import examine
from launcher.doctor.results import CheckFailedError, CheckSkippedError, Result, verdict
from launcher.doctor.verify import cutting
from launcher.doctor.verify.judging import judge
from launcher.doctor.verify.rehearsal import Rehearsal
from launcher.errors import UserError
from launcher.families.nf4 import has_nf4_base
from launcher.families.registry import choose_family
from launcher.options.blocks import MoeOptions
from launcher.options.keys import own_keys
from launcher.options.model import ModelOptions
from launcher.options.traits import NOT_INHERITED
from launcher.options.values import Values
from launcher.rules.megatron.consequences import unexportable_fields
from launcher.schema import Config

# These change what a mixture learns, and none of its logits.
BALANCING = {"aux_loss_coeff", "aux_loss_over", "sequence_aux_loss_coeff", "bias_update_rate"}


def verify(config: Config, typed: Values, layers: int | None) -> dict[str, Any]:
    """`typed` are the values that `config` was made from."""
    with Rehearsal(config, typed, layers) as run:
        run.cut()
        layouts = cutting.layouts(config.parallel, run.layers)
        checks: dict[str, Any] = {"transformers": against_transformers}
        checks |= {f"layout/{name}": partial(layout, keys=keys) for name, keys in layouts.items()}
        checks |= {"packing": packing, "precision": precision, "compile": compiled}
        checks |= {"resume": resume, "export": export}
        print(cuts := _what_is_cut(run), end="\n\n", flush=True)
        return examine(run, checks) | {"layers": run.layers, "cut": cuts}


def _what_is_cut(run: Rehearsal) -> str:
    config = run.config
    text = (
        f"Checking {run.layers} of {config.model.num_layers} layers, on the first {cutting.ROWS} "
        f"{config.finetune.row_noun}s of up to {config.dataset.seq_length} tokens."
    )
    if config.parallel.world_size > 1:
        text += " Each kind of parallelism is checked on as few ranks as possible."
    if off := cutting.without_chance(config):
        text += f" Turned off, except in the resume check: {', '.join(off)}."
    if key := cutting.replaced_reference(config, run.layers):
        text += f" The run's initial weights stand in for {key}."
    if run.teacher_layers:
        text += f" The teacher keeps its first {run.teacher_layers} layers."
    if config.checkpoint.branch_from is not None:
        text += " It starts from the run's initial weights, not from checkpoint.branch_from."
    return text


def _judge(
    run: Rehearsal, title: str, ranks: Any, expected: Any, precision: str = "fp32"
) -> Result:
    return judge(title, ranks, expected, precision, has_experts(run.config))


def has_experts(config: Config) -> bool:
    """On transformers' layers, only the tensors' names tell."""
    names = config.description.tensors
    return config.model.moe is not None or any("experts." in name for name in names)


def _require_counterpart(config: Config) -> None:
    """Skips a check of a model that transformers is not meant to compute."""
    if config.model.spec is not None:
        raise CheckSkippedError("transformers does not have the layers of model.spec")
    if changed := unexportable_fields(config.model, config.megatron):
        raise CheckSkippedError(f"transformers has no megatron.{next(iter(changed))}")
    if not config.model.is_on_transformers:
        try:
            choose_family(config.model)
        except UserError as error:
            raise CheckSkippedError(str(error)) from None


def against_transformers(run: Rehearsal) -> Result:
    config, folder = run.config, None
    _require_counterpart(config)
    title = "transformers, given our weights and settings"
    if config.first_weights.kind == "huggingface" and not (changed := _changed_keys(run)):
        folder, title = run.values["model"]["path"], "transformers, reading model.path itself"
    elif config.first_weights.kind == "huggingface":
        title += f", since model.{changed[0]} differs from model.path's"
    if has_nf4_base(config.finetune.lora):
        title += ", both before quantising to nf4"
    ((found, expected),) = run.run("..verify.models:against_transformers", run.exact, folder)
    return _judge(run, title, [found], expected)


def _changed_keys(run: Rehearsal) -> list[str]:
    """Those that the user has typed, and that make another model than config.json describes."""
    model, keys = run.config.model, own_keys(ModelOptions)
    if model.adapter:
        return ["adapter"]
    if model.is_on_transformers:
        return []
    source = {"model": {"name": "hf", "path": model.path}, "plugins": run.config.plugins}
    stored = Config.model_validate(source).model
    typed = (name for name, value in run.typed["model"].items() if value is not None)
    return [
        name
        for name in typed
        if not keys[name].has(NOT_INHERITED) and name not in ("mtp", "family")
        if _computing(getattr(stored, name)) != _computing(getattr(model, name))
    ]


def _computing(value: Any) -> Any:
    return value.model_dump(exclude=BALANCING) if isinstance(value, MoeOptions) else value


def _against_one_plain_rank(run: Rehearsal, keys: Values) -> tuple[list[Any], Any]:
    (expected,) = run.run("..verify.steps:first_step", run.exact, run.gradients_file, True)
    return run.run(
        "..verify.steps:first_step", run.exact | keys, run.gradients_file, False
    ), expected


def layout(run: Rehearsal, keys: Values) -> Result:
    if (ranks := keys["parallel.nproc"]) > run.working_ranks:
        raise CheckSkippedError(
            f"it needs {ranks} ranks, and this machine can run {run.working_ranks}"
        )
    return _judge(run, f"{ranks} ranks against one", *_against_one_plain_rank(run, keys))


def packing(run: Rehearsal) -> Result:
    (both,) = run.run("..verify.models:packed_and_singly", run.exact)
    if both is None:
        raise CheckSkippedError("this run has no packed samples that must not see each other")
    return _judge(run, "in shared rows against one at a time", both[:1], both[1])


def precision(run: Rehearsal) -> Result:
    if (usual := run.usual_precision) == "fp32":
        raise CheckSkippedError("on this machine the run is in fp32")
    steps = _against_one_plain_rank(run, {"train.precision": usual})
    return _judge(run, f"{usual} against fp32", *steps, usual)


def compiled(run: Rehearsal) -> Result:
    if not run.config.train.compiles_on(run.device) or run.config.model.is_on_transformers:
        raise CheckSkippedError("on this machine the run's layers are not compiled")
    usual = run.usual_precision
    ranks, expected = _against_one_plain_rank(
        run, {"train.precision": usual, "train.compile": True}
    )
    if plain := [
        f"{name}: {why}" for name, is_active, why, _ in ranks[0]["compiled"] if not is_active
    ]:
        is_failure = any(has_failed for *_, has_failed in ranks[0]["compiled"])
        if is_failure or len(plain) == len(ranks[0]["compiled"]):
            raise (CheckFailedError if is_failure else CheckSkippedError)(
                f"there are no {plain[0]}"
            )
    return _judge(run, f"compiled, in {usual}, against plain fp32", ranks, expected, usual)


def _train(run: Rehearsal, name: str, steps: int) -> tuple[str, list[Any]]:
    """As the user's config does, in as much of its layout as fits."""
    fitting = [
        keys
        for keys in cutting.layouts(run.config.parallel, run.layers).values()
        if keys["parallel.nproc"] <= run.working_ranks
    ]
    folder = str(run.folder / name)
    keys = {"run_dir": folder, "train.stop_after_steps": steps, "train.compile": False}
    return folder, run.run("runs:train", keys | (fitting[-1] if fitting else {}))[0]


def resume(run: Rehearsal) -> Result:
    whole, expected = _train(run, "whole", 2)
    _, stopped = _train(run, "parts", 1)
    parts, found = _train(run, "parts", 2)
    if len(expected) < 2:
        raise CheckSkippedError("the run has only one step")
    # A run that began again would reach the same weights, but write this line anew.
    if found[:1] != stopped:
        raise CheckFailedError("the run did not stop after step 1 and go on from there")
    (tensors,) = run.run("runs:checkpoint_difference", run.exact, parts, whole)
    loss = abs(found[1]["loss"] - expected[1]["loss"])
    return verdict(
        loss <= RESUMED_TOLERANCE and tensors <= RESUMED_TOLERANCE,
        f"stopped after a step, against an unbroken run: the next loss differs by {loss:.1e}, "
        f"weights and optimizer state by {tensors:.1e} (limit {RESUMED_TOLERANCE:.0e})",
    )


def export(run: Rehearsal) -> Result:
    _require_counterpart(run.config)
    (trained, _), folder = _train(run, "whole", 2), run.new_folder()
    command = [sys.executable, "-m", "launcher", "export", trained, folder, "--dtype", "fp32"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CheckFailedError(done.stderr)
    ((found, expected),) = run.run("..verify.models:run_and_export", run.exact, trained, folder)
    return _judge(run, "in transformers after two steps, against the run", [found], expected)
