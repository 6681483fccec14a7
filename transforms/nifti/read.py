"""ReadNifti: from listed files to batches of values and masks, labelled and split."""

import functools

import apache_beam as beam

from transforms.cohort.reader import CohortReader
from transforms.cohort.thin import Thin
from transforms.core.batch import Batch
from transforms.core.chain import Reading
from transforms.core.run import Run
from transforms.embed.transform import Embed
from transforms.nifti.decode import decode_unit
from transforms.nifti.plan import cut_units, plan_scan
from transforms.nifti.settings import NiftiSettings
from transforms.nifti.settle import settle
from transforms.nifti.survey import sort_listing, survey_scan
from transforms.volumes.mean import decode_scans
from transforms.volumes.rescale import HounsfieldRescale
from transforms.volumes.resize import Resize
from transforms.volumes.window import Window

_READING = Reading("ReadNifti", "stored values", (HounsfieldRescale, Resize, Window, Embed))


class ReadNifti(CohortReader[NiftiSettings]):
    """Pairs scans with label maps, settles classes, labels, splits and thinning, and then decodes what is left.

    Takes ListInputs, or paths. `labels` comes from ReadLabels; without it, the table that the settings name is read.
    """

    def expand(self, files: beam.PCollection) -> beam.PCollection[Batch]:
        settings, run = self._settings, Run.of(files.pipeline, self._settings)
        labels = self._labels_in(files.pipeline)
        units = (
            files
            | "Sort" >> run.gather(sort_listing)
            | "SpreadScans" >> beam.Reshuffle()
            | "Survey" >> run.step(survey_scan)
            | "Settle" >> run.gather(settle, labels)
            | "SpreadPlans" >> beam.Reshuffle()
            | "Plan" >> run.step(plan_scan)
            | Thin(settings)
            | "CutUnits" >> run.step(cut_units)
        )
        return decode_scans(units, settings, functools.partial(decode_unit, run), _READING)
