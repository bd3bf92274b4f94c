"""Comparisons of several training and decoding choices on the same items."""
