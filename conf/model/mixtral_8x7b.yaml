# The shape of Mixtral-8x7B-v0.1, with new weights.
name: mixtral_8x7b
num_layers: 32
hidden_size: 4096
num_heads: 32
num_query_groups: 8
ffn_hidden_size: 14336
vocab_size: 32000
max_positions: 32768
tie_embeddings: false
rope_theta: 1000000
moe:
  num_experts: 8
  top_k: 2
  aux_loss_coeff: 0.02
