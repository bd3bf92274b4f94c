"""Seeded synthetic traces."""
