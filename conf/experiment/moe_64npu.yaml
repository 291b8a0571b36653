# @package _global_
# Pretrains the MoE Qwen3-30B-A3B on 300B tokens. Fits 64 NPUs of 64 GB. Only planned, never run.
#   python -m launcher experiment=moe_64npu dataset.path=/data/tokens run_dir=/shared/out \
#       parallel.master_addr=node0 parallel.node_rank=0
# Run it on each of the 8 nodes, with that node's own node_rank.
# It reads .bin and .idx files. To write them with this recipe's tokenizer, first run
# `python -m launcher prepare /data/tokens experiment=moe_64npu dataset=files dataset.path=TEXT`.
defaults:
  - override /model: qwen3_30b_a3b
  - override /schedule: wsd
  - override /dataset: indexed

tokenizer:
  path: Qwen/Qwen3-30B-A3B
vars:
  adamw_lr: 3.0e-4
optimizer:
  lr: ${oc.select:vars.${optimizer.name}_lr,auto} # that rate under AdamW, and auto under another
schedule:
  warmup_fraction: 0.01
  final_lr_ratio: 0.1
dataset:
  path: data/tokens
  seq_length: 4096
  split: [9999, 1, 0]
train:
  device: npu
  precision: bf16
  tokens: 3.0e+11
  global_batch_size: 1024
  micro_batch_size: 1
  skip_spikes: 10
  eval_every: 1000
  eval_rows: 1024
parallel:
  nnodes: 8
  nproc: 8
  pipeline: 4
  expert: 8
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
checkpoint:
  every: 1000
  async_save: true
logging:
  log_throughput: true
