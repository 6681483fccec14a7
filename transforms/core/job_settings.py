"""The settings that every job, and every job that writes a dataset, has in common."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Literal

from imaging_io import storage
from imaging_io.errors import UsageError
from imaging_io.path_lists import names_remote_files
from transforms.core.settings import Settings, setting, suggestion

REQUESTER_PAYS_HELP = "agree to pay a bucket's requests and transfer; on gs://, --project is billed"
_NO_ARRAYS = "none"


def split_paths(text: str) -> list[str]:
    return text.split(",")  # spaces are part of a path


@dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    input: tuple[str, ...] = setting(
        help="files, folders (recursive), globs, a .txt list or an .s5cmd manifest, local or on gs:// or s3://",
        scope="run",
        split=split_paths,
        path=True,
    )
    output: str = setting(help="the folder to write", scope="run", path=True)
    workers: int | None = setting(
        None,
        help="local workers (default: one for each core that this process may use, or up to two on a bucket)",
        scope="run",
        minimum=1,
        maximum=1024,
    )

    def waits_on_network(self) -> bool:
        """Whether the inputs or the output lie in an object store. A list of inputs is judged by its first entry."""
        return storage.is_remote(self.output) or any(map(names_remote_files, self.input))


@dataclass(frozen=True, kw_only=True)
class DatasetSettings(JobSettings):
    kind: ClassVar[str]

    mode: Literal["error", "overwrite", "append", "ignore"] = setting(
        "error", help="what to do with a finished dataset in --output; an unfinished one resumes", scope="run"
    )
    format: Literal["tfrecord", "parquet", "webdataset"] = setting("tfrecord", help="the shards' file format")
    encoding: Literal["jpeg", "png", "raw", "vector"] = setting(
        "raw", help="how pixels are stored; raw is little-endian array bytes, vector a flat list in Parquet"
    )
    layout: Literal["hwc", "chw"] = setting("hwc", help="order of the axes, for raw and vector")
    store: tuple[str, ...] = setting(
        (), help="the arrays to keep, or none for features only (default: all; with --encoder, just embedding)"
    )
    shard_mb: float = setting(128.0, help="upper bound on a shard of more than one record", above=0)
    seed: int = setting(0, help="for every random choice")
    max_failed: float = setting(
        0.0, help="share of sources that may fail before the exit status is 3", scope="run", minimum=0, maximum=1
    )
    plan_only: bool = setting(False, help="print sources, expected records and bytes; write nothing", scope="run")
    recipe_version: str | None = setting(
        None, help="names the code of a custom pipeline, which resumes only under an unchanged name"
    )

    def __post_init__(self) -> None:
        # One spelling, so that case and order do not matter to a resume or an append.
        object.__setattr__(self, "store", tuple(sorted({name.lower() for name in self.store})))

    def stores(self, array: str) -> bool:
        return not self.store or array in self.store

    def stored_among(self, arrays: Collection[str], holder: str) -> list[str]:
        """Those of `holder`'s arrays that --store keeps. Refuses a name that is not among them."""
        if self.store == (_NO_ARRAYS,):
            return []
        for name in self.store:
            if name not in arrays:
                raise UsageError(
                    f"--store names {name}, but {holder} has no such array. It has: {', '.join(arrays) or 'none'}."
                    f"{suggestion(name, arrays) or ' Leave that name out, or add the step that makes it.'}"
                )
        return [name for name in arrays if self.stores(name)]

    def check(self) -> None:
        super().check()
        if _NO_ARRAYS in self.store and len(self.store) > 1:
            raise UsageError(f"--store={','.join(self.store)} both names arrays and says none. Give one or the other.")
        if self.encoding == "vector" and self.format != "parquet":
            raise UsageError(f"--encoding=vector needs --format=parquet, not {self.format}. Use --encoding=raw.")
        if self.layout == "chw" and self.encoding in ("jpeg", "png"):
            raise UsageError(f"--layout=chw needs --encoding=raw or vector, not {self.encoding}.")


@dataclass(frozen=True, kw_only=True)
class ScanSettings(DatasetSettings):
    """For the jobs that read scans."""

    exclude: tuple[str, ...] = setting((), help="globs of files to leave out", scope="run", split=split_paths)
    like: str | None = setting(
        None,
        help="take the whole recipe from this dataset, but not its inputs, labels or splits",
        scope="run",
        path=True,
    )
    limit: int | None = setting(None, help="take only this many slides or series, for a trial", scope="run", minimum=1)
