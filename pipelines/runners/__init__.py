"""Where a job runs: local worker processes, Spark and Dataflow."""
