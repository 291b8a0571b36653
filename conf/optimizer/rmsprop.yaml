name: rmsprop
lr: auto
lr_scale: 1.0
clip_grad: 1.0
momentum: 0.9
base_decay_exponent: -14
epsilon: 1.0e-7
