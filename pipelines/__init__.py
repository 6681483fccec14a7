"""One module per job, each run as `python -m pipelines.NAME`. `run` launches a pipeline of your own."""

from pipelines.dataset_job import run

__all__ = ["run"]
