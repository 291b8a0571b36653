app_name: launcher
header: Trains language models on megatron-core.
footer: Hydra's own flags (--cfg, --config-dir, --info, -sc) are listed by --hydra-help.
template: |
  ${hydra.help.header}

  python -m launcher [overrides]               train; the same run_dir again resumes
  python -m launcher -m [overrides]            sweep, such as optimizer=sgd,lars
  python -m launcher COMMAND --help            one of the commands below

    resume RUN_DIR [overrides]                 continue or extend a run
    plan [overrides]                           validate; show layout, batch and memory
    verify [overrides]                         check this config against independent results
    prepare OUT_PREFIX [overrides]             tokenise to Megatron's .bin and .idx
    preview [overrides]                        show samples, with trained tokens coloured
    eval SOURCE [overrides]                    loss of a run or a Hugging Face model
    generate SOURCE [--prompt TEXT]            its answers, or a chat with it
    export RUN_DIR OUT_DIR                     write a Hugging Face folder
    report RUN_OR_SWEEP_DIR                    write report.html
    compare RUN RUN...                         what differs between runs, and their results
    fit SWEEP... [--predict N TOKENS]          fit a scaling law, and predict a larger run
    migrate SCRIPT.sh                          turn a Megatron script into YAML
    import MEGATRON_DIR OUT_DIR [overrides]    turn a Megatron checkpoint into a run folder
    doctor [--train]                           versions and devices; short runs that prove them

  == Groups: pick with group=choice ==

  $APP_CONFIG_GROUPS
  == Config: override with section.key=value. A null is implied by other keys ==

  $CONFIG
  ${hydra.help.footer}
