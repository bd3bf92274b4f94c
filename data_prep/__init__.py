"""Readers, repair, filters, augmentation and synthetic traces."""
