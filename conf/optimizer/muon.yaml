name: muon
lr: auto
lr_scale: 1.0
clip_grad: 1.0
weight_decay: 0.1
decay_biases_and_norms: false
momentum: 0.95
nesterov: true
ns_steps: 5
betas: [0.9, 0.95]
eps: 1.0e-8
