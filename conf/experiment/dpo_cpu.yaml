# @package _global_
# DPO with LoRA on SmolLM2-135M-Instruct. Fits a laptop with 8 GB. Has run for 3 steps.
#   python -m launcher experiment=dpo_cpu dataset.path=pairs.jsonl run_dir=out
# Each row has a prompt, a chosen answer and a rejected one.
defaults:
  - override /model: hf
  - override /finetune: dpo_lora
  - override /dataset: files

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset:
  path: data/pairs.jsonl
  seq_length: 512
train:
  device: cpu
  epochs: 1
  global_batch_size: 8
  micro_batch_size: 1
  eval_rows: 32
checkpoint:
  every: 50
