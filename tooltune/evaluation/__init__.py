"""Runs a generator over a benchmark and records the result."""
