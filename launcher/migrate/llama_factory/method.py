"""The model, the stage, LoRA and the preference loss."""

import math
import os

from launcher.migrate.draft import Interpolation, Migration, Missing
from launcher.migrate.llama_factory.arguments import Arguments
from launcher.options.finetune import HUGGING_FACE_TARGETS

# By stage: the choice of `finetune` for all weights, and for adapters.
FINETUNES = {"pt": ("none", "lora"), "sft": ("sft", "lora"), "dpo": ("dpo", "dpo_lora")}
WHOLE_MODULES = {"embed_tokens": "embedding", "lm_head": "output_layer", "norm": "norms"}


def carry_method(draft: Migration, given: Arguments, is_zero_3: bool) -> None:
    draft.pick("model", "hf")
    path = given.model_name_or_path
    draft.set("model.path", _place(path) if path else Missing("the model"), "model_name_or_path")
    if given.do_train:
        draft.account("unneeded", "the launcher trains by default", "do_train")
    else:
        draft.report("unsupported", "do_train: false", "it trains nothing. See eval and export")
    has_adapters = given.finetuning_type == "lora"
    choice = FINETUNES.get(given.stage, FINETUNES["sft"])[has_adapters]
    draft.pick("finetune", choice, "stage", "finetuning_type")
    if given.stage not in FINETUNES:
        draft.account("unsupported", "the stages are pt, sft and dpo", "stage")
    if given.finetuning_type not in ("lora", "full"):
        draft.account("unsupported", "all weights train, or LoRA's adapters", "finetuning_type")
    if has_adapters:
        _carry_lora(draft, given, is_zero_3)
    elif given.adapter_name_or_path:
        draft.account("unsupported", "it needs finetuning_type: lora", "adapter_name_or_path")
    if given.stage == "dpo":
        _carry_preference(draft, given)
    _carry_quantisation(draft, given)


def _place(path_or_id: str) -> str:
    return os.path.abspath(path_or_id) if os.path.exists(path_or_id) else path_or_id


def _carry_lora(draft: Migration, given: Arguments, is_zero_3: bool) -> None:
    if given.stage == "pt":
        draft.set("finetune.is_instruction_dataset", False)
    merged, names = list(given.adapter_name_or_path), ("adapter_name_or_path", "create_new_adapter")
    can_merge = not (given.quantization_bit or is_zero_3 or draft.flag("use_unsloth"))
    continued = merged.pop() if merged and not (given.create_new_adapter and can_merge) else None
    if merged:
        draft.set("model.adapter", _place(merged[0]), *names)
    if continued:
        draft.set("finetune.lora.adapter", _place(continued), *names)
        if given.create_new_adapter:
            reason = (
                "LLaMA-Factory ignores it under quantisation, ZeRO-3 or Unsloth, and trains the "
                "adapter further. So does this run"
            )
            draft.account("assumed", reason, "create_new_adapter")
    else:
        _carry_new_adapters(draft, given)
    if merged[1:]:
        draft.account("unsupported", "one adapter is merged. Merge the others first", names[0])


