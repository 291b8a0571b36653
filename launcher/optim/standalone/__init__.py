"""The optimizers for any torch model, outside Megatron."""
