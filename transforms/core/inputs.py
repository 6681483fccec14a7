"""Lists a job's input files."""

from collections.abc import Iterator, Sequence

import apache_beam as beam

from imaging_io.listing import check_inputs, list_files
from imaging_io.storage import FileInfo, absolute, configure
from transforms.core.job_settings import ScanSettings
from transforms.core.run import Run
from transforms.core.step import storage_options


class ListInputs(beam.PTransform):
    """Emits a FileInfo for each file of --input, less --exclude, in order of path and all from one worker.

    `measures=False` is for ReadDicom straight after it, whose workers then look up the files' sizes and times.
    """

    def __init__(self, settings: ScanSettings, *, measures: bool = True) -> None:
        super().__init__()
        self._settings, self._measures = settings, measures

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[FileInfo]:
        configure(storage_options(begin.pipeline.options))
        inputs = check_inputs(self._settings.input, self._settings.exclude)
        run = Run.of(begin.pipeline, self._settings)
        return (
            begin | beam.Impulse() | "List" >> run.step(_list, inputs, absolute(self._settings.output), self._measures)
        )


def _list(run: Run, _: bytes, inputs: Sequence[str], output: str, measures: bool) -> Iterator[FileInfo]:
    yield from list_files(inputs, run.settings.exclude, output, measures)
