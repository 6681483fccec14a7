"""A dataset's files for people: sources.csv, the report and the README, and the counts for the closing summary."""

from collections.abc import Sequence

from imaging_io import storage
from imaging_io.dataset.ledger import COLUMNS, SOURCES_NAME, write_sources_csv
from imaging_io.dataset.manifest import Manifest
from transforms.core.run import Run
from transforms.output.readme import README_NAME, render_readme
from transforms.output.report import REPORT_NAME, render_report
from transforms.output.sheets import Sheet
from transforms.output.troubles import Troubles


class Description:
    """Making one only reads, so it need not wait for the commit's checks."""

    def __init__(self, run: Run, manifest: Manifest, sheets: Sequence[Sheet]) -> None:
        self._run, self._sheets = run, sheets
        self._report, self._readme = storage.together(
            run.folder, lambda: render_report(run, manifest, sheets), lambda: render_readme(run, manifest)
        )

    def write(self) -> None:
        run, sheets = self._run, self._sheets
        names = list(dict.fromkeys([*COLUMNS, *(name for sheet in sheets for name in sheet.names)]))
        with storage.writing_together():
            Troubles.of(sheets).write(run)
            # Neither replaces the standing dataset's until both are written, so that a failure leaves that one true.
            with storage.create(run.path(SOURCES_NAME)) as stream:
                write_sources_csv(stream, names, (sheet.as_csv(names) for sheet in sheets))
                storage.write_bytes(run.path(REPORT_NAME), self._report)
            if self._readme:
                storage.write_bytes(run.path(README_NAME), self._readme)
