# Only low-rank adapters are trained, on the answers in conversations.
# For plain text, add finetune.is_instruction_dataset=false.
name: lora
lora:
  rank: 8
  alpha: 16.0
