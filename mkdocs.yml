site_name: Megatron launcher
strict: true
theme:
  name: material
  font: false # so that a reader's browser asks no other host
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
- pymdownx.superfences
- toc: {permalink: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
- README.md
- Tutorials:
  - tutorials/pretrain.md
  - tutorials/fine-tune.md
  - tutorials/cluster.md
  - tutorials/move-over.md
- Guides:
  - Get started:
    - guides/configs.md
    - guides/running.md
    - guides/data.md
    - guides/optimizers.md
    - guides/checkpoints.md
    - guides/monitoring.md
  - Fine-tune:
    - guides/huggingface.md
    - guides/conversations.md
    - guides/lora.md
    - guides/preferences.md
    - guides/distillation.md
    - guides/transformers-layers.md
  - Measure:
    - guides/evaluating.md
    - guides/scoring.md
    - guides/sweeps.md
    - guides/mup.md
  - Scale up:
    - guides/planning.md
    - guides/parallelism.md
    - guides/checking.md
    - guides/clusters.md
    - guides/long-runs.md
    - guides/pretraining.md
  - Move over:
    - guides/migrating.md
    - guides/importing.md
    - guides/llama-factory.md
  - Add your own:
    - guides/callbacks.md
    - guides/objectives.md
    - guides/own-optimizers.md
    - guides/layers.md
    - guides/families.md
- Reference:
  - reference/commands.md
  - reference/config.md
  - reference/recipes.md
  - reference/models.md
  - reference/devices.md
  - reference/files.md
  - reference/flags.md
  - reference/performance.md
  - reference/glossary.md
- development.md
