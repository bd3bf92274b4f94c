"""Runs a policy against environments: the batched loop, its journal, and its split across ranks."""
