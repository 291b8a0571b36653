"""A model on transformers' own layers: building and describing it. This imports torch."""
