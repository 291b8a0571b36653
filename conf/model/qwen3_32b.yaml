# The shape of Qwen3-32B, with new weights.
name: qwen3_32b
num_layers: 64
hidden_size: 5120
num_heads: 64
num_query_groups: 8
head_size: 128
ffn_hidden_size: 25600
vocab_size: 151936
max_positions: 40960
tie_embeddings: false
rope_theta: 1000000
norm_epsilon: 1.0e-6
qk_norm: true
