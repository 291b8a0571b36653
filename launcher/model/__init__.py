"""The model: Megatron's GPTModel with our layer spec, its loss and LoRA."""
