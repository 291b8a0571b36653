# @package _global_
# Fine-tunes all weights of Qwen3-8B. Fits 8 GPUs of 80 GB. Only planned, never run.
#   python -m launcher experiment=finetune_8gpu dataset.path=my.json run_dir=out
# For a model of another shape, add model=hf model.path=FOLDER_OR_HUB_ID.
defaults:
  - override /model: qwen3_8b # so that `plan` works before anything is downloaded
  - override /finetune: sft
  - override /dataset: files

model:
  path: Qwen/Qwen3-8B
dataset:
  path: data/conversations.json
  seq_length: 4096
train:
  device: cuda
  precision: bf16
  epochs: 2
  global_batch_size: 128
  micro_batch_size: 1
parallel:
  nproc: 8
  tensor: 2
  sequence: true
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
checkpoint:
  every: 200
