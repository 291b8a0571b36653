name: wsd
warmup_mode: shift  # for 3% of the run, unless a length is given
warmup_steps: null
decay_steps: null  # the last 20% of the run
decay_shape: linear
final_lr: null  # 0
