import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imaging_io.errors import StorageError
from imaging_io.storage.ranges import BLOCK, FREE_GAP, LONGEST_REQUEST, RangeReader, coalesce

DATA = os.urandom(6 * BLOCK)


def reader(data, requests):
    def fetch(start, stop):
        requests.append((start, stop))
        return data[start:stop]

    return io.BufferedReader(RangeReader("name", fetch, lambda: len(data)))


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 10**5))))
def test_requests_cover_every_span_within_the_spare_bytes(ranges):
    spans = [(at, at + length) for at, length in ranges]
    requests = coalesce(spans)
    assert all(any(first <= start and stop <= last for first, last in requests) for start, stop in spans)
    assert requests == sorted(requests)
    allowed = 1.35 * sum(length for _, length in ranges) + FREE_GAP * len(ranges)
    assert sum(stop - start for start, stop in requests) <= allowed


def test_the_narrowest_gaps_are_bridged_first():
    spans = [(0, 100_000), (190_000, 290_000), (310_000, 410_000)]
    assert coalesce(spans) == [(0, 100_000), (190_000, 410_000)]


def test_a_long_run_is_cut_between_spans():
    half = LONGEST_REQUEST // 2
    assert coalesce((n * half, (n + 1) * half) for n in range(3)) == [(0, 2 * half), (2 * half, 3 * half)]


@given(
    st.sampled_from([0, 10, BLOCK, 3 * BLOCK + 5, 6 * BLOCK]),
    st.lists(st.tuples(st.integers(0, 7 * BLOCK), st.booleans(), st.just(-1) | st.integers(0, 3 * BLOCK))),
)
def test_the_stream_reads_like_a_file(size, steps):
    stream, expected = reader(DATA[:size], []), io.BytesIO(DATA[:size])
    for offset, from_end, length in steps:
        target = (-min(offset, size), os.SEEK_END) if from_end else (offset,)
        assert stream.seek(*target) == expected.seek(*target)
        assert stream.read(length) == expected.read(length)
        assert stream.tell() == expected.tell()


def test_a_steady_reader_needs_few_requests():
    data, requests = bytes(20 << 20), []
    stream = reader(data, requests)
    assert sum(len(piece) for piece in iter(lambda: stream.read(5000), b"")) == len(data)
    assert len(requests) < 15


def test_a_fault_that_a_parser_swallows_is_raised_on_closing():
    def fetch(start, stop):
        if start:
            raise StorageError("lost")
        return DATA[:stop]

    with pytest.raises(StorageError, match="lost"), io.BufferedReader(RangeReader("name", fetch, int)) as stream:
        stream.seek(2 * BLOCK)
        with pytest.raises(StorageError):
            stream.read(1)
