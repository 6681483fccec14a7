"""Every job is launched as a Flex Template would launch it, under the checks that Beam makes for the real service."""

import re

import pytest
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator

from pipelines import flex
from tests.every_job import CASES, case_names, local_output, write_inputs
from tests.object_stores import object_store, upload


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("inputs"))
    with object_store("gs") as store:
        upload(folder, store.root)
        yield folder, store.root


def test_each_job_has_a_case():
    assert {case.job for case in CASES.values()} == set(flex.JOBS)


@pytest.mark.parametrize("name", case_names())
def test_beam_accepts_the_launch(inputs, name, monkeypatch, capsys):
    (folder, bucket), case = inputs, CASES[name]
    if case.input in CASES:
        upload(local_output(folder, case.input), f"{bucket}/{case.input}")
    parameters = [*case.arguments(bucket, folder), f"--output={bucket}/out-{name}", "--sdk_container_image=image:1"]
    declared = {parameter["name"]: parameter for parameter in flex.metadata(case.job)["parameters"]}
    for parameter, value in (word.removeprefix("--").split("=", 1) for word in parameters):
        assert all(re.fullmatch(regex, value) for regex in declared[parameter].get("regexes", ()))

    checked, check = [], PipelineOptionsValidator.validate_cloud_options
    monkeypatch.setattr(
        PipelineOptionsValidator, "validate_cloud_options", lambda *given: checked.append(name) or check(*given)
    )
    # --dry_run builds the job's description, and stops before any call to the service.
    launch = ["--runner=DataflowRunner", "--project=my-project", "--region=my-region1", "--dry_run=true", "--no_auth"]
    launch += [f"--temp_location={bucket}/temp", "--experiments=disable_logging_submission_environment"]
    case.run(*parameters, *launch)
    assert checked and "Beam accepts the job" in capsys.readouterr().out
