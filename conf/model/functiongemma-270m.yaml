# Gated: accept the licence on the Hub, then run `hf auth login`.
name: google/functiongemma-270m-it
