"""Where a run's first weights come from, and how they leave as a Hugging Face model."""
