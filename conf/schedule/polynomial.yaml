name: polynomial
warmup_mode: shift  # for 3% of the run, unless a length is given
warmup_steps: null
decay_steps: null  # ends on the last step
final_lr: null  # 0
power: 1.0  # linear
