"""What every command does: parse flags, pick the runner, and turn each kind of failure into a message and a status."""

import atexit
import errno
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from imaging_io import storage
from imaging_io.errors import UsageError, is_environment_fault, is_out_of_memory
from imaging_io.guard import SHORT_OF_MEMORY
from pipelines.cli.flags import split_flags
from pipelines.cli.lean_import import lean_import
from pipelines.runners.capacity import default_workers
from pipelines.runners.streams import flush_output, tolerating_closed_output
from transforms.core.allocator import keep_freed_memory, share_one_heap
from transforms.core.job_settings import JobSettings
from transforms.core.settings import declarations

if TYPE_CHECKING:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

S = TypeVar("S", bound=JobSettings)

EXIT_OK, EXIT_ERROR, EXIT_USAGE, EXIT_SOURCES_FAILED = 0, 1, 2, 3
_LOCAL_RUNNERS = ("", "direct", "directrunner")


@tolerating_closed_output()
def run_command(
    name: str,
    description: str,
    settings_class: type[S],
    job: Callable[[S, "PipelineOptions"], int],
    argv: Sequence[str] | None = None,
) -> int:
    """The body of `python -m pipelines.NAME`. Returns the exit status; a user's mistake gets no traceback."""
    is_command = argv is None and not _is_in_ipython()
    if is_command:
        _own_the_process()
    try:
        is_local_command = is_command and not any(word.startswith("--runner") for word in sys.argv)
        with lean_import() if is_local_command else nullcontext():
            settings, options = parse_flags(settings_class, argv, f"python -m pipelines.{name}", description)
        if is_command:
            gc.freeze()
            gc.set_threshold(500_000)  # more imports follow, and the launcher makes few cycles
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
        cause = SHORT_OF_MEMORY.rstrip(".") if is_out_of_memory(error) else cause
        return _report(f"{cause}. The same command resumes the job.", EXIT_ERROR)


def parse_flags(
    settings_class: type[S], argv: Sequence[str] | None, prog: str, description: str
) -> tuple[S, "PipelineOptions"]:
    """Splits a command line into our settings and Beam's options. A flag that neither knows is a UsageError."""
    ours, rest = split_flags(settings_class, argv, prog, description)
    from pipelines.cli.beam_options import beam_options  # only now, so that --help does not wait for Beam

    options = beam_options(rest, known=list(declarations(settings_class)))
    if ours.get("like"):  # the settings themselves read that dataset
        configure_storage(beam_options(rest))  # a copy, since the options are read once and are not yet complete
    return settings_class(**ours), options


def configure_storage(options: "PipelineOptions") -> None:
    from transforms.core.step import storage_options

    storage.configure(storage_options(options))


def leave(status: int) -> NoReturn:
    """Ends a command's process. Python's own exit would spend 0.2 s on freeing Beam's modules first."""
    if _is_in_ipython():  # under `%run -m`, the process is the user's notebook
        sys.exit(status)
    atexit._run_exitfuncs()
    flush_output()
    os._exit(status)


def new_pipeline(settings: JobSettings, options: "PipelineOptions") -> "beam.Pipeline":
    """An empty pipeline on the runner that the options name, or on this machine."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import DirectOptions, StandardOptions

    from pipelines.local_runner import LocalRunner, usable_cores

    name = options.view_as(StandardOptions).runner or ""
    if name.lower() in _LOCAL_RUNNERS or getattr(settings, "plan_only", False):
        workers = options.view_as(DirectOptions).direct_num_workers  # 1 unless given
        if workers == 1 and not settings.workers:
            workers = default_workers(settings, usable_cores())
        pipeline = beam.Pipeline(LocalRunner(settings.workers or workers), options)
    else:
        from pipelines.runners import cluster

        pipeline = cluster.new_pipeline(settings, options)
    configure_storage(pipeline.options)
    return pipeline


def start_workers(pipeline: "beam.Pipeline", warm_up: Callable[[], object]) -> None:
    """Lets a local worker load what the job's last step needs while the launcher is still busy with the graph."""
    from pipelines.local_runner import LocalRunner

    if isinstance(pipeline.runner, LocalRunner):
        pipeline.runner.start(warm_up)


def run_pipeline(pipeline: "beam.Pipeline") -> bool:
    """Runs it and waits. False where it was only submitted, or written as a template."""
    from pipelines.local_runner import LocalRunner

    if isinstance(pipeline.runner, LocalRunner):  # raises a worker's error as it is
        pipeline.run()
        return True
    from pipelines.runners import cluster

    return cluster.submit(pipeline)


def leave_idle_template(settings: JobSettings, options: "PipelineOptions") -> None:
    """For a job with nothing to do. A Flex launch that leaves no template counts as failed."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import GoogleCloudOptions

    if options.view_as(GoogleCloudOptions).template_location:
        pipeline = new_pipeline(settings, options)
        pipeline | "Nothing to do" >> beam.Create([None])
        run_pipeline(pipeline)


def _is_in_ipython() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


def _own_the_process() -> None:
    """Set-up that only a command may do, and a caller in Python would not expect."""
    signal.signal(signal.SIGTERM, _interrupt)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Workers reuse their heap, so huge pages spare few faults, and on a virtual machine they are slow to come by.
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    keep_freed_memory()  # the launcher passes on a job's plan in large pieces
    share_one_heap()  # and does so on a thread for each bundle, whose own heaps would all grow
    gc.disable()  # Beam's import makes no garbage, but sets off many collections
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _interrupt(number: int, _: Any) -> None:
    raise KeyboardInterrupt(number)


def _report(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status
