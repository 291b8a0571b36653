# The shape of Llama-3.1-8B, with new weights.
name: llama3_8b
num_layers: 32
hidden_size: 4096
num_heads: 32
num_query_groups: 8
ffn_hidden_size: 14336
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
