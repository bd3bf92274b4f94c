"""Scores a policy on benchmarks, and tallies its episodes into typed records."""
