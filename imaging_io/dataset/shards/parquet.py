"""Parquet files that pandas, Spark and Hugging Face read as they are."""

import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from imaging_io.dataset.encodings import PICTURE_ENCODINGS, Encoded, stored_dtype
from imaging_io.dataset.manifest import Feature, Features, array_features, indexed_features
from imaging_io.dataset.shards.base import EncodedRecord, Lengths, Location, ShardFormat, Sink, Values, content_bound
from imaging_io.storage.probes import crc32c

_ROW_GROUP_BYTES = 4 * 2**20
_ROW_GROUP_RECORDS = 4096  # well under the 20,000 rows at which pyarrow starts another page
_COLUMN_BOUND = 320  # a column's page header and footer entry in one row group, less its name
_TYPES = {"int64": pa.int64(), "float": pa.float64(), "bytes": pa.string()}
_PICTURE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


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


def _with_hugging_face_types(schema: pa.Schema) -> pa.Schema:
    pictures = {field.name: {"_type": "Image"} for field in schema if field.type == _PICTURE}
    return schema.with_metadata({"huggingface": json.dumps({"info": {"features": pictures}})}) if pictures else schema


def _array_column(arrays: Iterable[Encoded], kind: pa.DataType) -> pa.ChunkedArray:
    """A chunk for each array, so that none is copied."""
    chunks, no_path = [], pa.nulls(1, pa.string())
    for data in map(pa.py_buffer, arrays):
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


def _row_groups(records: Sequence[EncodedRecord]) -> Iterator[Sequence[EncodedRecord]]:
    start = size = 0
    for end, record in enumerate(records, 1):
        size += sum(record.lengths().values())
        if size >= _ROW_GROUP_BYTES or end - start == _ROW_GROUP_RECORDS or end == len(records):
            yield records[start:end]
            start, size = end, 0


def _locations(records: Sequence[EncodedRecord], name: str, group: pq.RowGroupMetaData) -> list[Location]:
    """A row group's arrays of one name are the values of one uncompressed PLAIN page, so they end with the column."""
    columns = map(group.column, range(group.num_columns))
    column = next(column for column in columns if column.path_in_schema.partition(".")[0] == name)
    gap = 4 if column.physical_type == "BYTE_ARRAY" else 0  # each byte array follows its length
    arrays = [record.arrays[name].data for record in records]
    lengths = np.array(list(map(len, arrays)))
    ends = np.cumsum(lengths + gap)
    ends += column.data_page_offset + column.total_compressed_size - ends[-1]
    return list(zip((ends - lengths).tolist(), lengths.tolist(), map(crc32c, arrays), strict=True))


def _write(sink: Sink, records: Sequence[EncodedRecord], features: Features) -> dict[str, list[Location]]:
    arrays = array_features(features)
    schema = _with_hugging_face_types(arrow_schema(arrays | indexed_features(features)))
    columns = [
        _array_column((record.arrays[name].data for record in records), kind)
        if name in arrays
        else pa.array([record.values.get(name) for record in records], kind)
        for name, kind in zip(schema.names, schema.types, strict=True)
    ]
    table = pa.Table.from_arrays(columns, schema=schema)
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
    return {
        name: [
            location for n, group in enumerate(groups) for location in _locations(group, name, footers[0].row_group(n))
        ]
        for name in arrays
    }


def _size_bound(values: Values, lengths: Lengths) -> int:
    # Each row group has page headers and footer entries. A record is charged for the share of one that it fills.
    share = sum(lengths.values()) / _ROW_GROUP_BYTES + 1 / _ROW_GROUP_RECORDS
    columns = len(values) + 2 * len(lengths)  # a picture takes two
    row_group = _COLUMN_BOUND * columns + len("".join([*values, *lengths]).encode())
    return content_bound(values, lengths, per_feature=8, per_value=10) + int(share * row_group) + 1


def _overhead(features: Features) -> int:
    # The last row group, and the schema in Parquet's form and in Arrow's.
    return 2048 + sum(2 * _COLUMN_BOUND + 4 * len(name.encode()) for name in features)


PARQUET = ShardFormat(".parquet", _write, _size_bound, _overhead)
