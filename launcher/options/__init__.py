"""One pydantic model for each section of the config. Nothing here imports torch."""
