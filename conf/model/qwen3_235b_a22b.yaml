# The shape of Qwen3-235B-A22B, with new weights.
name: qwen3_235b_a22b
num_layers: 94
hidden_size: 4096
num_heads: 64
num_query_groups: 4
head_size: 128
ffn_hidden_size: 12288
vocab_size: 151936
max_positions: 40960
tie_embeddings: false
rope_theta: 1000000
norm_epsilon: 1.0e-6
qk_norm: true
moe:
  num_experts: 128
  top_k: 8
  ffn_hidden_size: 1536
