"""Hydra config groups and accelerate launch configs."""
