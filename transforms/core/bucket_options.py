"""Our one option of object stores. It is among Beam's, as the endpoint and keys are, so it reaches every worker."""

import argparse

from apache_beam.options.pipeline_options import PipelineOptions


class BucketOptions(PipelineOptions):
    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--requester_pays",
            nargs="?",
            const="true",
            default="false",
            type=str.lower,
            choices=("true", "false"),
            help="agree to pay for requests and transfer; on gs://, --project is billed",
        )
