# The shape of Llama-3.2-1B, with new weights.
name: llama3_1b
num_layers: 16
hidden_size: 2048
num_heads: 32
num_query_groups: 8
ffn_hidden_size: 8192
vocab_size: 128256
max_positions: 131072
tie_embeddings: true
rope_theta: 500000
rope_scaling:
  type: llama3
  factor: 32
  low_freq_factor: 1
  high_freq_factor: 4
  original_max_positions: 8192
