# The one table of flags. It drives the command and generates docs/reference/flags.md.
#
# flags:       names, each with what it takes: nothing, =int, =float, =text, =path, =list, or a
#              bare = for values that are never read. * matches any text.
# key:         where the value goes. `value` is what a switch sets, `default` is Megatron's value
#              when the script is silent, and `choices` maps its words to ours.
# rule:        the keys that code in launcher/migrate/rules/ works out from these flags.
# unneeded:    why the run is the same without them.
# unsupported: what is missing. It changes the model or the loss, unless `harmless`.
# neutral:     values at which an unsupported flag does nothing.
# spares_weights: `import` passes over these unsupported flags. They bear on training only, or on a
#              feature that another flag or its tensors give away.

Model:
  - {flags: num-layers=int encoder-num-layers=int, key: model.num_layers}
  - {flags: hidden-size=int, key: model.hidden_size}
  - {flags: num-attention-heads=int, key: model.num_heads}
  - flags: group-query-attention num-query-groups=int
    rule: model.num_query_groups
    note: The count (default 1) applies only with the switch
  - {flags: kv-channels=int, key: model.head_size}
  - flags: ffn-hidden-size=int
    key: model.ffn_hidden_size
    note: Default under SwiGLU is 8/3 of the width, rounded down to a multiple of 64
  - flags: normalization=text
    key: model.normalization
    choices: {LayerNorm: layernorm, RMSNorm: rmsnorm}
    default: layernorm
  - {flags: norm-epsilon=float layernorm-epsilon=float, key: model.norm_epsilon, default: 1.0e-5}
  - {flags: swiglu, key: model.activation, value: swiglu, default: gelu}
  - {flags: openai-gelu, key: model.activation, value: gelu_tanh}
  - {flags: gelu-tanh, rule: model.activation, note: "MindSpeed-LLM's is gated, so `geglu`"}
  - flags: quick-geglu glu-linear-offset=float activation-func-clamp-value=float
    rule: model.activation model.activation_limit
    note: Together, and with an offset of 1, they are `clamped_swiglu`
  - {flags: activation-func-tanh-clamp-scale=float, key: megatron.activation_func_tanh_clamp_scale}
  - {flags: activation-func-tanh-clamp-scale-linear=float, key: megatron.activation_func_tanh_clamp_scale_linear}
  - {flags: disable-bias-linear, key: model.bias, value: false, default: true}
  - {flags: add-qkv-bias, key: model.qkv_bias, value: true}
  - {flags: qk-layernorm, key: model.qk_norm, value: true}
  - {flags: untie-embeddings-and-output-weights, key: model.tie_embeddings, value: false, default: true}
  - flags: position-embedding-type=text
    key: model.position_embedding
    choices: {learned_absolute: learned, rope: rope}
    default: learned
  - {flags: use-rotary-position-embeddings, key: model.position_embedding, value: rope}
  - {flags: max-position-embeddings=int, key: model.max_positions}
  - {flags: rotary-base=float, key: model.rope_theta, default: 10000}
  - {flags: rotary-percent=float, key: model.rope_fraction}
  - {flags: partial-rotary-factor=float, rule: model.rope_fraction}
  - flags: >-
      use-rope-scaling rope-scaling-type=text rope-scaling-factor=float low-freq-factor=float
      high-freq-factor=float original-max-position-embeddings=float
      rotary-seq-len-interpolation-factor=float rope-scaling-original-max-position-embeddings=int
      beta-fast=float beta-slow=float rope-scaling-mscale=float rope-scaling-mscale-all-dim=float
      rope-type=text rotary-scaling-factor=float mscale=float mscale-all-dim=float
      rope-scaling-beta-fast=float rope-scaling-beta-slow=float
      long-factor=text short-factor=text long-mscale=float short-mscale=float
    rule: model.rope_scaling
    note: Llama 3's, linear, YaRN and LongRoPE
  - {flags: longrope-freqs-type=, unneeded: both ways give the same frequencies}
  - flags: >-
      multi-latent-attention multi-head-latent-attention q-lora-rank=int kv-lora-rank=int
      qk-head-dim=int qk-pos-emb-head-dim=int v-head-dim=int qk-nope-head-dim=int qk-rope-head-dim=int
    rule: model.latent_attention model.head_size
    note: With `--qk-layernorm`, which gives the latents their norms
  - flags: >-
      mla-mm-split mla-fa-without-pad mla-fa-divide-qk mla-up-proj-tp-overlap enable-mla-absorb
      padded-base-length= mtp-mem-efficient-logits no-enable-linear-qkv rmsnorm-weight-in-fp32
    unneeded: they compute the same in another way
  - flags: >-
      enable-dsa-indexer index-n-heads=int index-head-dim=int index-topk=int indexer-loss-coeff=float
      index-topk-freq=int index-skip-topk-offset=int index-topk-pattern=text apply-rope-no-in-complex
    rule: model.indexer
    note: As in MindSpeed-LLM, a fine-tune trains the indexer too, unless it is by LoRA
  - flags: use-sparse-flash-attn no-use-sparse-c8-indexer init-norm-weight-in-fp32
    unneeded: they compute the same sparse attention in another way
  - {flags: index-share-for-mtp-iteration, unneeded: MindSpeed-LLM does not read it}
  - {flags: sliding-window=int, key: model.sliding_window}
  - flags: window-size=text window-attn-skip-freq=text interleave-sliding-window=int
    rule: model.sliding_window model.layer_types
    note: "`--window-size 127,0` is a window of 128"
  - flags: >-
      full-attention-interval=int linear-attention-freq=text linear-num-key-heads=int
      linear-num-value-heads=int linear-key-head-dim=int linear-value-head-dim=int
      linear-conv-kernel-dim=int mamba-d-conv=int mamba-expand=float mamba-chunk-size=int
    rule: model.layer_types model.delta_net
    note: With Qwen3-Next's `--spec`, or the next flag
  - flags: experimental-attention-variant=text
    rule: model.layer_types
    choices: {gated_delta_net: gated_delta_net}
  - {flags: attention-output-gate, key: model.attention_gate, value: true}
  - {flags: softmax-type=text, key: model.attention_sinks, choices: {vanilla: false, learnable: true}}
  - {flags: query-pre-attn-scalar=float, rule: model.attention_scale, note: One over its root}
  - {flags: attn-logit-softcapping=float, key: model.attention_soft_cap}
  - {flags: output-logit-softcapping=float, key: model.logit_soft_cap}
  - {flags: input-embeds-norm, key: model.scale_embeddings, value: true}
  - {flags: post-norm, rule: model.post_norms, note: With Gemma 2's `--spec`}
  - {flags: mtp-num-layers=int, key: model.mtp.num_layers}
  - {flags: mtp-loss-scaling-factor=float, key: model.mtp.loss_weight}
  - flags: noop-layers=text
    rule: model.num_layers parallel.layers_per_stage
    note: The empty layers are left out, and each stage keeps its others
  - {flags: init-method-std=float, key: model.init_std}
  - {flags: hidden-dropout=float, key: model.dropout, default: 0.1}
  - {flags: attention-dropout=float, key: model.attention_dropout, default: 0.1}
  - {flags: apply-layernorm-1p add-rmsnorm-offset, key: model.norm_zero_centered, value: true}
  - {flags: fp32-residual-connection, key: megatron.fp32_residual_connection, value: true}
  - {flags: rotary-interleaved, key: megatron.rotary_interleaved, value: true}
  - flags: spec=list
    rule: model
    note: Megatron's GPT specs, and MindSpeed-LLM's for Qwen3, Qwen3-Next, DeepSeek, Gemma 2, MiniMax and Bailing, are built in. Port any other to `model.spec`
  - flags: use-mcore-models use-legacy-models transformer-impl= no-position-embedding skip-bias-add ai-framework=
    unneeded: there is one megatron-core model for every device
  - flags: >-
      enable-mla-scale-* enable-mhc kv-compress mtp-spec= is-hybrid-model
      hybrid-*-pattern hybrid-*-ratio qk-l2-norm cla-share-factor= share-kvstates
      heterogeneous-layers-config-* mtp-use-repeated-layer enable-mhc-connections use-moba-attn
      export-qk-l2-norm
    unsupported: there is no such layer. docs/reference/models.md lists the kinds
    neutral: ["1"]
  - flags: >-
      geglu squared-relu swiglu-limit= fc-type= add-dense-bias add-output-layer-bias embed-layernorm
      no-post-layer-norm scale-emb= scale-depth= dim-model-base= embedding-multiplier-scale=
      output-multiplier-scale= apply-residual-connection-post-layernorm
    unsupported: the layer has no such variant. docs/reference/models.md lists them
    neutral: ["1", "1.0"]
  - {flags: use-mup, unsupported: "model.mup does the same with other defaults, which docs/guides/mup.md lists"}
  - flags: use-glm-rope dynamic-factor= square-alibi-mask fill-neg-inf yarn-scaling-factor= enable-gpt-oss
    unsupported: there is no such kind of position. docs/reference/models.md lists them
    neutral: ["1", "1.0"]
  - {flags: no-rope-freq=, unsupported: see megatron.no_rope_freq}
  - {flags: yaml-cfg=, unsupported: "the model is described in that file, which is not read"}
  - {flags: qat-scheme=, unsupported: "its layers round their weights as they compute, and ours do not"}
  - flags: >-
      mamba-* o-lora-rank= index-* indexer-* dsa-* yarn-* mup-* qk-clip* init-method-xavier-uniform
      embedding-init-method-std=
    unsupported: there is no such setting
    spares_weights: true

Experts:
  - {flags: num-experts=int, key: model.moe.num_experts}
  - {flags: moe-router-topk=int, key: model.moe.top_k, default: 2}
  - {flags: moe-ffn-hidden-size=int moe-intermediate-size=int, key: model.moe.ffn_hidden_size}
  - {flags: moe-aux-loss-coeff=float, key: model.moe.aux_loss_coeff, default: 0.0}
  - flags: moe-router-load-balancing-type=text seq-aux
    rule: model.moe.aux_loss_coeff model.moe.sequence_aux_loss_coeff
    note: aux_loss, seq_aux_loss, sinkhorn, none, softmax_topk or pai_megatron_aux_loss. As there, it decides which of the next flags count
  - {flags: moe-router-pre-softmax norm-topk-prob, rule: model.moe.normalize_top_k}
  - flags: moe-router-score-function=text
    rule: model.moe.score_function
    choices: {softmax: softmax, sigmoid: sigmoid, sqrtsoftplus: sqrtsoftplus}
  - {flags: moe-router-topk-scaling-factor=float routed-scaling-factor=float, rule: model.moe.scale}
  - flags: moe-router-num-groups=int n-group=int moe-router-group-topk=int topk-group=int
    rule: model.moe.num_groups model.moe.top_groups model.moe.group_score_experts
    note: What only Megatron's router computes, such as a capacity, puts these and the last two under `megatron`
  - flags: moe-router-enable-expert-bias moe-router-bias-update-rate=float
    rule: model.moe.balancing_bias model.moe.bias_update_rate
  - {flags: moe-layer-freq=text first-k-dense-replace=int, rule: model.moe.dense_layers}
  - flags: moe-shared-expert-intermediate-size=int n-shared-experts=int
    rule: model.moe.shared_ffn_hidden_size
  - {flags: moe-shared-expert-gate shared-expert-gate, rule: model.moe.shared_gate}
  - {flags: moe-z-loss-coeff=float, key: megatron.moe_z_loss_coeff}
  - {flags: moe-input-jitter-eps=float, key: megatron.moe_input_jitter_eps}
  - {flags: moe-expert-capacity-factor=float, key: megatron.moe_expert_capacity_factor}
  - {flags: moe-pad-expert-input-to-capacity, key: megatron.moe_pad_expert_input_to_capacity, value: true}
  - {flags: moe-token-drop-policy=text, key: megatron.moe_token_drop_policy}
  - {flags: moe-router-dtype=text, key: megatron.moe_router_dtype}
  - {flags: router-gating-in-fp32, key: megatron.moe_router_dtype, value: fp32}
  - flags: >-
      moe-token-dispatcher-type= moe-grouped-gemm moe-permutation-async-comm moe-*-overlap-comm
      moe-fb-overlap moe-tp-extend-ep moe-*-fusion moe-enable-deepep moe-flex-dispatcher-*
      overlap-moe-expert-parallel-comm enable-token-rearrange-opt moe-revert-type-after-topk
      topk-softmax-in-fp32 moe-shared-expert-overlap moe-zerc moe-deepep-* moe-hybridep-*
      no-moe-grouped-gemm
    unneeded: the launcher picks how tokens reach the experts
  - flags: expert-interval= shared-expert-gate-output-dimension=
    unsupported: see model.moe.dense_layers and model.moe.shared_gate
    neutral: ["1", "-1"]
  - flags: >-
      fix-router moe-router-force-load-balancing num-zero-experts= n-hash-layers= moe-latent-size=
      moe-apply-probs-on-input moe-router-topk-limited-devices= moe-router-force-biased=
      moe-num-hash-layers= moe-shortcut-connection export-moe-apply-probs-on-input
    unsupported: there is no such router. docs/reference/models.md lists the variants
    neutral: ["0"]
  - flags: moe-*-aux-loss-coeff use-global-aux-loss moe-use-upcycling noisy-gate-policy= moe-train-capacity-factor=
    unsupported: experts are not trained in this way
    neutral: ["0", "0.0"]
    spares_weights: true

Tokenizer:
  - flags: tokenizer-type=text tokenizer-name-or-path=path tokenizer-model=path vocab-file=path merge-file=path
    rule: tokenizer.path
    note: A Hugging Face folder or id. For a single file its folder is taken
  - flags: padded-vocab-size=int vocab-size=int
    rule: model.vocab_size
    note: The padded size wins. A NullTokenizer's `--vocab-size` gains 1 for its end token, as in Megatron 0.16
  - flags: prompt-type=text
    rule: tokenizer.chat_template
    note: The tokenizer's own template stands in for a model family's. For others, give a Jinja file
  - {flags: chat-template=text, key: tokenizer.chat_template}
  - flags: make-vocab-size-divisible-by= no-pad-vocab-size
    unneeded: the embedding is padded as the layout needs, and the padding is masked
  - {flags: tokenizer-not-use-fast tokenizer-hf-no-use-fast tiktoken-* hf-chat-template, unneeded: the tokenizer's folder describes it}
  - {flags: trust-remote-code, unsupported: a model's own code is never run, harmless: true}
  - {flags: tokenizer-padding-side=text, rule: dataset, note: "Padding is on the right, and pretraining has none"}
  - flags: tokenizer-kwargs= tokenizer-special-tokens= vocab-extra-ids= prompt-type-path=
    unsupported: save the tokenizer with these changes, and give its folder
    neutral: ["0"]

Data:
  - flags: data-path=list train-data-path=list
    rule: dataset.path dataset.weights
    note: "`dataset=files` for raw files, else `dataset=indexed`"
  - {flags: valid-data-path=list, rule: dataset.val_path}
  - {flags: split=text, rule: dataset.split, note: "Default 969,30,1"}
  - {flags: mock-data, rule: dataset, note: "`dataset=demo`"}
  - {flags: handler-name=text, rule: dataset.format, note: "The pretraining, Alpaca and ShareGPT handlers"}
  - {flags: json-keys=list map-keys=text, rule: dataset.columns}
  - {flags: seq-length=int encoder-seq-length=int, key: dataset.seq_length}
  - {flags: data-cache-path=path cache-dir=path, key: dataset.cache_dir}
  - {flags: num-workers=int, key: dataset.workers}
  - {flags: no-shuffle, key: dataset.no_shuffle, value: true}
  - {flags: reset-attention-mask, key: dataset.reset_attention_mask, value: true}
  - flags: reset-position-ids
    key: dataset.reset_position_ids
    value: true
    note: Up to MindSpeed-LLM 2.2 it also keeps documents apart. Where no other flag dates such a script, `dataset.reset_attention_mask` becomes `???`
  - {flags: return-document-ids, key: dataset.return_document_ids, value: true}
  - {flags: no-shared-storage, key: dataset.no_shared_storage, value: true}
  - flags: >-
      workers= n-subs= output-prefix= overwrite-cache append-eod data-impl= dataset-impl= streaming
      dataloader-type= no-mmap-bin-files mmap-warmup no-create-attention-mask-in-dataloader
      num-dataset-builder-threads= no-data-sharding dataloader-fast-cache-load no-pin-memory
    unneeded: the launcher tokenises, caches and loads the data its own way
  - {flags: test-data-path=, unsupported: the test part comes from `dataset.split` only, harmless: true}
  - {flags: eod-mask-loss, rule: dataset.eod_mask_loss, note: "It goes by where documents end, and not by the token"}
  - {flags: data-args-path= per-split-data-args-path=, unsupported: list the files in `dataset.path`}
  - flags: fim-* max-samples= interleave-probs= mix-strategy= split-sentences hf-datasets-params=
    unsupported: prepare the data this way beforehand
    neutral: [concat]

Fine-tuning:
  - {flags: stage=text is-instruction-dataset sft, rule: finetune, note: "`finetune=sft` or `finetune=dpo`. Other stages are unsupported"}
  - {flags: pack, key: dataset.pack, value: true}
  - {flags: neat-pack, key: dataset.neat_pack, value: true}
  - {flags: padded-samples, key: dataset.padded_samples, value: true}
  - flags: enable-thinking=text
    key: dataset.enable_thinking
    choices: {"true": true, "false": false, none: null}
    note: Not needed for indexed data, which is tokenised already
  - {flags: pad-to-multiple-of=int, key: dataset.pad_to_multiple_of}
  - {flags: variable-seq-lengths, key: finetune.variable_seq_lengths, value: true}
  - {flags: no-pad-to-seq-lengths, key: finetune.no_pad_to_seq_lengths, value: true}
  - {flags: no-cut-token, key: finetune.no_cut_token, value: true}
  - {flags: cut-max-seqlen, key: finetune.cut_max_seqlen, value: true}
  - {flags: full-shuffle-instruction-dataset, key: finetune.full_shuffle_instruction_dataset, value: true}
  - {flags: dataset-additional-keys=list, key: finetune.dataset_additional_keys}
  - {flags: lora-target-modules=list, key: finetune.lora.targets, note: Turns on `finetune=lora`}
  - {flags: lora-r=int, key: finetune.lora.rank, default: 16}
  - {flags: lora-alpha=float, key: finetune.lora.alpha, default: 32}
  - {flags: lora-dropout=float, key: finetune.lora.dropout}
  - {flags: lora-ckpt-filter lora-register-forward-hook=, unneeded: a LoRA checkpoint holds the adapters only}
  - {flags: lora-load= lora-modules-to-save= qlora* lu-lora-*, unsupported: "LoRA trains new adapters, and nothing else, on unquantised weights"}
  - {flags: is-pairwise-dataset, rule: finetune, note: With `--stage dpo`}
  - {flags: dpo-loss-type=text, key: finetune.preference.loss, choices: {sigmoid: sigmoid, hinge: hinge, ipo: ipo}}
  - {flags: dpo-beta=float, key: finetune.preference.beta}
  - {flags: dpo-label-smoothing=float, key: finetune.preference.label_smoothing}
  - {flags: pref-ftx=float, key: finetune.preference.sft_weight}
  - flags: ref-model=path refer-model-iter=int
    rule: finetune.preference.reference
    note: Not needed if it is `--load`. Another must be imported
  - flags: simpo-* gamma-beta-ratio=
    unsupported: write it as finetune=dpo finetune.preference.loss=simpo, with its beta and gamma
  - flags: reward-* grpo-* rl-* perform-rl-step
    unsupported: there is no reward model or reinforcement training

Optimizer and schedule:
  - flags: optimizer=text optimizer-selection=text
    rule: optimizer
    note: adam, muon, sgd, lars or rmsprop; fused_adamw, fused_torch_adamw or fused_ema_adamw
  - {flags: lr=float, key: optimizer.lr}
  - {flags: weight-decay=float, key: optimizer.weight_decay, default: 0.01, note: Biases and norm weights are exempt}
  - {flags: adam-beta1=float adam-beta2=float, rule: optimizer.betas, note: Default 0.9 and 0.999}
  - {flags: adam-eps=float, key: optimizer.eps}
  - {flags: clip-grad=float, key: optimizer.clip_grad, default: 1.0}
  - {flags: ema-decay=float, key: optimizer.ema_decay}
  - {flags: sgd-momentum=float momentum=float, key: optimizer.momentum}
  - {flags: nesterov, key: optimizer.nesterov, value: true}
  - flags: muon-momentum=float muon-nesterov muon-use-nesterov muon-extra-scale-factor=float muon-tp-mode=text
    rule: optimizer.momentum optimizer.nesterov optimizer.scale
    note: The default momentum is 0.9, or 0.95 in a script with MindSpeed-LLM's flags. The extra factor is 1 or 0.2
  - {flags: muon-num-ns-steps=int, key: optimizer.ns_steps}
  - flags: muon-coefficient-type=text
    key: optimizer.coefficients
    choices: {simple: simple, quintic: quintic}
    default: quintic
  - {flags: muon-fp32-matmul-prec= muon-use-syrk, unneeded: the iteration takes the run's precision}
  - {flags: swap-optimizer optimizer-cpu-offload, key: optimizer.offload, value: true}
  - flags: swap-optimizer-times= optimizer-offload-fraction= use-torch-optimizer-for-cpu-offload overlap-cpu-optimizer-d2h-h2d
    unneeded: offload moves all of the state, and overlaps its copies
  - {flags: l2-regularization=float, key: optimizer.l2_regularization}
  - {flags: eeta=float, key: optimizer.eeta}
  - {flags: epsilon=float, key: optimizer.epsilon}
  - {flags: base-decay-exponent=float, key: optimizer.base_decay_exponent}
  - {flags: exclude-from-weight-decay=list, key: optimizer.exclude_from_weight_decay}
  - {flags: exclude-from-layer-adaptation=list, key: optimizer.exclude_from_layer_adaptation}
  - flags: decoupled-lr=float decoupled-min-lr=float
    rule: optimizer.groups
  - flags: lr-decay-style=text
    rule: schedule
    note: "constant, cosine, WSD, or linear (the default), which is `schedule=polynomial`"
  - {flags: min-lr=float, key: schedule.final_lr}
  - flags: lr-warmup-iters=int lr-warmup-samples=int lr-warmup-fraction=float
    rule: schedule.warmup_steps
    note: Default 0. The fraction is of the decay's length
  - flags: lr-decay-iters=int lr-decay-samples=int
    rule: schedule.decay_steps
    note: Less the warm-up, which Megatron counts in
  - flags: lr-wsd-decay-iters=int lr-wsd-decay-samples=int lr-wsd-decay-style=text
    rule: schedule.stable_steps schedule.decay_steps schedule.decay_shape
  - {flags: override-opt-param-scheduler use-checkpoint-opt-param-scheduler, unneeded: the schedule always comes from the config}
  - flags: lr-warmup-init= start-weight-decay= end-weight-decay= weight-decay-incr-style= apply-wd-to-qk-layernorm muon-* lion-*
    unsupported: the optimizers and schedules have no such setting
    neutral: ["0", "0.0", constant, spectral, adam]

Length, batch and precision:
  - {flags: train-iters=int, key: train.steps}
  - {flags: train-samples=int, rule: train.steps, note: Divided by the global batch size}
  - {flags: micro-batch-size=int, key: train.micro_batch_size}
  - {flags: global-batch-size=int, key: train.global_batch_size, note: Default is one micro-batch on each data-parallel rank}
  - {flags: seed=int, key: train.seed}
  - {flags: bf16, key: train.precision, value: bf16, default: fp32}
  - {flags: fp16, key: train.precision, value: fp16}
  - {flags: loss-scale=float, key: train.loss_scale}
  - {flags: initial-loss-scale=float, key: train.initial_loss_scale, note: Under fp16 only}
  - {flags: eval-interval=int, key: train.eval_every, default: 1000}
  - {flags: eval-iters=int, key: train.eval_batches, default: 100}
  - {flags: exit-interval=int, key: train.stop_after_steps, note: Stops at that step but not at its multiples}
  - {flags: exit-duration-in-mins=float, key: train.time_limit_minutes}
  - {flags: deterministic-mode use-deter-comp npu-deterministic, key: megatron.deterministic_mode, value: true}
  - {flags: calculate-per-token-loss, unneeded: the loss is always a mean over the batch's trained tokens}
  - {flags: exit-signal-handler, unneeded: SIGTERM always saves and exits}
  - flags: >-
      attention-softmax-in-fp32 accumulate-allreduce-grads-in-fp32 grad-reduce-in-bf16
      apply-query-key-layer-scaling no-query-key-layer-scaling fp16-lm-cross-entropy
      input-layernorm-in-fp32 disable-bf16-reduced-precision-matmul
    unneeded: softmax, norms, the loss and gradient sums are in fp32
  - {flags: min-loss-scale= loss-scale-window= hysteresis=, unsupported: the dynamic loss scale follows its own rule, harmless: true}
  - {flags: no-check-for-nan-in-loss-and-grad check-for-* rerun-mode=, unsupported: a loss that is not finite stops the run unless train.skip_spikes is set, harmless: true}
  - flags: rampup-batch-size=list step-batch-size-schedule=list
    rule: train.batch_schedule
    note: Each size starts at the step at which Megatron would take it
  - {flags: iterations-to-skip=, unsupported: "no step is named to be left out. See `train.skip_spikes`"}
  - {flags: fp8-format=text, rule: train.precision, note: "`fp8`, with `--bf16`"}
  - flags: fp8-recipe= fp8-margin= fp8-interval= fp8-amax-* fp8-param-gather reuse-grad-buf-for-mxfp8-param-ag
    unneeded: each FP8 scale comes from its tensor's current values
  - flags: no-fp8-wgrad fp8-*-attention first-last-layers-bf16 num-layers-at-*-in-bf16
    unsupported: under fp8 it is the linear layers of all layers that round to FP8
    harmless: true
  - {flags: "fp8* fp4* *-fp8-*", unsupported: "the precisions are fp32, bf16, fp16 and fp8"}
  - {flags: skip-train, unsupported: use the `eval` command}

Parallelism:
  - flags: nproc-per-node=int local-worker-num=int num-gpus=int
    key: parallel.nproc
    note: Before the program's name, as torchrun's options are. Also read from `#SBATCH` and `srun`
  - flags: nnodes=int num-nodes=int
    key: parallel.nnodes
    note: A count that is too small for the layout becomes `???`
  - {flags: node-rank=int, key: parallel.node_rank, note: With several nodes only}
  - {flags: master-addr=text, key: parallel.master_addr, note: "With several nodes only, and `localhost` becomes `???`"}
  - {flags: master-port=int, key: parallel.master_port, note: With several nodes only}
  - {flags: rdzv-endpoint=text, rule: parallel.master_addr parallel.master_port}
  - {flags: tensor-model-parallel-size=int, key: parallel.tensor}
  - {flags: pipeline-model-parallel-size=int, key: parallel.pipeline}
  - {flags: context-parallel-size=int, key: parallel.context}
  - {flags: expert-model-parallel-size=int, key: parallel.expert}
  - flags: expert-tensor-parallel-size=int
    rule: parallel.expert
    note: Here `parallel.tensor` splits the experts too, so fewer groups give a rank the same share
  - flags: context-parallel-algo=text cp-comm-type=list
    rule: parallel.context_algorithm
    note: "`ulysses_cp_algo` and `a2a` are `all_to_all`, and the others `all_gather`"
  - {flags: sequence-parallel, key: parallel.sequence, value: true, note: Left out without tensor parallelism}
  - {flags: num-virtual-stages-per-pipeline-rank=int, key: parallel.virtual_pipeline}
  - {flags: num-layers-per-virtual-pipeline-stage=int, rule: parallel.virtual_pipeline}
  - flags: >-
      num-layer-list=text decoder-first-pipeline-num-layers=int decoder-last-pipeline-num-layers=int
      account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split
    rule: parallel.layers_per_stage
  - {flags: use-distributed-optimizer, key: parallel.distributed_optimizer, value: true}
  - {flags: overlap-grad-reduce, key: parallel.overlap_grad_reduce, value: true}
  - {flags: overlap-param-gather, key: parallel.overlap_param_gather, value: true}
  - {flags: distributed-timeout-minutes=float, key: parallel.timeout_minutes}
  - {flags: disable-gloo-group disable-gloo-process-groups, key: parallel.disable_gloo_group, value: true}
  - flags: >-
      distributed-backend= local-rank= rdzv-id= rdzv-backend= rdzv-conf= standalone use-env max-restarts= monitor-interval= tee=
      redirects= log-dir= worker-num= join= hostfile=
    unneeded: the launcher starts the ranks, and picks the back end by device
  - flags: >-
      attention-mask-type= cp-attention-mask-type= cp-window-size=
      ulysses-degree-in-cp= use-cp-send-recv-overlap kv-head-repeat-before-uly-alltoall adaptive-cp-*
      hierarchical-context-parallel-sizes= attention-mask-on-cpu
    unneeded: the mask is causal, and every algorithm gives the same losses. `parallel.context_algorithm` picks ours
  - flags: >-
      tp-comm-* no-tp-comm-* use-ascend-coc coc-* use-ascend-mc2 use-mc2 no-overlap-p2p-communication
      overlap-p2p-* overlap-param-gather-with-optimizer-step no-align-* ddp-* hccl-* use-sharp
      no-async-tensor-model-parallel-allreduce no-scatter-gather-tensors-in-pipeline async-log-allreduce
      delay-wgrad-compute defer-embedding-wgrad-compute wgrad-deferral-limit= use-nccl-ub
      nccl-communicator-config-path= use-tp-pp-dp-mapping
    unneeded: they tune communication, and leave the result unchanged
  - flags: >-
      pipeline-model-parallel-layout= schedules-method= dualpipev-* tp-2d tp-x= tp-y= use-nd-matmul
      nd*-dim1-size enable-*overlap-* use-*fsdp* *fsdp-* data-parallel-sharding-strategy=
      num-distributed-optimizer-instances=
    unsupported: there is no such layout, so speed and memory differ
    harmless: true
  - {flags: deepspeed* zero-stage=, unsupported: DeepSpeed's config may set the batch or the optimizer. Carry it over yourself}

Kernels and memory:
  - flags: recompute-granularity=text
    key: train.recompute
    choices: {full: full, selective: selective}
  - {flags: recompute-activations, key: train.recompute, value: selective}
  - {flags: checkpoint-activations, key: train.recompute, value: full}
  - {flags: recompute-method=text, key: megatron.recompute_method}
  - {flags: recompute-num-layers=int, key: megatron.recompute_num_layers}
  - {flags: recompute-modules=list, key: megatron.recompute_modules}
  - flags: >-
      use-flash-attn* use-fused-* no-*-fusion gemm-gradient-accumulation-fusion lora-fusion
      cross-entropy-loss-fusion cross-entropy-fusion-impl= attention-backend= no-persist-layer-norm
      shape-order= sparse-mode= pre-tockens= next-tockens= jit-compile disable-jit-fuser
      enable-cuda-graph external-cuda-graph cuda-graph-* te-rng-tracker use-triton-*
    unneeded: the fastest kernels of the device are picked
  - {flags: optimization-level= enable-experimental, unneeded: a patch applies when the config needs it}
  - flags: reuse-fp32-param *manual-gc* empty-unused-memory-level= use-cpu-initialization init-model-with-meta-device no-initialization
    unneeded: they tune memory, and leave the result unchanged
  - flags: >-
      swap-* smart-swap recompute-activation-function* recompute-norm* recompute-in-*
      enable-recompute-layers-per-pp-rank moe-zero-memory* moe-layer-recompute moe-unperm2-mem-optim*
      distribute-saved-activations cpu-offloading* fine-grained-*offloading* offload-modules=
      mla-zero-memory mla-swap-core-attn-out recompute-mla-up-proj recompute-mtp-*
      virtual-optimizer= output-layer-slice-num= loss-compute-mode=
      loss-chunk-size= o2-optimizer o2-gradient use-precision-aware-optimizer main-*-dtype exp-avg-*dtype
    unsupported: the run may need more memory. See `train.recompute` and `plan`
    harmless: true

Checkpoints and logging:
  - {flags: save=path, key: run_dir}
  - flags: load=path pretrained-checkpoint=path enable-hf2mg-convert finetune
    rule: model.path checkpoint.init_from
    note: See [Weights](../guides/migrating.md#weights)
  - {flags: save-interval=int, key: checkpoint.every, default: 0, note: "`checkpoint.keep` is null, as Megatron keeps them all"}
  - {flags: async-save, key: checkpoint.async_save, value: true}
  - {flags: no-load-optim, rule: checkpoint.load_optimizer, note: Only when `--load` is the `--save` folder}
  - {flags: log-interval=int, key: logging.every}
  - {flags: log-throughput, key: logging.log_throughput, value: true}
  - flags: profile profile-step-start=int profile-step-end=int profile-ranks=list
    rule: logging.profile logging.profile_ranks
    note: Traces go to the run's folder
  - {flags: use-pytorch-profiler, unneeded: the profiler is torch's}
  - {flags: tensorboard-dir=path, rule: logging.tensorboard, note: Events go to the run's folder}
  - flags: wandb-project=text wandb-exp-name=text wandb-entity=text use-wandb
    rule: logging.wandb env
  - flags: >-
      ckpt-format= no-save-optim no-save-rng no-load-rng use-dist-ckpt dist-ckpt-* auto-detect-ckpt-format
      *ckpt-fully-parallel-* ckpt-assume-constant-structure use-mp-args-from-checkpoint-args
      use-persistent-ckpt-worker async-ckpt-* async-strategy=
    unneeded: one checkpoint format fits every layout, and always resumes exactly
  - {flags: exit-on-missing-checkpoint, unneeded: missing weights are always an error}
  - {flags: model-type-hf= mg-cache-dir= mg-save-dir=, unneeded: Hugging Face weights are read as they are}
  - {flags: enable-mg2hf-convert hf-save-dir= hf-cfg-dir= only-convert-last-checkpoint, unsupported: run `export` afterwards, harmless: true}
  - {flags: use-checkpoint-args ckpt-step= load-checkpoint-loosely, unsupported: "`import` reads the checkpoint's arguments, and takes the folder of any iteration"}
  - flags: >-
      log-* no-log-* tensorboard-* timing-log-* logging-level= wandb-* *one-logger* moe-per-layer-logging
      profile-* record-memory-history memory-snapshot-path= no-barrier-with-level-1-timing
      save-retain-interval= non-persistent-* adlr-autoresume* enable-high-availability enable-ft-package
      *straggler* inprocess-* flight-recorder-* pytorch-profiler-* nvtx-ranges check-weight-hash-*
    unsupported: there is no such log, profile or recovery setting
    harmless: true
