"""Works out, from the deaths of the workers that tried one bundle, whether a source is to blame."""

import signal
from typing import NamedTuple

from imaging_io.errors import JobError, SourceError
from imaging_io.guard import OUT_OF_MEMORY, SHORT_OF_MEMORY, Trail

_MAX_UNEXPLAINED_DEATHS = 5
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)


class Death(NamedTuple):
    exit_code: int | None  # negative for a signal; None for a worker that gave up on a failed allocation
    trail: Trail  # what it was working on, outermost first: a unit, then a file

    @property
    def lacked_memory(self) -> bool:
        return self.exit_code in (None, -signal.SIGKILL)  # SIGKILL comes from the out-of-memory killer

    @property
    def came_from_outside(self) -> bool:
        return not self.lacked_memory and (self.exit_code or 0) < 0 and -(self.exit_code or 0) not in _CRASHES

    def job_error(self) -> JobError:
        if self.exit_code is None:
            return JobError(SHORT_OF_MEMORY)
        if self.lacked_memory:
            return JobError("A worker was killed, most likely for want of memory. Try fewer --workers.")
        return JobError(f"A worker died ({self._how()}).")

    def verdict(self) -> SourceError:
        if self.lacked_memory:
            return OUT_OF_MEMORY
        return SourceError(
            "crashed",
            f"Working on it crashed a worker twice ({self._how()}). Copy or export it again, or mend any step of "
            "your own, and run with --mode=append.",
        )

    def _how(self) -> str:
        code = self.exit_code or 0
        return {-number: number.name for number in signal.Signals}.get(code, f"exit status {code}")


class Inquest:
    def __init__(self) -> None:
        self.has_begun = False  # after a death, workers report each file before they open it, which takes time
        self._deaths: list[Death] = []  # since the last verdict

    @property
    def needs_all_memory(self) -> bool:
        """Whether the next attempt must run alone, so that no source is blamed for what other workers hold."""
        return any(death.lacked_memory and death.trail for death in self._deaths)

    def record(self, death: Death) -> dict[str, SourceError]:
        """The error for a file or unit that has now killed twice, if any. Raises JobError when retrying is no use."""
        self.has_begun = True
        self._deaths.append(death)
        if culprit := self._culprit(death):
            self._deaths.clear()
            return {culprit: death.verdict()}
        if len(self._deaths) == _MAX_UNEXPLAINED_DEATHS:
            raise death.job_error()
        return {}

    def _culprit(self, last: Death) -> str | None:
        if not last.trail or last.came_from_outside:
            return None
        alike = [d.trail for d in self._deaths if not d.came_from_outside and d.lacked_memory == last.lacked_memory]
        if alike.count(last.trail) >= 2:
            return last.trail[-1]
        # A volume that outgrows the memory does so at another of its files each time.
        if last.lacked_memory and sum(trail[:1] == last.trail[:1] for trail in alike) >= 3:
            return last.trail[0]
        return None
