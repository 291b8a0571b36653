# @package _global_
# Pretrains Llama-3.1-70B on 2T tokens. Fits 512 GPUs of 80 GB. Only planned, never run.
#   python -m launcher experiment=llama_70b_512gpu dataset.path=/data/tokens run_dir=/shared/out \
#       hydra/launcher=slurm hydra.launcher.partition=gpu
# The hub gives this tokenizer only to those who accept Meta's licence.
# It reads .bin and .idx files. To write them with this recipe's tokenizer, first run
# `python -m launcher prepare /data/tokens experiment=llama_70b_512gpu dataset=files dataset.path=TEXT`.
defaults:
  - override /model: llama3_70b
  - override /dataset: indexed

model:
  max_positions: 8192
  rope_scaling: null # it belongs to the later stage that extends the context
tokenizer:
  path: meta-llama/Llama-3.1-70B
vars:
  adamw_lr: 1.5e-4
optimizer:
  lr: ${oc.select:vars.${optimizer.name}_lr,auto} # that rate under AdamW, and auto under another
schedule:
  warmup_fraction: 0.01
  final_lr_ratio: 0.1
dataset:
  path: data/tokens
  seq_length: 8192
  split: [9999, 1, 0]
train:
  device: cuda
  precision: bf16
  tokens: 2.0e+12
  global_batch_size: 1024
  micro_batch_size: 1
  skip_spikes: 10
  eval_every: 1000
  eval_rows: 1024
parallel:
  nnodes: 64
  nproc: 8
  tensor: 8
  sequence: true
  pipeline: 4
  virtual_pipeline: 4
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
checkpoint:
  every: 1000
  async_save: true
logging:
  log_throughput: true
