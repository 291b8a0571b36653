# The shape of DeepSeek-V2-Lite, with new weights.
name: deepseek_v2_lite
num_layers: 27
hidden_size: 2048
num_heads: 16
head_size: 192
ffn_hidden_size: 10944
vocab_size: 102400
max_positions: 163840
tie_embeddings: false
rope_theta: 10000
rope_scaling:
  type: yarn
  factor: 40
  original_max_positions: 4096
  mscale: 0.707
  mscale_all_dim: 0.707
norm_epsilon: 1.0e-6
latent_attention:
  key_value_rank: 512
  rope_head_size: 64
  value_head_size: 128
moe:
  num_experts: 64
  top_k: 6
  ffn_hidden_size: 1408
  shared_ffn_hidden_size: 2816
  dense_layers: [0]
  normalize_top_k: false
  aux_loss_coeff: 0
  sequence_aux_loss_coeff: 1.0e-3
