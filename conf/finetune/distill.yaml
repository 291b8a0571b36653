# All weights learn a teacher's distribution over the tokens of the answers in conversations.
# Give finetune.distill.teacher. For plain text, add finetune.is_instruction_dataset=false.
name: distill
distill:
  temperature: 1.0
  weight: 0.5
  top_k: 64
