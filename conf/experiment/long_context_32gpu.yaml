# @package _global_
# Extends Qwen3-8B-Base to 128k tokens with YaRN. Fits 32 GPUs of 80 GB. Only planned, never run.
#   python -m launcher experiment=long_context_32gpu dataset.path=/data/books run_dir=/shared/out \
#       hydra/launcher=slurm hydra.launcher.partition=gpu
# It trains on 4B tokens, which should come from long documents. Each text file is one document.
# For JSON or Parquet, where each row is one, add dataset.document=line.
defaults:
  - override /model: qwen3_8b # so that `plan` works before anything is downloaded
  - override /dataset: files

model:
  path: Qwen/Qwen3-8B-Base
  max_positions: 131072
  rope_scaling:
    type: yarn
    factor: 4
    original_max_positions: 32768
schedule:
  final_lr_ratio: 0.1
dataset:
  path: data/books
  document: file
  seq_length: 131072
  split: [99, 1, 0]
train:
  device: cuda
  precision: bf16
  steps: 1000
  global_batch_size: 32
  micro_batch_size: 1
  eval_every: 100
  eval_rows: 32
parallel:
  nnodes: 4
  nproc: 8
  tensor: 4
  sequence: true
  context: 8
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
checkpoint:
  every: 100
  async_save: true
logging:
  log_throughput: true
