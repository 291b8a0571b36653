# The shape of Qwen3-8B, with new weights.
name: qwen3_8b
num_layers: 36
hidden_size: 4096
num_heads: 32
num_query_groups: 8
head_size: 128
ffn_hidden_size: 12288
vocab_size: 151936
max_positions: 40960
tie_embeddings: false
rope_theta: 1000000
norm_epsilon: 1.0e-6
qk_norm: true
