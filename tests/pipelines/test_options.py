import subprocess
import sys
from dataclasses import dataclass

import pytest

from pipelines import wsi
from pipelines.cli.flags import help_groups
from pipelines.cli.launch import new_pipeline, parse_flags
from pipelines.runners import capacity
from transforms import SlideSettings
from transforms.core.settings import declarations, setting
from transforms.dicom.settings import DicomSettings


def parse(*flags):
    return parse_flags(SlideSettings, ["--input=in", "--output=out", *flags], "wsi", "")


def test_flags_as_people_and_flex_templates_write_them():
    settings, options = parse("--grayscale", "--icc=false", "--exclude=a,b", "--exclude", "c", "--num_workers=7")
    assert (settings.grayscale, settings.icc, settings.exclude) == (True, False, ("a", "b", "c"))
    assert options.get_all_options()["num_workers"] == 7


def test_a_flag_beats_its_preset():
    settings, _ = parse("--preset=tupac", "--mpp=1", "--encoding=jpeg", "--labels_csv=x.csv")
    assert (settings.mpp, settings.magnification, settings.encoding) == (1, None, "jpeg")
    assert (settings.tile_size, settings.stain_fit, settings.label_key) == (1024, "sample", "row_number")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--sample_sise=3", "Did you mean --sample_size?"),
        ("--runer=x", "Did you mean --runner?"),
        ("--over=3", "There is no flag --over."),
        ("b.svs", "Unexpected argument 'b.svs'"),
        ("--mpp=0", "--mpp must be above 0, not '0'."),
        ("--mpp=nan", "a finite number"),
        ("--sample_size=1.5", "a whole number"),
        ("--stain=purple", "one of macenko, reinhard, vahadane, none"),
        ("--grayscale=perhaps", "one of true, false"),
        ("--tile_size=300", "a multiple of --sample_size=256"),
        ("--overlap=256", "less than the tile size"),
        ("--encoding=vector", "needs --format=parquet"),
        ("--num_workers=many", "invalid int value"),
        ("--runner=Nonsense", "Nonsense"),
        ("--output=", "--output is required"),
    ],
)
def test_a_mistake_gets_status_2_and_writes_nothing(tmp_path, capsys, flag, message):
    assert wsi.main([f"--input={__file__}", f"--output={tmp_path}/out", flag]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("job", ["wsi", "dicom", "repack", "pca", "demo"])
def test_help_does_not_import_beam(job):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"pipelines.{job}", "--help"], capture_output=True
    )
    assert result.returncode == 0 and b"--output" in result.stdout
    assert b"apache_beam" not in result.stderr


def test_help_opens_with_a_few_flags_and_gives_a_new_class_its_own_group():
    @dataclass(frozen=True, kw_only=True)
    class PenMarkSettings(SlideSettings):
        ink: str = setting("blue", help="the pen's colour")

    groups = {title: [flag.name for flag in flags] for title, flags in help_groups(PenMarkSettings).items()}
    assert list(groups)[:3] == ["start here", "pen mark options", "slide options"]
    assert list(groups)[-2:] == ["output options", "job options"]
    assert groups["start here"][:3] == ["input", "output", "labels_csv"] and len(groups["start here"]) <= 10
    assert groups["pen mark options"] == ["ink"]
    assert sorted(name for names in groups.values() for name in names) == sorted(declarations(PenMarkSettings))


def test_help_lists_requester_pays_and_beam_gets_it(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    assert "--requester_pays" in capsys.readouterr().out
    assert parse("--requester_pays")[1].get_all_options()["requester_pays"] == "true"


@pytest.mark.parametrize(
    ("flags", "gigabytes", "workers"),
    [({}, 8, 6), ({}, 4, 4), ({}, 1, 3), ({"unit": "volume"}, 16, 4), ({"encoder": "phikon", "window": "lung"}, 8, 3)],
)
def test_a_second_worker_for_a_core_needs_the_memory(monkeypatch, flags, gigabytes, workers):
    assert capacity.usable_memory() > 2**28
    monkeypatch.setattr(capacity, "usable_memory", lambda: gigabytes << 30)
    assert capacity.default_workers(DicomSettings(input="s3://b/in", output="out", **flags), cores=3) == workers


@pytest.mark.parametrize(
    ("flags", "workers"),
    [([], 3), (["--output=s3://b/out", "--requester_pays"], 6), (["--output=s3://b/out", "--workers=1"], 1)],
)
def test_a_job_on_a_bucket_gets_two_workers_for_each_core(monkeypatch, flags, workers):
    monkeypatch.setattr(capacity, "usable_memory", lambda: 2**40)
    monkeypatch.setattr("pipelines.local_runner.usable_cores", lambda: 3)
    monkeypatch.setattr("pipelines.cli.launch.configure_storage", lambda _: None)
    assert new_pipeline(*parse(*flags)).runner._workers == workers
