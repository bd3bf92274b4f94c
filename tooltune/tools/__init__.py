"""Tools that a model may really call."""
