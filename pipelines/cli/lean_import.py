"""Imports Beam without the parts that our local commands never use. They would take three quarters of the time."""

import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager

# Beam works where any of these is not installed. `imaging_io.storage` has its own clients for gs:// and s3://.
_UNUSED = (
    "apache_beam.io.aws.s3filesystem",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
    "apitools",
    "bson",
    "google.cloud.dataflow",
    "pandas",
)


class _Hider:
    """Comes before Python's own finders. None in `sys.modules` would not stop an import by compiled code."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextmanager
def hiding(*names: str) -> Iterator[None]:
    """Within the block these modules seem not to be installed. Whoever asks for one afterwards gets it."""
    sys.meta_path.insert(0, hider := _Hider(names))
    try:
        yield
    finally:
        sys.meta_path.remove(hider)


@contextmanager
def lean_import() -> Iterator[None]:
    logging.getLogger("apache_beam.io.mongodbio").disabled = True  # it warns that bson is missing
    with hiding(*_UNUSED):
        yield
        import pyarrow as pa

        pa.array([])  # pyarrow looks for pandas once, at its first array, and would import it in every worker
