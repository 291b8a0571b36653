# The shape of Qwen2.5-7B, with new weights.
name: qwen2_7b
num_layers: 28
hidden_size: 3584
num_heads: 28
num_query_groups: 4
ffn_hidden_size: 18944
vocab_size: 152064
max_positions: 131072
tie_embeddings: false
rope_theta: 1000000
norm_epsilon: 1.0e-6
qkv_bias: true
