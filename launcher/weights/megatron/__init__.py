"""Reads the checkpoints that Megatron-LM and MindSpeed-LLM write, and runs no code from them."""
