# @package _global_
# Distils SmolLM2-360M-Instruct into its 135M size. Fits a laptop with 8 GB. Has run for 3 steps.
#   python -m launcher experiment=distill_cpu dataset.path=my.json run_dir=out
defaults:
  - override /model: hf
  - override /finetune: distill
  - override /dataset: files

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
finetune:
  distill:
    teacher: HuggingFaceTB/SmolLM2-360M-Instruct
dataset:
  path: data/conversations.json
  seq_length: 512
train:
  device: cpu
  epochs: 2
  global_batch_size: 8
  micro_batch_size: 1
  eval_rows: 32
checkpoint:
  every: 50
