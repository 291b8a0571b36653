name: stepped
warmup_steps: null  # none
boundaries: null  # at 1/2 and 3/4 of the run
factors: null  # 1, 0.1, 0.01
