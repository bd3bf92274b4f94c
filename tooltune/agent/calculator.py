"""Moved to `tooltune.tools.calculator`."""

from tooltune.tools.calculator import add, multiply

__all__ = ["add", "multiply"]
