"""What flows between transforms: one batch for each unit of work."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from imaging_io.content import Content
from imaging_io.dataset.manifest import Feature
from imaging_io.errors import SourceError
from imaging_io.storage.probes import Probe
from transforms.core.deferred import Deferred, streaming
from transforms.core.packed import PicklesPacked
from transforms.core.sample import Sample

if TYPE_CHECKING:
    from transforms.kernels.normalizer import Normalizer

W = TypeVar("W")

# Upper bound on the pixels of one batch, at any step. A single record may be larger.
BATCH_BYTES = 64 * 2**20


class Stamp(NamedTuple):
    """What a source was when it was read, so that an append knows it again wherever it lies, and notices a change."""

    id: str = ""
    files: tuple[Content, ...] = ()
    labels: str = ""  # a digest
    context: str = ""  # a digest of what the other files of its series contribute to its records
    frames: str = ""  # those of a multi-frame file that the dataset holds, as a hexadecimal mask; empty for all

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Stamp":
        id, files, *rest = stored
        return cls(id, tuple(map(Content.from_json, files)), *rest)

    def with_probes(self, probes: Sequence[Probe]) -> "Stamp":
        """With more probes of its first file."""
        first, *others = self.files
        return Stamp(self.id, (Content(*first[:3], (*first.probes, *probes)), *others), *self[2:])


@dataclass(frozen=True)
class Outcome:
    """What one unit has to say of one input file. A file's outcomes merge into its row of sources.csv.

    The worst status wins. A file that is `ok` but ends with no records is `empty`, unless `merged` says that
    its pixels are in a record counted under another file (a volume counts under its first file).
    """

    source: str
    status: str = "ok"
    reason: str = ""
    detail: str = ""
    stamp: Stamp = field(default_factory=Stamp)
    units: int = 1  # how many units speak of this file; with fewer receipts than that, it has failed
    merged: bool = False
    was: str = ""  # for a source that the dataset holds already, its path there: only its path and stamp are news
    # Extra columns of sources.csv. Counts are summed over units; `planned` and `damaged` count samples.
    # The report flags a source that has a `warning` fact.
    counts: Mapping[str, int] = field(default_factory=dict)
    facts: Mapping[str, str | float] = field(default_factory=dict)

    def stopped(self, error: SourceError) -> Self:
        return replace(self, status=error.status, reason=error.reason, detail=error.detail)

    def warned(self, warning: str) -> Self:
        warnings = filter(None, [self.facts.get("warning"), warning])
        return replace(self, facts={**self.facts, "warning": "; ".join(map(str, warnings))})


@dataclass(frozen=True)
class Batch:
    """The samples of one unit, or just the outcomes of sources that gave none.

    All samples belong to one split and one slide or series. No transform mutates a batch or its arrays.
    """

    outcomes: Sequence[Outcome]
    # Batches of one part are finished together, into one index file. All units of a file share a part.
    part: int = 0
    order: tuple[Any, ...] = ()  # sorts a part's units in the index and in dataset.json
    unit: str = ""  # from Run.unit_name; empty where there was nothing to decode
    split: str = ""
    group: str = ""
    samples: Sequence[Sample] = ()
    features: Mapping[str, Feature] = field(default_factory=dict)  # declared; the writer infers the rest
    normalizer: "Normalizer | None" = None  # its slide's stain fit, for StainNormalize
    mean: float = 0.0  # the train split's, for Window under --center=mean
    replayed: bool = False  # an earlier attempt finished this unit, so nothing was decoded

    def stopped(self, error: SourceError) -> Self:
        """The same unit with no samples, and the error on each source that had none."""
        outcomes = tuple(outcome.stopped(error) if outcome.status == "ok" else outcome for outcome in self.outcomes)
        return replace(self, outcomes=outcomes, samples=())

    def deferred(self, make: Callable[[], Generator[Sample, None, Sequence[Outcome]]]) -> Self:
        """The same unit, with the samples that `make` yields and the outcomes that it returns.

        If no step looks at them, the writer encodes each sample as it is made, which saves a slide's worker 100 MB.
        """
        endings: list[Sequence[Outcome]] = []

        def all_samples() -> Iterator[Sample]:
            try:
                endings.append((yield from make()))
            except SourceError as error:
                endings.append(self.stopped(error).outcomes)

        def outcomes() -> Sequence[Outcome]:
            if not endings:
                samples.keep()
            return endings[-1]

        samples = Deferred(all_samples)
        return replace(self, outcomes=Deferred(outcomes), samples=samples)

    def map_images(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(self, samples=Deferred(lambda: (s.with_image(change(s.image)) for s in streaming(self.samples))))

    @property
    def pixel_bytes(self) -> int:
        """Of the samples that have been made."""
        made = self.samples.kept or () if isinstance(self.samples, Deferred) else self.samples
        return sum(sample.image.nbytes for sample in made)


@dataclass(frozen=True)
class Unit(PicklesPacked, Generic[W]):
    """Planned work, small enough to shuffle: the batch that it will fill, and how to fill it."""

    batch: Batch
    work: W | None = None  # None for a batch that has only outcomes
    records: int = 0  # expected
    pixel_bytes: int = 0  # expected, before encoding
    encoded_bytes: int = 0  # instead, where they are known
    followers: Sequence["Unit[W]"] = ()  # units that travel with this one, to be decoded by the same worker
