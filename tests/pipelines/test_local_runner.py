import os
import signal
import time

import apache_beam as beam
import psutil
import pytest
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.userstate import CombiningValueStateSpec

from imaging_io.errors import JobError
from pipelines.local_runner import LocalRunner


class RunningCount(beam.DoFn):
    def process(self, element, count=beam.DoFn.StateParam(CombiningValueStateSpec("count", sum))):  # noqa: B008
        count.add(1)
        yield element[0], count.read()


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
