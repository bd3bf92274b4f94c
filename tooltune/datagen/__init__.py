"""Makes training data from a model's own attempts."""
