"""Every use of Hydra's internals: composing, overrides, completion, help and sweeping."""
