"""What a run keeps on disk: its folder, its records, and the keys of stored answers."""
