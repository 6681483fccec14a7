"""One module per job, each run as `python -m pipelines.NAME`."""
