# @package _global_
# DPO on all weights of Qwen3-8B. Fits 8 GPUs of 80 GB. Only planned, never run.
#   python -m launcher experiment=dpo_8gpu dataset.path=pairs.jsonl run_dir=out
# The rate, beta, warm-up and epochs are those of Zephyr-7B-beta in the Alignment Handbook.
# For a model of another shape, add model=hf model.path=FOLDER_OR_HUB_ID.
defaults:
  - override /model: qwen3_8b # so that `plan` works before anything is downloaded
  - override /finetune: dpo
  - override /dataset: files

model:
  path: Qwen/Qwen3-8B
finetune:
  preference:
    beta: 0.01
vars:
  adamw_lr: 5.0e-7
optimizer:
  lr: ${oc.select:vars.${optimizer.name}_lr,auto} # that rate under AdamW, and auto under another
schedule:
  warmup_fraction: 0.1
dataset:
  path: data/pairs.jsonl
  seq_length: 2048
train:
  device: cuda
  precision: bf16
  epochs: 1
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
  every: 100
