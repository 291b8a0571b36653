app_name: launcher
header: Trains language models on megatron-core.
footer: Hydra's own flags, such as --config-dir for your own files, are listed by --hydra-help.
template: |
  ${hydra.help.header}

  python -m launcher [overrides]               train; the same run_dir again resumes
  python -m launcher -m [overrides]            sweep over values, such as optimizer=sgd,lars
  python -m launcher COMMAND --help            explain one of the commands below

  An override picks a file from a group (optimizer=muon) or sets a key (train.steps=200):

    python -m launcher optimizer=muon train.steps=200 run_dir=runs/first

  == Commands ==

    resume RUN_DIR [overrides]                 continue or extend a run
    plan [overrides]                           show a run's layout, memory and time, without training
    verify [overrides]                         check a config against transformers and one rank
    prepare OUT_PREFIX [overrides]             tokenise data to Megatron's .bin and .idx files
    preview [overrides]                        show samples, with the trained tokens coloured
    eval SOURCE [overrides]                    score a run or a Hugging Face model
    generate SOURCE [--prompt TEXT]            answer prompts with a model, or chat with it
    export RUN_DIR OUT_DIR                     write a run's model as a Hugging Face folder
    report RUN_OR_SWEEP_DIR                    write an HTML page of curves
    compare RUN RUN...                         show what differs between runs, and their results
    fit SWEEP... [--predict N TOKENS]          fit a scaling law, and predict a larger run
    migrate SCRIPT                             convert a Megatron script or a LLaMA-Factory config
    import MEGATRON_DIR OUT_DIR [overrides]    convert a Megatron checkpoint to a run folder
    doctor [--train]                           check this machine's packages and devices

  == Recipes: start from one with experiment=NAME ==

  <recipes>

  == Groups: pick with group=choice ==

  $APP_CONFIG_GROUPS
  == Common keys ==

    run_dir=FOLDER                             where the run is saved
    model=hf model.path=FOLDER_OR_HUB_ID       start from a Hugging Face model
    dataset=files dataset.path=FILE_OR_FOLDER  train on your own data
    train.steps=N, train.epochs=N              the length of the run
    train.stop_after_steps=N                   save and stop early, to go on later
    optimizer.lr=RATE                          the peak learning rate
    parallel.nproc=N                           how many devices to use on each node

  Add --cfg job to a command line to print every key with its value.
  The config reference, docs/reference/config.md, explains each key.
  ${hydra.help.footer}
