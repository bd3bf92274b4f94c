"""Makes training data: from a teacher, from checked logs, and from a model's own attempts."""
