# The shape of Mistral-7B-v0.3, with new weights.
name: mistral_7b
num_layers: 32
hidden_size: 4096
num_heads: 32
num_query_groups: 8
ffn_hidden_size: 14336
vocab_size: 32768
max_positions: 32768
tie_embeddings: false
rope_theta: 1000000
family: mistral
