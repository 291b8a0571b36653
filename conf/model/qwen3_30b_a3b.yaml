# The shape of Qwen3-30B-A3B, with new weights.
name: qwen3_30b_a3b
num_layers: 48
hidden_size: 2048
num_heads: 32
num_query_groups: 4
head_size: 128
ffn_hidden_size: 6144
vocab_size: 151936
max_positions: 40960
tie_embeddings: false
rope_theta: 1000000
norm_epsilon: 1.0e-6
qk_norm: true
moe:
  num_experts: 128
  top_k: 8
  ffn_hidden_size: 768
