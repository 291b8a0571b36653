# @package _global_
# Pretrains Qwen3-0.6B with Muon on 21B tokens. Fits 8 GPUs of 40 GB. Only planned, never run.
#   python -m launcher experiment=muon_8gpu dataset.path=/data/corpus run_dir=out
# It differs from pretrain_8gpu only in the optimizer, so the two runs can be compared.
defaults:
  - pretrain_8gpu
  - override /optimizer: muon
