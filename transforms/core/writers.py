"""The writers that follow a reader. They join the graph after Beam has copied the reader's steps, by pickling."""

import uuid
import weakref
from typing import Any


class Writers:
    """A list whose copies in the launcher all grow with it, so each is complete when Beam sends it to the workers."""

    def __init__(self) -> None:
        self._id, self._entries = uuid.uuid4().hex, list[Any]()
        _originals[self._id] = self

    def add(self, entry: Any) -> None:
        self._entries.append(entry)

    def listed(self) -> list[Any]:
        # A worker that was forked before the graph was complete has an original that is behind its copies.
        return max(self._entries, _originals.get(self._id, self)._entries, key=len)

    def __getstate__(self) -> dict[str, Any]:
        return {"_id": self._id, "_entries": self.listed()}


_originals = weakref.WeakValueDictionary[str, Writers]()
