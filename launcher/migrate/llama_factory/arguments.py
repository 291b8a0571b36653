"""LLaMA-Factory's arguments: those that are carried over, with their defaults, and the rest."""

from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from launcher.migrate.draft import Fate


def _split_at_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [str(value)] if type(value) in (int, float) else value or []


def _strategy(value: Any) -> Any:
    return "no" if value is False else value  # YAML reads a bare no as false


Names = Annotated[list[str], BeforeValidator(_split_at_commas)]
# LLaMA-Factory reads a data set once, however often it is named.
Datasets = Annotated[Names, AfterValidator(lambda names: list(dict.fromkeys(names)))]
Strategy = Annotated[str, BeforeValidator(_strategy)]
Size = Annotated[int, Field(ge=1, le=10**9)]


class Arguments(BaseModel):
    """The defaults are those of its `hparams`, and of transformers' TrainingArguments."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    model_name_or_path: str | None = None
    adapter_name_or_path: Names = []
    create_new_adapter: bool = False
    stage: str = "sft"
    do_train: bool = False
    finetuning_type: str = "lora"
    lora_rank: Size = 8
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_target: Names = ["all"]
    additional_target: Names = []
    use_rslora: bool = False
    quantization_bit: int | None = None
    quantization_method: str = "bnb"
    quantization_type: str = "nf4"
    double_quantization: bool = True
    pref_beta: float = 0.1
    pref_loss: str = "sigmoid"
    pref_ftx: float = 0.0
    dpo_label_smoothing: float = 0.0
    simpo_gamma: float = 0.5
    ref_model: str | None = None
    ref_model_quantization_bit: int | None = None

    dataset: Datasets = []
    eval_dataset: Datasets = []
    dataset_dir: str = "data"
    template: str | None = None
    enable_thinking: bool | None = True
    cutoff_len: Size = 2048
    max_samples: Size | None = None
    val_size: float = 0.0
    packing: bool | None = None
    neat_packing: bool = False
    mix_strategy: str = "concat"
    interleave_probs: Annotated[list[float], BeforeValidator(_split_at_commas)] = []
    disable_shuffling: bool = False
    dataloader_num_workers: int = 0

    per_device_train_batch_size: Size = 8
    gradient_accumulation_steps: Size = 1
    ray_num_workers: Annotated[int, Field(ge=1, le=10**5)] | None = None
    num_train_epochs: float = 3.0
    max_steps: int = -1
    seed: int = 42
    bf16: bool = False
    pure_bf16: bool = False
    fp16: bool = False
    disable_gradient_checkpointing: bool = False
    deepspeed: str | dict[str, Any] | None = None

    optim: str = "adamw_torch"
    learning_rate: float = 5e-5
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, float] | None = None
    warmup_steps: float = 0
    warmup_ratio: float | None = None

    output_dir: str | None = None
    logging_steps: float = 500
    save_strategy: Strategy = "steps"
    save_steps: float = 500
    save_total_limit: int | None = None
    eval_strategy: Strategy = "no"
    eval_steps: float | None = None
    early_stopping_steps: int | None = None
    load_best_model_at_end: bool = False
    report_to: Names = []
    use_swanlab: bool = False


# Patterns of names, by what becomes of them whatever their value.
ALWAYS: dict[tuple[Fate, str], str] = {
    ("unneeded", "data is tokenised once, and cached by its content"): (
        "preprocessing_* overwrite_cache data_shared_file_system streaming buffer_size"
    ),
    ("unneeded", "the launcher picks its own kernels, and loads weights one by one"): (
        "flash_attn enable_liger_kernel use_liger_kernel use_unsloth* use_v1_kernels "
        "torch_compile* use_reentrant_gc gradient_checkpointing* low_cpu_mem_usage "
        "use_fast_tokenizer upcast_* offload_folder tf32 use_cache use_kv_cache "
        "dataloader_p* torch_empty_cache_steps"
    ),
    ("unneeded", "the launcher starts and watches its own ranks"): (
        "ddp_* ray_* resources_per_worker placement_strategy master_addr master_port local_rank"
    ),
    ("unneeded", "each run has metrics.jsonl, a report and a line for each step"): (
        "plot_loss logging_dir logging_strategy logging_first_step log_level* disable_tqdm "
        "include_*tokens_per_second include_num_input_tokens_seen print_param_status"
    ),
    ("unneeded", "a run is never overwritten; the same run_dir resumes it"): "overwrite_output_dir",
    ("unneeded", "checkpoints keep the optimizer too, and export writes the model alone"): (
        "save_only_model save_safetensors"
    ),
    ("unneeded", "validation data is evaluated, in the batches of training"): (
        "do_eval per_device_eval_batch_size eval_on_each_dataset eval_accumulation_steps"
    ),
    ("unneeded", "only the language model trains, on text"): (
        "image_* video_* audio_* media_dir freeze_vision_tower freeze_multi_modal_projector "
        "crop_to_patches use_audio_in_video"
    ),
    ("unneeded", "it acts only when text is generated or a model exported"): (
        "do_sample temperature top_p top_k num_beams max_length max_new_tokens length_penalty "
        "repetition_penalty skip_special_tokens eval_num_beams infer_* vllm_* sglang_* export_*"
    ),
    ("unneeded", "it only tunes another argument"): (
        "galore_* apollo_* badam_* pissa_iter pissa_convert loraplus_lr_embedding oft_* ppo_* "
        "module_dropout freeze_trainable_* freeze_extra_modules kto_* reward_model* kt_* "
        "quantization_device_map asft_alpha eaft_alpha fp8_*"
    ),
    ("unneeded", "a model's own code runs only if you add model.trust_remote_code=true"): (
        "trust_remote_code"
    ),
    ("harmless", "set it in the environment, as HF_TOKEN, HF_HOME or the tracker's variable"): (
        "*hub_token cache_dir swanlab_* run_name"
    ),
    ("harmless", "see the checkpoint.best_* keys, and `eval` for other figures"): (
        "metric_for_best_model greater_is_better compute_accuracy predict_with_generate do_predict "
        "eval_on_start"
    ),
    ("harmless", "`export` writes a model, which you can upload"): "push_to_hub hub_*",
    ("harmless", "the weights are not sharded. See parallel.tensor and parallel.pipeline"): "fsdp*",
}
# Arguments that make another run unless they are off, by why they are not carried over.
SWITCHES = {
    "only plain LoRA is trained": "use_dora pissa_init use_llama_pro",
    "give each lora_b its own rate in optimizer.groups": "loraplus_lr_ratio",
    "pick one of the launcher's optimizers": (
        "use_galore use_apollo use_badam use_adam_mini use_muon optim_args"
    ),
    "the launcher has no such loss. See train.loss": (
        "use_dft_loss use_asft_loss use_eaft_loss label_smoothing_factor pref_bco_weight ld_alpha "
        "neftune_noise_alpha"
    ),
    "every answer is trained, and no prompt": "train_on_prompt mask_history",
    "the model's chat template renders the rows. See tokenizer.chat_template": (
        "default_system tool_format preserve_thinking"
    ),
    "add the tokens to a copy of the tokenizer, and set model.vocab_size": (
        "resize_vocab add_tokens add_special_tokens new_special_tokens_config split_special_tokens"
    ),
    "change the model with the keys of `model`": (
        "rope_scaling shift_attn mixture_of_depths moe_aux_loss_coef train_from_scratch "
        "freeze_language_model"
    ),
    "a Trainer's optimizer state is not read. Start from its weights, as model.path or "
    "finetune.lora.adapter": "resume_from_checkpoint",
    "download that, and give its folder": "adapter_folder model_revision",
    "export the reference merged, and give it as finetune.preference.reference": (
        "ref_model_adapters"
    ),
    "tokens are read from the data sets. Name them as `dataset`": "tokenized_path",
    "see train.precision=fp8": "fp8",
    "that is another trainer": "use_kt use_mca use_megatron_bridge use_hyper_parallel",
}


def fate_of(name: str, value: Any) -> tuple[Fate, str]:
    """Of an argument that is not in `Arguments`."""

    def is_among(patterns: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns.split())

    if outcome := next((each for each, names in ALWAYS.items() if is_among(names)), None):
        return outcome
    if reason := next((each for each, names in SWITCHES.items() if is_among(names)), None):
        is_off = not value or (name, value) == ("model_revision", "main")
        return (
            ("unneeded", "your config does not turn it on") if is_off else ("unsupported", reason)
        )
    return "unsupported", "migrate does not know this argument"
