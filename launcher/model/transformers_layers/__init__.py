"""A model of transformers inside our loop, on its own layers. Nothing here names a model."""
