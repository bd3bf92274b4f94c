"""Toolformer (Schick et al. 2023): tool use learned from plain text."""
