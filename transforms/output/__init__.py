"""From batches to a finished dataset: the shards, the commit and the report."""
