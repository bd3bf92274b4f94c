"""From traces to the tokens that are trained on, and their order."""
