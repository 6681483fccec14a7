"""Parquet files that pandas, Spark and Hugging Face read as they are."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from imaging_io.dataset.encodings import PICTURE_ENCODINGS, stored_dtype
from imaging_io.dataset.manifest import Feature
from imaging_io.dataset.shards.base import Features, Record, ShardFormat, Sink, Span, features_bound

_ROW_GROUP_BYTES = 4 * 2**20
_ROW_GROUP_RECORDS = 4096  # well under the 20,000 rows at which pyarrow starts another page
_COLUMN_BOUND = 320  # a column's page header and footer entry in one row group, less its name
_TYPES = {"int64": pa.int64(), "float": pa.float64(), "bytes": pa.string()}
_PICTURE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_HUGGING_FACE = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}


def _arrow_type(feature: Feature) -> pa.DataType:
    if feature.encoding in PICTURE_ENCODINGS:
        return _PICTURE
    if feature.encoding == "vector":
        return pa.list_(pa.from_numpy_dtype(stored_dtype(feature.type, "vector")))
    if feature.encoding == "raw":
        return pa.binary()
    return pa.list_(_TYPES[feature.type]) if feature.shape else _TYPES[feature.type]


def arrow_schema(features: Features) -> pa.Schema:
    return pa.schema([(name, _arrow_type(feature)) for name, feature in features.items()])


def _image_column(records: Sequence[Record], kind: pa.DataType) -> pa.ChunkedArray:
    """A chunk for each image, over the image's own memory."""
    chunks, no_path = [], pa.nulls(1, pa.string())
    for record in records:
        data = pa.py_buffer(record["image"])
        if pa.types.is_list(kind):
            values = pa.Array.from_buffers(kind.value_type, data.size // kind.value_type.byte_width, [None, data])
            chunks.append(pa.Array.from_buffers(kind, 1, [None, _offsets(len(values))], children=[values]))
        else:
            chunk = pa.Array.from_buffers(pa.binary(), 1, [None, _offsets(data.size), data])
            chunks.append(
                pa.Array.from_buffers(kind, 1, [None], children=[chunk, no_path]) if kind == _PICTURE else chunk
            )
    return pa.chunked_array(chunks, kind)


def _offsets(length: int) -> pa.Buffer:
    return pa.py_buffer(np.array([0, length], np.int32))


def _row_groups(records: Sequence[Record]) -> Iterator[Sequence[Record]]:
    start = size = 0
    for end, record in enumerate(records, 1):
        size += len(record["image"])
        if size >= _ROW_GROUP_BYTES or end - start == _ROW_GROUP_RECORDS or end == len(records):
            yield records[start:end]
            start, size = end, 0


def _spans(records: Sequence[Record], column: pq.ColumnChunkMetaData) -> list[Span]:
    """A row group's images are the values of one uncompressed PLAIN page, so they end where the column ends."""
    gap = 4 if column.physical_type == "BYTE_ARRAY" else 0  # each byte array follows its length
    lengths = np.array([len(record["image"]) for record in records])
    ends = np.cumsum(lengths + gap)
    ends += column.data_page_offset + column.total_compressed_size - ends[-1]
    return list(zip((ends - lengths).tolist(), lengths.tolist(), strict=True))


def _write(sink: Sink, records: Sequence[Record], features: Features) -> list[Span]:
    schema = arrow_schema({"image": features["image"], **features})
    image, *others = schema
    columns = [pa.array([record.get(field.name) for record in records], field.type) for field in others]
    schema = schema.with_metadata(_HUGGING_FACE) if image.type == _PICTURE else schema
    table = pa.Table.from_arrays([_image_column(records, image.type), *columns], schema=schema)
    groups, footers, start = list(_row_groups(records)), list[pq.FileMetaData](), 0
    with pq.ParquetWriter(
        sink,
        schema,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        data_page_size=2**31 - 1,
        metadata_collector=footers,
    ) as writer:
        for group in groups:
            writer.write_table(table.slice(start, len(group)))
            start += len(group)
    return [at for n, group in enumerate(groups) for at in _spans(group, footers[0].row_group(n).column(0))]


def _size_bound(record: Record) -> int:
    # A record pays for the share of a row group that it fills.
    share = len(record["image"]) / _ROW_GROUP_BYTES + 1 / _ROW_GROUP_RECORDS
    row_group = _COLUMN_BOUND * (len(record) + 1) + len("".join(record).encode())
    return len(record["image"]) + features_bound(record, per_feature=8, per_value=10) + int(share * row_group) + 1


def _overhead(features: Features) -> int:
    # The last row group, and the schema in Parquet's form and in Arrow's.
    return 2048 + sum(2 * _COLUMN_BOUND + 4 * len(name.encode()) for name in features)


PARQUET = ShardFormat(".parquet", _write, _size_bound, _overhead)
