"""The parts of `eval --answers` and `eval --tasks`, which run a model in transformers."""
