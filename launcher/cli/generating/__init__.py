"""The parts of `generate`: its models, its prompts, and getting an answer."""
