# Tokens in Megatron's .bin/.idx pairs, as `prepare`, Megatron or MindSpeed-LLM write them.
name: indexed
path: null # a prefix, or a list of them
