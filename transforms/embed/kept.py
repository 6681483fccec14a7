"""Keeps an encoder loaded from one job of this process to the next, since loading takes longer than a small slide."""

import contextlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import NamedTuple

from imaging_io import storage
from transforms.embed.client import Facts, ModelSpec, answer, connect_worker

KEPT_SECONDS = 60  # after which its memory, on a GPU too, is given back


class _Loaded(NamedTuple):
    spec: ModelSpec
    facts: Facts
    files: set[storage.FileInfo]  # those that it was loaded from, unless they are the hub's
    connection: Connection  # the model's process takes it for a worker's, and so stays


@dataclass
class ModelKeeper:
    weights: str  # the digest that the job needs
    loaded: _Loaded | None = None

    def load(self, spec: ModelSpec) -> tuple[ModelSpec, Facts]:
        """The kept model if it is this one and still runs, else a new one."""
        paths = (path for path in (spec.recipe.source, spec.weights) if path and os.path.isabs(path))
        files = {file for path in paths for file in storage.files_at(path)}
        if kept := self.loaded:
            is_same = (replace(spec, key=kept.spec.key), files, self.weights) == (
                kept.spec,
                kept.files,
                kept.facts.weights,
            )
            if is_same and not kept.connection.poll():  # it has nothing to say, unless that its process has ended
                return kept.spec, kept.facts
        self.let_go()
        facts, _ = answer(connection := connect_worker(spec))
        self.loaded = _Loaded(spec, facts, files, connection)
        return spec, facts

    def let_go(self) -> None:
        if self.loaded:
            self.loaded.connection.close()
        self.loaded = None


KEEPER = ContextVar[ModelKeeper | None]("keeper", default=None)
_idle: dict[threading.Timer, _Loaded] = {}  # whoever pops a model has it alone
os.register_at_fork(after_in_child=_idle.clear)  # a child has no timer, and must not keep the model alive


@contextlib.contextmanager
def keeping_model(weights: str) -> Iterator[None]:
    """A local job in this block takes over the model of the last such block, and leaves its own for the next."""
    keeper = ModelKeeper(weights)
    for earlier in list(_idle)[:1]:
        earlier.cancel()
        keeper.loaded = _idle.pop(earlier, None)
    token = KEEPER.set(keeper)
    try:
        yield
    except BaseException:
        keeper.let_go()  # the fault may be the model's
        raise
    finally:
        KEEPER.reset(token)
    if keeper.loaded:
        timer: threading.Timer = threading.Timer(KEPT_SECONDS, lambda: _expire(timer))
        timer.daemon, _idle[timer] = True, keeper.loaded
        timer.start()


def _expire(timer: threading.Timer) -> None:
    if loaded := _idle.pop(timer, None):
        loaded.connection.close()
