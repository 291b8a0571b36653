"""`verify`: the checks of one config, on its own model and first rows."""
