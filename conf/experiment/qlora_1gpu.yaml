# @package _global_
# QLoRA on Qwen3-32B, with the base in 4 bits. Fits 1 GPU of 40 GB. Only planned, never run.
#   python -m launcher experiment=qlora_1gpu dataset.path=my.json run_dir=out
# It needs the nf4 extra. The adapters, batch and clipping follow QLoRA's Guanaco 33B script.
# For a model of another shape, add model=hf model.path=FOLDER_OR_HUB_ID.
defaults:
  - override /model: qwen3_32b # so that `plan` works before anything is downloaded
  - override /finetune: lora
  - override /schedule: const
  - override /dataset: files

model:
  path: Qwen/Qwen3-32B
finetune:
  lora:
    base_precision: nf4
    rank: 64
    alpha: 16
    dropout: 0.05
optimizer:
  clip_grad: 0.3
  weight_decay: 0
schedule:
  warmup_fraction: 0.03
dataset:
  path: data/conversations.json
  seq_length: 2048
train:
  device: cuda
  precision: bf16
  epochs: 2
  global_batch_size: 16
  micro_batch_size: 1
  recompute: full
