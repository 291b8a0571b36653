# The shape of gpt-oss-20b, with new weights.
name: gpt_oss_20b
num_layers: 24
hidden_size: 2880
num_heads: 64
num_query_groups: 8
head_size: 64
ffn_hidden_size: 2880
vocab_size: 201088
max_positions: 131072
tie_embeddings: false
rope_theta: 150000
rope_scaling:
  type: yarn
  factor: 32
  original_max_positions: 4096
  truncate: false
bias: true
activation: clamped_swiglu
attention_sinks: true
layer_types: [sliding, full]
sliding_window: 128
# aux_loss_coeff keeps its default. The 0.9 of config.json, in every layer, would drown the model's loss.
moe:
  num_experts: 32
  top_k: 4
