# Only low-rank adapters learn a teacher's distribution over the tokens of the answers.
# Give finetune.distill.teacher. For plain text, add finetune.is_instruction_dataset=false.
name: distill_lora
distill:
  temperature: 1.0
  weight: 0.5
  top_k: 64
lora:
  rank: 8
  alpha: 16.0
