# @package _global_
# Trains four tiny sizes for a scaling law. Fits a laptop with 4 GB. Has run to its end.
#   python -m launcher experiment=ladder run_dir=runs/ladder
#   python -m launcher fit runs/ladder
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vars.width: 16,32,48,64
vars:
  width: 64
model:
  hidden_size: ${vars.width}
  num_heads: ${calc:${vars.width} // 8}
  ffn_hidden_size: ${calc:${vars.width} * 2}
  num_layers: 2
train:
  steps: ${calc:${vars.width} * 10}
