"""The progress bar of a local job. Beam has no callback for this, so it polls the receipts."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import apache_beam as beam
from tqdm import tqdm

from imaging_io import storage
from imaging_io.errors import StorageError
from pipelines.local_runner import LocalRunner
from transforms.core.dispatch import Totals
from transforms.core.receipts import receipt_folder
from transforms.core.run import Run

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,} records, {rate_noinv_fmt}, {remaining} left"
_COUNT = "{desc}, {n:,} batches, {elapsed}"  # where some slides are planned only as they are decoded


class _Bar(tqdm):
    """Drawn by one thread, so it needs neither the lock between processes nor the monitor that tqdm would set up."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


@contextmanager
def show_progress(pipeline: beam.Pipeline, run: Run) -> Iterator[None]:
    if not isinstance(pipeline.runner, LocalRunner) or run.settings.plan_only:
        yield
        return
    stop, finished = threading.Event(), threading.Event()
    watcher = threading.Thread(target=_watch, args=(run, stop, finished), daemon=True)
    watcher.start()
    try:
        yield
        finished.set()
    finally:
        stop.set()
        watcher.join(5)


def _watch(run: Run, stop: threading.Event, finished: threading.Event) -> None:
    # The job itself reports a storage fault; the bar just ends.
    with suppress(OSError, StorageError):
        with _Bar(bar_format="Planning, {elapsed}", leave=False, miniters=0, disable=None) as bar:
            while (plan := Totals.read(run)) is None:
                if stop.wait(0.5 if storage.is_remote(run.folder) else 0.1):
                    break
                bar.update(0)
        if (plan := plan or Totals.read(run)) and (plan.records or plan.unplanned):
            _follow(run, plan, stop, finished)


def _follow(run: Run, plan: Totals, stop: threading.Event, finished: threading.Event) -> None:
    def done() -> int:
        if finished.is_set() and not plan.unplanned:
            return plan.records
        units = sum(1 for _ in storage.find(receipt_folder(run)))
        return units if plan.unplanned else min(plan.records, plan.records * units // plan.units)

    redraw = 0.2 if sys.stderr.isatty() else 30  # a log file gets few lines
    total, text = (None, _COUNT) if plan.unplanned else (plan.records, _BAR)
    style = {"desc": "Writing", "bar_format": text, "unit": "", "smoothing": 0, "mininterval": redraw, "miniters": 0}
    with _Bar(total=total, initial=done(), **style) as bar:
        pause, stopped = redraw, False
        while not stopped:
            stopped = stop.wait(pause)
            started = time.monotonic()
            bar.update(done() - bar.n)
            pause = max(redraw, 100 * (time.monotonic() - started))  # listing takes at most 1% of a core
