import pickle

from transforms.core import writers
from transforms.core.writers import Writers


def test_a_copy_that_was_made_early_reaches_a_worker_complete(monkeypatch):
    original = Writers()
    early = pickle.loads(pickle.dumps(original))
    original.add("first")
    original.add("second")
    sent = pickle.dumps(early)
    original._entries.pop()  # as in a worker that was forked in between
    assert pickle.loads(sent).listed() == ["first", "second"]
    monkeypatch.setattr(writers, "_originals", {})  # as on a cluster
    assert pickle.loads(sent).listed() == ["first", "second"]
