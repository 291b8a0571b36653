# The shape of SmolLM2-135M, with new weights.
name: smollm2_135m
num_layers: 30
hidden_size: 576
num_heads: 9
num_query_groups: 3
ffn_hidden_size: 1536
vocab_size: 49152
max_positions: 8192
tie_embeddings: true
rope_theta: 100000
