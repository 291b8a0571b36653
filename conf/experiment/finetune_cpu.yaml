# @package _global_
# Fine-tunes SmolLM2-135M-Instruct, with an EMA. Fits a laptop with 8 GB. Has run for 3 steps.
#   python -m launcher experiment=finetune_cpu dataset.path=my.json run_dir=out
defaults:
  - override /model: hf
  - override /finetune: sft
  - override /optimizer: fused_ema_adamw
  - override /dataset: files

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset:
  path: data/conversations.json
  seq_length: 512
train:
  device: cpu
  epochs: 1
  global_batch_size: 8
  micro_batch_size: 1 # one sample needs no padding, and a CPU gains nothing from more
  eval_rows: 32
checkpoint:
  every: 50
