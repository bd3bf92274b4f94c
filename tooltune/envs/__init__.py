"""Environments, the rollout that runs a policy against them, and the scorers that judge it. No torch."""
