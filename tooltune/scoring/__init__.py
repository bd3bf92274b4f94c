"""Benchmarks, verdicts and intervals."""
