"""Token examples, prefix sharing, the trainer and the epoch hook."""
