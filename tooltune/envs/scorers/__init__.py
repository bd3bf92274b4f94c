"""Scorers: of single steps, of a task's calls, of its answers, and a model as judge."""
