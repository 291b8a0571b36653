"""What the rank processes run. A probe measures, and its check judges. Answers are JSON."""
