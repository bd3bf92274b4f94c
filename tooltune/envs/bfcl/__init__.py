"""The Berkeley Function Calling Leaderboard: its data, its prompts and its checkers."""

from tooltune.envs.bfcl.data import LIVE, LIVE_AST, NAMES, NON_LIVE, PYTHON, Bfcl, load, queries, split_of

__all__ = ["LIVE", "LIVE_AST", "NAMES", "NON_LIVE", "PYTHON", "Bfcl", "load", "queries", "split_of"]
