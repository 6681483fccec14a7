"""How many local workers a job starts when it is not told."""

import os
from contextlib import suppress
from pathlib import Path

from transforms.core.job_settings import JobSettings

_LIGHT_BYTES = 2**30  # for a worker that holds a few batches
_HEAVY_BYTES = 4 * 2**30  # for one that may hold whole volumes, or shares the machine with an encoder


def default_workers(settings: JobSettings, cores: int) -> int:
    """One for each core. On a bucket, a second works while the first waits, as far as the memory has room for it."""
    if not settings.waits_on_network():
        return cores
    room = usable_memory() // (_LIGHT_BYTES if _holds_only_batches(settings) else _HEAVY_BYTES)
    return max(cores, min(2 * cores, room))


def usable_memory() -> int:
    """In bytes: the machine's, or the least limit that a container or SLURM sets on this process."""
    limits, root = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")], Path("/sys/fs/cgroup")
    group = root
    with suppress(OSError):
        group /= Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    for folder in (group, *group.parents):
        with suppress(OSError, ValueError):  # no such group, or "max"
            limits.append(int((folder / "memory.max").read_text()))
    return min(limits)


def _holds_only_batches(settings: JobSettings) -> bool:
    """A NIfTI scan is read whole, and a dataset that is the input may hold volumes."""
    reads_pieces = getattr(settings, "kind", "") in ("slides", "dicom") and getattr(settings, "unit", "") != "volume"
    return reads_pieces and not getattr(settings, "encoder", None)
