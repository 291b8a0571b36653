"""The model: Megatron's GPTModel with our layer spec, its loss, LoRA and Hugging Face mapping."""
