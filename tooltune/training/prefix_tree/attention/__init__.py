"""Attention over a prefix tree. `interface` hands each layer to one of the kernels."""
