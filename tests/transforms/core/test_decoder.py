from types import SimpleNamespace

from imaging_io import storage
from imaging_io.errors import SourceError
from imaging_io.storage import Piece
from tests.object_stores import object_store
from transforms.core.batch import Batch, Outcome, Unit
from transforms.core.decoder import Decoder


def events_of(folder, names):
    events = []

    def remote_reads(path):
        events.append(f"ask {path[-1]}")
        return [Piece(path, 0, 1)] if storage.is_remote(path) else []

    def decode(batch, path):
        try:
            events.append(f"decode {storage.read_ranges(path, [(0, 1)])[0].decode()}")
        except FileNotFoundError:
            raise SourceError("missing", "Gone") from None
        return batch

    for name in names.replace("x", ""):
        storage.write_bytes(f"{folder}/{name}", name.encode())
    decoder = Decoder(SimpleNamespace(), decode, lambda _, unit: unit == "d", remote_reads)
    units = [Unit(Batch((Outcome(name),), unit=name), f"{folder}/{name}") for name in names]
    batches = [*(batch for unit in units for batch in decoder(unit)), *decoder.release()]
    return events, {batch.unit: "replayed" if batch.replayed else batch.outcomes[0].status for batch in batches}


def test_a_remote_unit_is_asked_for_before_the_one_before_it_is_decoded():
    with object_store("s3") as server:
        events, statuses = events_of(server.root, "abdxc")
        asked = [path[-1] for method, path, _ in server.proxy.log if method == "GET"]
    assert events == ["ask a", "ask b", "decode a", "ask x", "decode b", "ask c", "decode c"]
    assert statuses == {"a": "ok", "b": "ok", "d": "replayed", "x": "failed", "c": "ok"}
    assert sorted(asked) == ["a", "b", "c", "x"]


def test_a_local_unit_is_not_held_back(tmp_path):
    assert events_of(tmp_path, "ab")[0] == ["ask a", "decode a", "ask b", "decode b"]
