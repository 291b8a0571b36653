# The shape of Qwen2.5-0.5B, with new weights.
name: qwen2_500m
num_layers: 24
hidden_size: 896
num_heads: 14
num_query_groups: 2
ffn_hidden_size: 4864
vocab_size: 151936
max_positions: 32768
tie_embeddings: true
rope_theta: 1000000
norm_epsilon: 1.0e-6
qkv_bias: true
