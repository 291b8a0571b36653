# Only low-rank adapters learn to prefer each pair's chosen answer to its rejected one.
name: dpo_lora
preference:
  loss: sigmoid
  beta: 0.1
lora:
  rank: 8
  alpha: 16.0
