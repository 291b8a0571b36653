# Every key of the schema can be overridden, whether or not a file here shows it.
defaults:
  - _self_
  - optimizer: adamw
  - schedule: cosine
  - dataset: demo
  - finetune: none
  - model: tiny
  - experiment: null
  - override hydra/help: launcher

# null: a new folder under runs/. The same folder again resumes the run.
run_dir: null
