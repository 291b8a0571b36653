# @package _global_
# Distils Qwen3-8B into Qwen3-0.6B. Fits 8 GPUs of 40 GB. Only planned, never run.
#   python -m launcher experiment=distill_8gpu dataset.path=my.json run_dir=out
# For a student of another shape, add model=hf model.path=FOLDER_OR_HUB_ID.
defaults:
  - override /model: qwen3_600m # `plan` still needs the teacher's config.json
  - override /finetune: distill
  - override /dataset: files

model:
  path: Qwen/Qwen3-0.6B
finetune:
  distill:
    teacher: Qwen/Qwen3-8B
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
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
