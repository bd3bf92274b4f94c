"""Replies from a local model or an endpoint."""
