# The shape of Gemma 3 4B's language model, with new weights.
name: gemma3_4b
num_layers: 34
hidden_size: 2560
num_heads: 8
num_query_groups: 4
head_size: 256
ffn_hidden_size: 10240
vocab_size: 262208
max_positions: 131072
tie_embeddings: true
scale_embeddings: true
rope_theta: 1000000
rope_scaling:
  type: linear
  factor: 8
norm_epsilon: 1.0e-6
norm_zero_centered: true
post_norms: true
qk_norm: true
activation: geglu
layer_types: [sliding, sliding, sliding, sliding, sliding, full]
sliding_window: 1024
sliding_rope_theta: 10000
