# All weights are trained, on the answers in conversations.
name: sft