def _carry_new_adapters(draft: Migration, given: Arguments) -> None:
    rank = given.lora_rank
    alpha = (given.lora_alpha or 2.0 * rank) * (math.sqrt(rank) if given.use_rslora else 1)
    draft.set("finetune.lora.rank", rank, "lora_rank")
    draft.set("finetune.lora.alpha", alpha, "lora_alpha", "use_rslora")
    draft.set("finetune.lora.separate_parts", True, comment="q, k and v each have an A, as in PEFT")
    # Its DPO trainer turns dropout off.
    if given.lora_dropout and given.stage != "dpo":
        draft.set("finetune.lora.dropout", given.lora_dropout, "lora_dropout")

    draft.account("carried", "finetune.lora.targets", "lora_target")
    if (modules := set(given.lora_target)) != {"all"}:
        targets = [ours for ours, theirs in HUGGING_FACE_TARGETS.items() if modules & {*theirs}]
        if targets:
            draft.set("finetune.lora.targets", targets, "lora_target")
        adapted = {name for ours in targets for name in HUGGING_FACE_TARGETS[ours]}
        if unknown := sorted(modules - adapted):
            reason = f"{', '.join(unknown)} has no counterpart. See finetune.lora.targets"
            draft.account("unsupported", reason, "lora_target")
        if skipped := sorted(adapted - modules):
            draft.set("finetune.lora.skipped_parts", skipped)

    if wholes := [WHOLE_MODULES[name] for name in given.additional_target if name in WHOLE_MODULES]:
        draft.set("finetune.lora.also_train", wholes, "additional_target")
        if wholes != ["norms"]:
            draft.notes.append("Tied embeddings stay one tensor, where PEFT would untie them")
    if len(wholes) < len(given.additional_target):
        draft.account("unsupported", f"only {', '.join(WHOLE_MODULES)} are", "additional_target")


def _carry_quantisation(draft: Migration, given: Arguments) -> None:
    has_reference = given.stage == "dpo" and given.ref_model and given.pref_loss != "simpo"
    if has_reference and given.ref_model_quantization_bit != given.quantization_bit:
        reason = "the reference is held in the same precision as the base"
        draft.report("unsupported", "ref_model_quantization_bit", reason)
    if not given.quantization_bit:
        return
    problems = {
        "quantization_bit": (given.quantization_bit != 4, "a quantised base has 4 bits"),
        "quantization_type": (given.quantization_type != "nf4", "a 4-bit base is in nf4"),
        "quantization_method": (
            given.quantization_method not in ("bnb", "bitsandbytes"),
            "the base is quantised by bitsandbytes",
        ),
        "finetuning_type": (given.finetuning_type != "lora", "a quantised base needs lora"),
    }
    if refused := {name: reason for name, (is_so, reason) in problems.items() if is_so}:
        for name, reason in refused.items():
            draft.account("unsupported", reason, name, "quantization_bit")
        return
    names = ("quantization_bit", "quantization_method", "quantization_type")
    draft.set("finetune.lora.base_precision", "nf4", *names)
    if has_reference and given.ref_model_quantization_bit == 4:
        draft.account("carried", "finetune.lora.base_precision", "ref_model_quantization_bit")
    if given.double_quantization:
        detail = "The scales stay in fp32, without double quantisation: 4.5 bits a weight, not 4.13"
        draft.account("harmless", "the scales are not quantised", "double_quantization")
        draft.notes.append(detail)


def _carry_preference(draft: Migration, given: Arguments) -> None:
    key, loss = "finetune.preference", given.pref_loss
    if loss in ("sigmoid", "hinge", "ipo", "simpo"):
        draft.set(f"{key}.loss", loss, "pref_loss")
    else:
        draft.account("unsupported", "the losses are sigmoid, hinge, ipo and simpo", "pref_loss")
    draft.set(f"{key}.beta", given.pref_beta, "pref_beta")
    if given.pref_ftx:
        draft.set(f"{key}.sft_weight", given.pref_ftx, "pref_ftx")
    if given.dpo_label_smoothing:
        draft.set(f"{key}.label_smoothing", given.dpo_label_smoothing, "dpo_label_smoothing")
    if loss == "simpo":
        draft.set(f"{key}.gamma", given.simpo_gamma, "simpo_gamma")
    elif given.ref_model:
        draft.set(f"{key}.reference", _place(given.ref_model), "ref_model")
    elif "finetune.lora.adapter" in draft.values:
        comment = "LLaMA-Factory compares with the model without its adapter"
        draft.set(f"{key}.reference", Interpolation("${model.path}"), comment=comment)
        if "model.adapter" in draft.values:
            reason = "the reference would lack the merged adapter. Merge that into a model first"
            draft.account("unsupported", reason, "adapter_name_or_path")
