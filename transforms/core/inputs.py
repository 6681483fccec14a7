"""Lists a job's input files."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import apache_beam as beam

from imaging_io.listing import check_inputs, find_files, list_files
from imaging_io.storage import FileInfo, Listed, absolute, configure
from transforms.core.job_settings import ScanSettings
from transforms.core.run import Run
from transforms.core.step import storage_options


class _InputTransform(beam.PTransform):
    def __init__(self, settings: ScanSettings) -> None:
        super().__init__()
        self._settings = settings

    def _listed_by(self, begin: beam.pvalue.PBegin, lister: Callable[..., Iterable[Any]]) -> beam.PCollection:
        configure(storage_options(begin.pipeline.options))
        inputs = check_inputs(self._settings.input, self._settings.exclude)
        run, output = Run.of(begin.pipeline, self._settings), absolute(self._settings.output)
        return begin | beam.Impulse() | "List" >> run.step(lambda run, _: lister(inputs, run.settings.exclude, output))


class ListInputs(_InputTransform):
    """Emits a FileInfo for each file of --input, less --exclude, in order of path and all from one worker."""

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[FileInfo]:
        return self._listed_by(begin, list_files)


class Listing(NamedTuple):
    files: Sequence[Listed]


class FindInputs(_InputTransform):
    """The same files as one Listing, in a third of the time, for a reader whose workers look up their sizes."""

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return self._listed_by(begin, lambda *where: [Listing(find_files(*where))])
