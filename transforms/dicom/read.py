"""ReadDicom: from listed files to batches of stored values, labelled and split."""

import functools
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton

from imaging_io.listing import as_file
from transforms.cohort.reader import CohortReader
from transforms.cohort.thin import Thin
from transforms.core.batch import Batch
from transforms.core.chain import Reading
from transforms.core.inputs import FindInputs, Listing
from transforms.core.run import Run
from transforms.dicom.annotations.claims import claim_annotations
from transforms.dicom.annotations.matching import match_annotations
from transforms.dicom.annotations.survey import index_annotations, list_annotations, survey
from transforms.dicom.best import choose_best, keep_best, list_candidates
from transforms.dicom.decode import decode_unit, remote_reads
from transforms.dicom.plan import plan_series, plan_unused
from transforms.dicom.series import ChunkFiles, order_series, read_headers
from transforms.dicom.settings import DicomSettings
from transforms.dicom.settle import choose_key, count_matches, settle, summarise
from transforms.dicom.units import cut_units
from transforms.embed.transform import Embed
from transforms.volumes.mean import decode_scans
from transforms.volumes.rescale import HounsfieldRescale
from transforms.volumes.resize import Resize
from transforms.volumes.window import Window

_READING = Reading("ReadDicom", "stored values", (HounsfieldRescale, Resize, Window, Embed), remote_reads)


class ReadDicom(CohortReader[DicomSettings]):
    """Parses each header once, settles series, labels, splits and thinning, and then decodes what is left.

    Takes ListInputs, or paths. Applied to the pipeline itself it lists --input, which is quicker than ListInputs.
    `labels` comes from ReadLabels; without it, the table that the settings name is read.
    """

    def expand(self, files: beam.PCollection) -> beam.PCollection[Batch]:
        settings, listings = self._settings, self._listings(files)
        run, labels = Run.of(files.pipeline, settings), self._labels_in(files.pipeline)
        series = (
            listings
            | "Chunk" >> beam.ParDo(ChunkFiles(run)).with_output_types(Any)
            | beam.Reshuffle()
            | "ReadHeaders" >> run.step(read_headers, labels, yields=tuple[str, Any])
            | beam.GroupByKey()
            | "OrderSeries" >> run.step(order_series)
        )
        key = AsSingleton(
            series | "CountMatches" >> run.step(count_matches, labels) | "ChooseKey" >> run.gather(choose_key, labels)
        )
        index = _index_annotations(files.pipeline, run) if settings.annotations else None
        claims = series | "Claim" >> run.step(claim_annotations, index) if index else None
        if settings.best_series:
            candidates = series | "ListCandidates" >> run.step(list_candidates, labels, key)
            choice = candidates | "ChooseBest" >> run.gather(choose_best, *([AsList(claims)] if claims else []))
            series = series | "KeepBest" >> run.step(keep_best, AsSingleton(choice))
            claims = choice | "KeepClaims" >> run.step(lambda _, chosen: chosen.claims) if claims else None
        matched = claims | "Match" >> run.gather(match_annotations, index) if claims else None
        matches = [AsSingleton(matched)] if matched else []
        summaries = series | "Summarise" >> run.step(summarise, labels, key)
        cohort = AsSingleton(summaries | "Settle" >> run.gather(settle, labels, key, *matches))
        plans = series | "Plan" >> run.step(plan_series, labels, cohort, *matches)
        if matched:
            plans = (plans, matched | "PlanUnused" >> run.step(plan_unused)) | beam.Flatten()
        units = plans | Thin(settings) | "CutUnits" >> run.step(cut_units)
        return decode_scans(units, settings, functools.partial(decode_unit, run), _READING)

    def _listings(self, files: beam.PCollection | beam.pvalue.PBegin) -> beam.PCollection:
        if isinstance(files, beam.pvalue.PBegin):
            return files | FindInputs(self._settings)
        return files | "Find" >> Run.of(files.pipeline, self._settings).step(lambda _, file: [Listing([as_file(file)])])


def _index_annotations(pipeline: beam.Pipeline, run: Run[DicomSettings]) -> AsSingleton:
    return AsSingleton(
        pipeline
        | "Annotations" >> beam.Impulse()
        | "ListAnnotations" >> run.step(list_annotations)
        | "SpreadAnnotations" >> beam.Reshuffle()
        | "Survey" >> run.step(survey)
        | "Index" >> run.gather(index_annotations)
    )
