# @package _global_
# LoRA on SmolLM2-135M-Instruct. Fits a laptop with 8 GB. Has run for 3 steps.
#   python -m launcher experiment=lora_cpu dataset.path=my.json run_dir=out
defaults:
  - override /model: hf
  - override /finetune: lora
  - override /dataset: files

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
finetune:
  lora:
    rank: 16
    alpha: 32
dataset:
  path: data/conversations.json
  seq_length: 512
train:
  device: cpu
  epochs: 3
  global_batch_size: 8
  micro_batch_size: 1
  eval_rows: 32
checkpoint:
  every: 50
