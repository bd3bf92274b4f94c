"""Teach a language model to call tools."""
