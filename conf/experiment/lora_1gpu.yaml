# @package _global_
# LoRA on Qwen3-8B. Fits 1 GPU of 24 GB. Only planned, never run.
#   python -m launcher experiment=lora_1gpu dataset.path=my.json run_dir=out
# The rank, batch, epochs and warm-up are those of LLaMA-Factory's llama3_lora_sft.yaml.
# For a model of another shape, add model=hf model.path=FOLDER_OR_HUB_ID.
defaults:
  - override /model: qwen3_8b # so that `plan` works before anything is downloaded
  - override /finetune: lora
  - override /dataset: files

model:
  path: Qwen/Qwen3-8B
finetune:
  lora:
    rank: 8
    alpha: 16
schedule:
  warmup_fraction: 0.1
dataset:
  path: data/conversations.json
  seq_length: 2048
train:
  device: cuda
  precision: bf16
  epochs: 3
  global_batch_size: 8
  micro_batch_size: 1
  recompute: full
