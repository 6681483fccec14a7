"""Our one option of object stores. It is among Beam's, as the endpoint and keys are, so it reaches every worker."""

import argparse

from apache_beam.options.pipeline_options import PipelineOptions

from transforms.core.job_settings import REQUESTER_PAYS_HELP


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
            help=REQUESTER_PAYS_HELP,
        )
