import json
import os
import resource
import signal
import time

import apache_beam as beam
import psutil
import pytest
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.userstate import CombiningValueStateSpec
from apache_beam.transforms.window import GlobalWindows

from imaging_io.errors import JobError
from pipelines.local_runner import LocalRunner
from pipelines.runners import worker_pool
from transforms.core.step import Step


class RunningCount(beam.DoFn):
    def process(self, element, count=beam.DoFn.StateParam(CombiningValueStateSpec("count", sum))):  # noqa: B008
        count.add(1)
        yield element[0], count.read()


class EachBundle(beam.DoFn):
    """Gives each bundle's keys as one list. With `deaths`, a folder, one worker dies on its bundle's third."""

    def __init__(self, deaths=None):
        self.deaths = deaths

    def start_bundle(self):
        self.keys = []

    def process(self, grouped):
        time.sleep(0.05)
        self.keys.append(grouped[0])
        if self.deaths and len(self.keys) == 3 and not any(self.deaths.iterdir()):
            (self.deaths / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def finish_bundle(self):
        yield GlobalWindows.windowed_value(self.keys)


def bundles_of_sixteen_keys(folder, deaths=None):
    """Beam gives each key a bundle of its own."""
    with beam.Pipeline(LocalRunner(2)) as pipeline:
        keys = pipeline | beam.Create([(key, None) for key in range(16)]) | beam.GroupByKey()
        found = keys | beam.ParDo(EachBundle(deaths)) | beam.combiners.ToList()
        found | beam.Map(lambda bundles: (folder / "bundles").write_text(json.dumps(bundles)))
    bundles = json.loads((folder / "bundles").read_text())
    assert sorted(key for bundle in bundles for key in bundle) == list(range(16))
    return bundles


def test_only_a_short_bundle_takes_over_those_that_wait(tmp_path, monkeypatch):
    assert len(bundles_of_sixteen_keys(tmp_path)) < 16
    monkeypatch.setattr(worker_pool, "_SHORT_SECONDS", 0)
    assert len(bundles_of_sixteen_keys(tmp_path)) == 16


def test_what_a_dead_worker_had_taken_over_is_done_once(tmp_path):
    (deaths := tmp_path / "deaths").mkdir()
    bundles_of_sixteen_keys(tmp_path, deaths)
    assert any(deaths.iterdir())


def test_a_worker_may_open_more_files_than_its_shell_allows():
    def open_many(count):
        yield len([os.open(os.devnull, os.O_RDONLY) for _ in range(count)])

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        with beam.Pipeline(LocalRunner(1)) as pipeline:
            assert_that(pipeline | beam.Create([600]) | Step(None, open_many), equal_to([600]))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_side_inputs_shuffles_and_state():
    with beam.Pipeline(LocalRunner(2)) as pipeline:
        numbers = pipeline | beam.Create(range(6))
        total = beam.pvalue.AsSingleton(numbers | beam.CombineGlobally(sum))
        keyed = numbers | beam.Map(lambda number, total: (number % 2 + total, number), total)
        assert_that(keyed | beam.ParDo(RunningCount()), equal_to([(key, n) for key in (15, 16) for n in (1, 2, 3)]))


def test_a_users_metrics_add_up_over_the_workers():
    pipeline = beam.Pipeline(LocalRunner(2))
    pipeline | beam.Create(range(6)) | beam.Map(lambda number: beam.metrics.Metrics.counter("own", "sum").inc(number))
    assert [counter.result for counter in pipeline.run().metrics().query()["counters"]] == [15]


def test_work_reaches_every_process(tmp_path):
    def meet(_):
        (tmp_path / str(os.getpid())).touch()
        for _ in range(2000):
            if len(list(tmp_path.iterdir())) == 2:
                return
            time.sleep(0.01)

    with beam.Pipeline(LocalRunner(2)) as pipeline:
        pipeline | beam.Create(range(2)) | beam.Map(meet)
    assert len({path.name for path in tmp_path.iterdir()} - {str(os.getpid())}) == 2


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: {}["lost"], KeyError, "lost"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), JobError, "A worker was killed"),
    ],
)
def test_the_first_failure_stops_every_worker(fault, error, message):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(error, match=message), beam.Pipeline(LocalRunner(2)) as pipeline:
        pipeline | beam.Create([0, 1]) | beam.Map(lambda number: fault() if number else time.sleep(3600))
    assert set(psutil.Process().children(recursive=True)) <= set(before)
