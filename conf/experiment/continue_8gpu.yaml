# @package _global_
# Continues Qwen3-8B-Base on 5B tokens of your text. Fits 8 GPUs of 80 GB. Only planned, never run.
#   python -m launcher experiment=continue_8gpu dataset.path=/data/corpus run_dir=out
# So that it forgets less, blend in general text: 'dataset.path=[mine,web]' 'dataset.weights=[3,1]'.
# For a model of another shape, add model=hf model.path=FOLDER_OR_HUB_ID model.max_positions=null.
defaults:
  - override /model: qwen3_8b # so that `plan` works before anything is downloaded
  - override /dataset: files

model:
  path: Qwen/Qwen3-8B-Base
  max_positions: 32768
schedule:
  final_lr_ratio: 0.1
dataset:
  path: data/corpus
  seq_length: 4096
  split: [999, 1, 0]
train:
  device: cuda
  precision: bf16
  tokens: 5.0e+9
  global_batch_size: 512
  micro_batch_size: 1
  eval_every: 200
  eval_rows: 512
parallel:
  nproc: 8
  tensor: 2
  sequence: true
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
checkpoint:
  every: 200
  async_save: true
logging:
  log_throughput: true
