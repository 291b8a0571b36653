"""Turns a Megatron-LM or MindSpeed-LLM launch script into an experiment file."""
