"""One module per job, each run as `python -m pipelines.NAME`.

`run` launches a pipeline of your own, and `preprocess` gives a new scan's records.
"""

import logging

from pipelines.cli.dataset_job import run
from pipelines.inference import preprocess

__all__ = ["preprocess", "run"]

# Without its gcp extra, Beam warns on import that it cannot use BigQuery.
logging.getLogger().addFilter(lambda record: not str(record.msg).startswith("apitools not found"))
