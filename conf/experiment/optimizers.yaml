# @package _global_
# Sweeps four optimizers at six rates on the demo. Fits a laptop with 4 GB. Has run to its end.
#   python -m launcher experiment=optimizers run_dir=runs/optimizers
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: adamw,muon,lars,sgd
      optimizer.lr_scale: 0.1,0.3,1,3,10,30
sweep:
  halving: 3
