"""Derives a dataset from another. Only index rows are planned and shuffled; pixels go from shard to shard."""
