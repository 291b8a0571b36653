"""The fields that not even a `model.spec` can declare, because the launcher answers for them."""

# Each of our keys, and the fields that it sets.
_FIELDS_OF_KEYS = {
    "finetune.variable_seq_lengths": "variable_seq_lengths",
    "model.activation": "activation_func gated_linear_unit",
    "model.attention_dropout": "attention_dropout",
    "model.bias": "add_bias_linear",
    "model.dropout": "hidden_dropout",
    "model.ffn_hidden_size": "ffn_hidden_size",
    "model.head_size": "kv_channels",
    "model.hidden_size": "hidden_size",
    "model.init_std": "embedding_init_method init_method init_method_std output_layer_init_method",
    "model.moe": "moe_aux_loss_coeff moe_ffn_hidden_size moe_router_pre_softmax "
    "moe_router_topk num_moe_experts moe_router_enable_expert_bias moe_router_bias_update_rate",
    "model.norm_epsilon": "layernorm_epsilon",
    "model.normalization": "normalization",
    "model.num_heads": "num_attention_heads",
    "model.num_layers": "num_layers",
    "model.num_query_groups": "num_query_groups",
    "model.qk_norm": "qk_layernorm",
    "model.qkv_bias": "add_qkv_bias",
    "parallel.context": "context_parallel_size",
    "parallel.expert": "expert_model_parallel_size",
    "parallel.layers_per_stage": "account_for_embedding_in_pipeline_split "
    "account_for_loss_in_pipeline_split "
    "num_layers_in_first_pipeline_stage "
    "num_layers_in_last_pipeline_stage pipeline_model_parallel_layout",
    "parallel.pipeline": "pipeline_model_parallel_size",
    "parallel.sequence": "sequence_parallel",
    "parallel.tensor": "expert_tensor_parallel_size tensor_model_parallel_size",
    "parallel.virtual_pipeline": "virtual_pipeline_model_parallel_size",
    "train.precision": "autocast_dtype bf16 enable_autocast fp16 params_dtype pipeline_dtype",
    "train.recompute": "moe_layer_recompute recompute_granularity",
}
KEY_THAT_SETS = {name: key for key, names in _FIELDS_OF_KEYS.items() for name in names.split()}

# A `model.spec` may read these. The built-in layers compute the same from a key of ours.
_FIELDS_OF_BLOCKS = {
    "model.attention_gate": "attention_output_gate",
    "model.attention_sinks": "softmax_type",
    "model.latent_attention": "multi_latent_attention",
    "model.layer_types": "window_attn_skip_freq linear_attention_freq",
    "model.moe.dense_layers": "moe_layer_freq",
    "model.moe.shared_ffn_hidden_size": "moe_shared_expert_intermediate_size",
    "model.moe.shared_gate": "moe_shared_expert_gate",
    "model.sliding_window": "window_size",
}
KEY_OF_BLOCK = {name: key for key, names in _FIELDS_OF_BLOCKS.items() for name in names.split()}

# They steer Megatron's own training loop, initialisation or inference, none of which runs here.
_LOOP_FIELDS = """
_cpu_offloading_context async_tensor_model_parallel_allreduce attention_cp_layout
barrier_with_L1_time calculate_per_token_loss cp_comm_type cross_entropy_fusion_impl
cross_entropy_loss_fusion cross_entropy_mxfp8_grad cuda_graph_impl cuda_graph_modules
cuda_graph_pair_hybrid_layers cuda_graph_retain_backward_graph cuda_graph_scope
cuda_graph_thd_max_packed_sequences cuda_graph_use_single_mempool cuda_graph_warmup_steps
defer_embedding_wgrad_compute delay_offload_until_cuda_graph delay_wgrad_compute
disable_bf16_reduced_precision_matmul dynamic_context_parallel enable_cuda_graph
experimental_attention_variant_loss_scale_func expert_gtp_weight_remat_size
expert_tensor_parallel_num_weight_shards external_cuda_graph finalize_model_grads_func
flash_decode grad_scale_func grad_sync_func gradient_accumulation_fusion gtp_expert_remat_nccl_ub
gtp_remat_nccl_ub gtp_remat_opt_in_modules gtp_weight_remat_size hetereogenous_dist_checkpoint
heterogeneous_block_specs hierarchical_context_parallel_sizes high_priority_a2a_comm_stream
hybrid_context_parallel inference_cuda_graph_scope inference_disable_triton_nvls_kernels
inference_flashinfer_mxfp8_token_capacity inference_fuse_tp_communication
inference_grouped_gemm_backend inference_moe_disable_fused_quant_kernels
inference_moe_nvfp4_recipe inference_moe_router_backend inference_moe_token_dispatcher_type
inference_rng_tracker inference_sampling_seed init_model_with_meta_device linear_cp_layout
log_max_attention_logit max_seq_length_per_sample max_seqlen_per_dp_cp_rank
mhc_recompute_attn_cuda_graph_split min_dynamic_context_parallel_size mlp_chunks_for_prefill
moe_enable_routing_replay moe_expert_rank_capacity_factor moe_extended_tp moe_grad_scale_func
moe_pad_experts_for_cuda_graph_inference moe_per_layer_logging
moe_router_qb_num_bins moe_router_quantile_balancing_ema
moe_router_quantile_balancing_estimation_scope moe_router_skip_muon moe_token_dropping
moe_training_matches_inference moe_virtual_expert_load_balance mtp_grad_scale_func
mup_attn_scale_power mup_base_head_dim mup_base_hidden_size mup_embedding_mult mup_output_mult
mup_width_mult nccl_all_reduce_for_prefill no_sync_func
num_microbatches_with_partial_activation_checkpoints overlap_p2p_comm_warmup_flush
pad_packed_seq_alignment param_sync_func perform_initialization
pipeline_model_parallel_comm_backend qk_clip qk_clip_alpha qk_clip_threshold
sequence_packing_scheduler tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards
test_mode timers use_cpu_initialization use_inference_optimized_layers use_mup
use_ring_exchange_p2p use_te_activation_func wgrad_deferral_limit
"""
DECIDED_BY_THE_LOOP = frozenset(_LOOP_FIELDS.split())

# It asks for a part of the model that stands after the layers, where no layer spec reaches.
OUTSIDE_THE_LAYERS = frozenset({"mtp_num_layers"})
