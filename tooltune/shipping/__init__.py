"""Export, publish and serve."""
