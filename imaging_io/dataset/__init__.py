"""The folder that a job writes: its manifest, index and shards, and the loaders that read them."""
