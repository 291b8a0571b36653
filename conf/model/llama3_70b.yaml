# The shape of Llama-3.1-70B, with new weights.
name: llama3_70b
num_layers: 80
hidden_size: 8192
num_heads: 64
num_query_groups: 8
ffn_hidden_size: 28672
vocab_size: 128256
max_positions: 131072
tie_embeddings: false
rope_theta: 500000
rope_scaling:
  type: llama3
  factor: 8
  low_freq_factor: 1
  high_freq_factor: 4
  original_max_positions: 8192
