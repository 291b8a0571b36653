name: const
warmup_steps: null  # none
