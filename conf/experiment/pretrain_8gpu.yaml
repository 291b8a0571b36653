# @package _global_
# Pretrains Qwen3-0.6B on 21B tokens. Fits 8 GPUs of 40 GB. Only planned, never run.
#   python -m launcher experiment=pretrain_8gpu dataset.path=/data/corpus run_dir=out
defaults:
  - override /model: qwen3_600m
  - override /optimizer: adamw
  - override /schedule: wsd
  - override /dataset: files

tokenizer:
  path: Qwen/Qwen3-0.6B
dataset:
  path: data/corpus
  seq_length: 4096
  split: [999, 1, 0]
train:
  device: cuda
  precision: bf16
  steps: 20000
  global_batch_size: 256
  micro_batch_size: 2
  eval_every: 500
  eval_rows: 1024
parallel:
  nproc: 8
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
checkpoint:
  every: 1000
  async_save: true
logging:
  log_throughput: true
