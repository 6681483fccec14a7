"""Small cohorts for the slide and DICOM jobs behind one interface, for tests that hold for both."""

from pathlib import Path

from pipelines import dicom, wsi
from tests.commands import contents
from tests.dicom_files import write_series
from tests.slide_files import picture, write_svs


class Cohort:
    def __init__(self, folder, workers=1):
        self.workers = workers  # a second one doubles the cost of a small job
        self.scans, self.output = folder / "scans", folder / "out"
        self.scans.mkdir()
        self._references = 0

    def add(self, *numbers):
        for number in numbers:
            self.write(number)
        return self

    def flags(self, *more):
        """A later flag beats an earlier one."""
        return [f"--input={self.scans}", f"--output={self.output}", f"--workers={self.workers}", *self.own_flags, *more]

    def run(self, *flags, expect=0):
        assert self.job.main(self.flags(*flags)) == expect

    def undisturbed(self, *flags):
        """The contents that a fresh run on one worker gives."""
        self._references += 1
        output = self.output.with_name(f"reference-{self._references}")
        self.run(*flags, f"--output={output}", "--workers=1")
        return contents(output)

    def shards(self):
        """What tells each shard from a rewritten one."""
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in self.output.glob("*/*.tfrecord")}

    def receipts(self):
        return [path for path in self.output.glob("_work/*/receipts/*") if not path.suffix]

    def finished_shards(self):
        units = [receipt.name for receipt in self.receipts()]
        return {name: stamp for name, stamp in self.shards().items() if any(unit in name for unit in units)}

    @property
    def is_finished(self):
        return (self.output / "dataset.json").exists()


class Slides(Cohort):
    job, name = wsi, "wsi"
    own_flags = ("--tissue_filter=none", "--group_by=slide")
    other_settings = "--grayscale"
    slow = ("--overlap=208", "--encoding=png")

    def write(self, number, variant=0):
        return Path(write_svs(self.scans / f"{number}.svs", picture(seed=number + 100 * variant)))


class Series(Cohort):
    job, name = dicom, "dicom"
    own_flags = ()
    other_settings = "--window=bone"
    slow = ("--size=1200", "--window=-1000:1000", "--dtype=uint8", "--encoding=png")

    def write(self, number, variant=0):
        return write_series(self.scans, number, shape=(64, 64), RescaleIntercept=variant - 1024)[1]
