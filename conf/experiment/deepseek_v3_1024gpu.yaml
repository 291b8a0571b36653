# @package _global_
# Pretrains DeepSeek-V3 on 14.8T tokens. Fits 1,024 GPUs of 80 GB. Only planned, never run.
#   python -m launcher experiment=deepseek_v3_1024gpu dataset.path=/data/tokens run_dir=/shared/out \
#       hydra/launcher=slurm hydra.launcher.partition=gpu
# The peak rate, the first and last batch, the length and model.init_std follow DeepSeek's
# technical report. That run had 2,048 GPUs and FP8, and ended at constant low rates.
# It reads .bin and .idx files. To write them with this recipe's tokenizer, first run
# `python -m launcher prepare /data/tokens experiment=deepseek_v3_1024gpu dataset=files dataset.path=TEXT`.
defaults:
  - override /model: deepseek_v3
  - override /schedule: wsd
  - override /dataset: indexed

model:
  max_positions: 4096
  rope_scaling: null # it belongs to the later stage that extends the context
  init_std: 0.006
  mtp:
    num_layers: 1
    loss_weight: 0.3
tokenizer:
  path: deepseek-ai/DeepSeek-V3
vars:
  adamw_lr: 2.2e-4
optimizer:
  lr: ${oc.select:vars.${optimizer.name}_lr,auto} # that rate under AdamW, and auto under another
schedule:
  warmup_fraction: 0.008 # about 2,000 steps
  decay_fraction: 0.32 # from about 10T tokens on
  decay_shape: cosine
  final_lr_ratio: 0.1
dataset:
  path: data/tokens
  seq_length: 4096
  split: [9999, 1, 0]
train:
  device: cuda
  precision: bf16
  tokens: 1.48e+13
  global_batch_size: 15360
  micro_batch_size: 1
  batch_schedule: [[1, 3072], [3700, 6144], [7400, 9216], [11100, 12288], [14900, 15360]]
  recompute: full
  skip_spikes: 10
  eval_every: 1000
  eval_rows: 15360
parallel:
  nnodes: 128
  nproc: 8
  pipeline: 16
  layers_per_stage: [4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 4, 1] # the last also has the output
  expert: 8
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
checkpoint:
  every: 1000
  async_save: true
logging:
  log_throughput: true
