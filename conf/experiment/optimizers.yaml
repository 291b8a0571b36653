# @package _global_
# Compares four optimizers, each at six rates, on the demo. It runs on a laptop:
#   python -m launcher experiment=optimizers run_dir=runs/optimizers
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: adamw,muon,lars,sgd
      optimizer.lr_scale: 0.1,0.3,1,3,10,30
sweep:
  halving: 3
