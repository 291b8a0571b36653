# All weights learn to prefer each pair's chosen answer to its rejected one.
name: dpo
preference:
  loss: sigmoid
  beta: 0.1
