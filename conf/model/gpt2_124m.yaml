# The shape of GPT-2 (124M), with new weights.
name: gpt2_124m
num_layers: 12
hidden_size: 768
num_heads: 12
vocab_size: 50257
max_positions: 1024
normalization: layernorm
activation: gelu_tanh
position_embedding: learned
bias: true
