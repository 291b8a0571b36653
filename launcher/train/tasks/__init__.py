"""Tasks of lm-eval: loading them, and scoring them on the model that is being trained."""
