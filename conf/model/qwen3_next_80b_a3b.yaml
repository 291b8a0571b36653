# The shape of Qwen3-Next-80B-A3B, with new weights.
# It was trained with multi-token prediction: add model.mtp.num_layers=1
name: qwen3_next_80b_a3b
num_layers: 48
hidden_size: 2048
num_heads: 16
num_query_groups: 2
head_size: 256
ffn_hidden_size: 5120
vocab_size: 151936
max_positions: 262144
tie_embeddings: false
rope_theta: 10000000
rope_fraction: 0.25
norm_epsilon: 1.0e-6
norm_zero_centered: true
qk_norm: true
attention_gate: true
layer_types: [linear, linear, linear, full]
delta_net:
  num_key_heads: 16
  num_value_heads: 32
  key_head_size: 128
  value_head_size: 128
moe:
  num_experts: 512
  top_k: 10
  ffn_hidden_size: 512
  shared_ffn_hidden_size: 512
  shared_gate: true
