# As slurm, but it asks for no GPUs. For NPUs add hydra.launcher.gres.
defaults:
  - slurm

gpus_per_node: null
