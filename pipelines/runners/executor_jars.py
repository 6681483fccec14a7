"""The jars that Spark's executors must be sent, listed inside a jar that pipelines.spark_jar assembled.

Beam would send its whole class path to each executor of every job. Three quarters of that is Spark, which they have.
"""

import json
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_ENTRY = "executor-jars.json"


def list_executor_jars(archive: zipfile.ZipFile, jars: Iterable[Path]) -> None:
    archive.writestr(_ENTRY, json.dumps(list(map(str, jars))))


def executor_jars(path: str) -> list[str] | None:
    """None for a jar of another origin. Java reports one that is broken."""
    with suppress(KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(_ENTRY))
    return None
