"""The least that any Beam job costs."""

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

with beam.Pipeline(
    FnApiRunner(), PipelineOptions(["--direct_running_mode=multi_threading", "--direct_num_workers=2"])
) as pipeline:
    pipeline | beam.Create([1]) | beam.Map(abs)
