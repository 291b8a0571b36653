name: lars
lr: auto
lr_scale: 1.0
clip_grad: 1.0
momentum: 0.9
weight_decay: 1.0e-4
eeta: 1.0e-3
