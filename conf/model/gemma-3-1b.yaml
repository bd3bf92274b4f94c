# Gated: accept the licence on the Hub, then run `hf auth login`.
name: google/gemma-3-1b-it
