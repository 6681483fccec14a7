"""Small datasets written straight from arrays, for testing what reads them."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from imaging_io.dataset.encodings import encode_array
from imaging_io.dataset.index import index_schema
from imaging_io.dataset.ledger import write_ledger
from imaging_io.dataset.manifest import Feature, Manifest, Shard, location_columns, merge_features
from imaging_io.dataset.shards import SHARD_FORMATS, EncodedRecord, write_shard

SLIDE_FEATURES = {
    "id": Feature("bytes"),
    **{name: Feature("int64") for name in ("height", "width", "channels", "x")},
    "group": Feature("bytes"),
    "slide_id": Feature("bytes"),
    "spacing": Feature("float", (2,)),
    "grade": Feature("bytes", classes=("low", "high"), label=True),
    "count": Feature("int64", label=True),
    "score": Feature("float", label=True),
}


def slide_records(slides=6, per_slide=5, shape=(8, 6, 3), dtype="uint8"):
    """Records with `source` and `split`. The last slide is the test split, and the second has no labels."""
    rng = np.random.default_rng(0)
    for slide, x in itertools.product(range(slides), range(per_slide)):
        labels = {"grade": ("high", "low", "low")[slide % 3], "count": slide - 1, "score": slide / 4}
        yield {
            "id": f"s.{slide}/{x}",
            "image": (rng.random(shape) * 30 + rng.random() * 200).astype(dtype),
            **dict(zip(("height", "width", "channels"), shape, strict=True)),
            "x": x,
            "group": f"g{slide}",
            "slide_id": f"s.{slide}",
            "spacing": [0.5, 0.25],
            **(dict.fromkeys(labels) if slide == 1 else labels),
            "source": f"/scans/s.{slide}.svs",
            "split": "test" if slide == slides - 1 else "train",
        }


def write_dataset(
    folder, records, features=SLIDE_FEATURES, format="tfrecord", encoding="raw", layout="hwc", **manifest
):
    """A shard and an index file for each source, as the pipelines write them."""
    records = [r | {"image": encode_array(r["image"], "intensities", encoding, layout)} for r in records]
    stored = merge_features(*({"image": record["image"].feature} for record in records)) | features
    splits, index, ledger = {}, [], []
    (folder / "index").mkdir(parents=True)
    for number, ((source, split), group) in enumerate(itertools.groupby(records, lambda r: (r["source"], r["split"]))):
        encoded = [EncodedRecord({name: r[name] for name in features}, {"image": r["image"]}) for r in group]
        rows = [dict(record.values) for record in encoded]
        path = f"{split}/{number}{SHARD_FORMATS[format].suffix}"
        written = write_shard(format, str(folder / path), encoded, stored)
        splits.setdefault(split, []).append(Shard(path, len(rows), written.bytes, written.checksum))
        for position, (row, location) in enumerate(zip(rows, written.locations["image"], strict=True)):
            row.update(zip(location_columns("image"), location, strict=True))
            row.update(split=split, source=source, shard=path, position=position)
        index.insert(0, f"index/{number}.parquet")
        pq.write_table(pa.Table.from_pylist(rows, index_schema(stored)), folder / index[0])
        ledger.append({"source": source, "status": "ok", "records": len(rows), "reason": "", "detail": "", "stamp": []})
    write_ledger(str(folder / "index/sources.jsonl"), ledger)
    defaults = {
        "kind": "slides",
        "settings": {"format": format, "encoding": encoding, "layout": layout},
        "sources": {"ok": len(ledger)},
        "too_many_failed": False,
    }
    Manifest(
        format=format, features=stored, splits=splits, index=index, ledger="index/sources.jsonl", **defaults | manifest
    ).write(str(folder))
    return folder
