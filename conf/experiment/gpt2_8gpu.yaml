# @package _global_
# Pretrains GPT-2 (124M) on 10B tokens. Fits 8 GPUs of 40 GB. Only planned, never run.
#   python -m launcher experiment=gpt2_8gpu dataset.path=/data/corpus run_dir=out
# The peak and final rates and the batch are nanoGPT's, whose run is 30 times as long.
defaults:
  - override /model: gpt2_124m
  - override /dataset: files

tokenizer:
  path: openai-community/gpt2
vars:
  adamw_lr: 6.0e-4
optimizer:
  lr: ${oc.select:vars.${optimizer.name}_lr,auto} # that rate under AdamW, and auto under another
schedule:
  final_lr_ratio: 0.1
dataset:
  path: data/corpus
  seq_length: 1024
  split: [999, 1, 0]
train:
  device: cuda
  precision: bf16
  tokens: 1.0e+10
  global_batch_size: 480
  micro_batch_size: 12
  eval_every: 500
  eval_rows: 1920
parallel:
  nproc: 8
  overlap_grad_reduce: true
checkpoint:
  every: 1000
  async_save: true
logging:
  log_throughput: true
