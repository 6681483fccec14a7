import io

import numpy as np
import pytest

from imaging_io.dataset.shards.base import Sink
from imaging_io.storage.local import WRITE_BYTES
from imaging_io.storage.probes import crc32c

DATA = np.random.default_rng(0).bytes(4 * WRITE_BYTES)


@pytest.mark.parametrize("offset", [0, 700, WRITE_BYTES])
@pytest.mark.parametrize("length", [0, 5, 2**18, WRITE_BYTES - 700, WRITE_BYTES, 602_113, 3 * WRITE_BYTES - 1])
def test_an_array_passes_whole_and_its_checksums_are_those_of_the_bytes(offset, length):
    sink, whole = Sink(stream := io.BytesIO()), DATA[: offset + length + 1]
    sink.write(whole[:offset])
    assert sink.write_array(whole[offset:-1]) == (offset, length, crc32c(whole[offset:-1]))
    sink.write(whole[-1:])
    assert (stream.getvalue(), sink.size, sink.crc) == (whole, len(whole), crc32c(whole))
