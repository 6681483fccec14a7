"""What every command does: parse flags, pick the runner, and turn each kind of failure into a message and a status."""

import errno
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from imaging_io import storage
from imaging_io.errors import JobError, UsageError, is_environment_fault
from pipelines.options import parse_flags
from transforms.job_settings import JobSettings

if TYPE_CHECKING:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

S = TypeVar("S", bound=JobSettings)

EXIT_OK, EXIT_ERROR, EXIT_USAGE, EXIT_SOURCES_FAILED = 0, 1, 2, 3
_LOCAL_RUNNERS = ("", "direct", "directrunner")


def run_command(
    name: str,
    description: str,
    settings_class: type[S],
    job: Callable[[S, "PipelineOptions"], int],
    argv: Sequence[str] | None = None,
) -> int:
    """The body of `python -m pipelines.NAME`. Returns the exit status; a user's mistake gets no traceback."""
    if argv is None:
        _own_the_process()
    try:
        settings, options = parse_flags(settings_class, argv, f"python -m pipelines.{name}", description)
        if argv is None:
            gc.freeze()
            gc.enable()
        return job(settings, options)
    except UsageError as error:
        return _report(str(error), EXIT_USAGE)
    except KeyboardInterrupt as stop:
        return _report("Stopped. Run the same command to resume.", 128 + (stop.args[0] if stop.args else signal.SIGINT))
    except Exception as error:
        if not (is_environment_fault(error) or isinstance(error, OSError)):
            raise
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        cause = f"The disk is full ({error}). Free some space" if is_full else str(error).rstrip(".") or repr(error)
        return _report(f"{cause}. The same command resumes the job.", EXIT_ERROR)


def is_local(options: "PipelineOptions") -> bool:
    return (options.get_all_options()["runner"] or "").lower() in _LOCAL_RUNNERS


def new_pipeline(settings: JobSettings, options: "PipelineOptions") -> "beam.Pipeline":
    """An empty pipeline on the runner that the options name, or on this machine."""
    import apache_beam as beam

    from pipelines import runners
    from pipelines.local_runner import LocalRunner
    from transforms.step import storage_options

    storage.configure(storage_options(options))
    if is_local(options) or getattr(settings, "plan_only", False):
        return beam.Pipeline(
            LocalRunner(settings.workers or options.get_all_options(True).get("direct_num_workers")), options
        )
    runners.check_paths(options, settings.paths())
    try:
        runner = beam.runners.create_runner(options.get_all_options()["runner"])
    except (ValueError, ImportError) as error:
        raise UsageError(str(error)) from None
    runners.prepare(options)
    return beam.Pipeline(runner, options)


def run_pipeline(pipeline: "beam.Pipeline", output: str) -> bool:
    """Runs it and waits. False where it was only submitted, or written as a template."""
    from pipelines import runners
    from pipelines.local_runner import LocalRunner
    from transforms.step import refusal_path

    if isinstance(pipeline.runner, LocalRunner):  # raises a worker's error as it is
        pipeline.run()
        return True
    if runners.only_submits(pipeline.options):
        pipeline.run()
        return False
    refusal = refusal_path(storage.absolute(output))
    storage.delete([refusal])
    try:
        state = runners.run_and_wait(pipeline)
    except Exception:
        if storage.stat(refusal):
            raise UsageError(storage.read_bytes(refusal).decode()) from None
        raise
    if state != "DONE":
        raise JobError(f"The job ended in the state {state}; the runner's log says why.")
    return True


def _own_the_process() -> None:
    """Set-up that only a command may do, and a caller in Python would not expect."""
    signal.signal(signal.SIGTERM, _interrupt)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Workers reuse their heap, so huge pages spare few faults, and on a virtual machine they are slow to come by.
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    gc.disable()  # Beam's import makes no garbage, but sets off many collections
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _interrupt(number: int, _: Any) -> None:
    raise KeyboardInterrupt(number)


def _report(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status
