"""The index files and shards of a dataset that is being assembled."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from imaging_io.dataset.index import read_index_file, recoded
from imaging_io.dataset.manifest import Manifest
from imaging_io.errors import UsageError
from transforms.core.run import Run
from transforms.output.parts import write_index


def as_indexed(source: str) -> str:
    """A path need not be UTF-8, but the index's text must."""
    return source.encode(errors="backslashreplace").decode()


def with_sources_moved(run: Run, manifest: Manifest, moves: Mapping[str, str]) -> Manifest:
    if not moves:
        return manifest
    spelled, index = {as_indexed(old): as_indexed(new) for old, new in moves.items()}, []
    for name in manifest.index:
        rows = read_index_file(run.folder, manifest, name)
        moved = recoded(rows, "source", lambda source: spelled.get(source, source))
        index.append(name if moved["source"] == rows["source"] else write_index(run, moved))
    return replace(manifest, index=tuple(index))


def without_sources(run: Run, manifest: Manifest, sources: Collection[str]) -> Manifest:
    """The dataset without these sources' shards. Refused where one of those holds another source's records too."""
    if not sources:
        return manifest
    gone, index, dropped = pa.array(map(as_indexed, sources), pa.string()), [], set[str]()
    for name in manifest.index:
        rows = read_index_file(run.folder, manifest, name)
        is_gone = pc.is_in(rows["source"], gone)
        shards, rest = rows["shard"].filter(is_gone).unique(), rows.filter(pc.invert(is_gone))
        if sharing := rest["source"].filter(pc.is_in(rest["shard"], shards)).to_pylist():
            raise would_lose(sharing[0])
        dropped.update(shards.to_pylist())
        if len(rest):
            index.append(write_index(run, rest) if len(shards) else name)
    splits = {name: tuple(one for one in shards if one.path not in dropped) for name, shards in manifest.splits.items()}
    return replace(manifest, index=tuple(index), splits={name: shards for name, shards in splits.items() if shards})


def would_lose(source: str) -> UsageError:
    return UsageError(
        f"{source} is already in the dataset, and this run would take its records out. "
        "Leave it and its series out with --exclude, or use --mode=overwrite."
    )
