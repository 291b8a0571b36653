# The shape of Llama-2-7B, with new weights.
name: llama2_7b
num_layers: 32
hidden_size: 4096
num_heads: 32
num_query_groups: 32
ffn_hidden_size: 11008
vocab_size: 32000
max_positions: 4096
tie_embeddings: false
rope_theta: 10000
