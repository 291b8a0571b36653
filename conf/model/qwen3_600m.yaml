# The shape of Qwen3-0.6B, with new weights.
name: qwen3_600m
num_layers: 28
hidden_size: 1024
num_heads: 16
num_query_groups: 8
head_size: 128
ffn_hidden_size: 3072
vocab_size: 151936
max_positions: 40960
tie_embeddings: true
rope_theta: 1000000
norm_epsilon: 1.0e-6
qk_norm: true
