"""Runs the sequences of an update as a prefix tree, depth first, so that each shared prefix is computed once."""
