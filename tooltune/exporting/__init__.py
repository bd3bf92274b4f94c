"""Writes a trained model for other programs, checks it where it runs, and publishes it."""
