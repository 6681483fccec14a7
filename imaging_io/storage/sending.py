"""Sends one request to an object store: with this process's client, as whom the bucket admits, and with retries.

Only a missing object is ever the file's fault. Whatever else goes wrong ends in StorageError, after retries if it
may pass: a refused credential says nothing about the scan that was being read.
"""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from imaging_io.errors import StorageError, UsageError
from imaging_io.storage import stores

RETRY_SECONDS = (0.2, 0.5, 1, 2, 4, 8, 15, 30)
_READS = ("read", "list")

T = TypeVar("T")
_options: dict[str, Any] = {}
_stores: dict[tuple[str, bool], stores.Store] = {}  # by scheme, and whether credentials are left out on purpose
_read_anonymously: set[tuple[str, str]] = set()  # scheme and name of the public buckets that refuse our credentials
_looked_again: set[str] = set()  # schemes whose credentials were searched for a second time
_connecting = threading.Lock()


class RefusedError(StorageError):
    """The store does not allow the request."""


def configure(options: Mapping[str, Any]) -> None:
    global _options
    with _connecting:
        if options != _options:
            _options = dict(options)
            _stores.clear()
            _read_anonymously.clear()
            _looked_again.clear()


def _forget_connections() -> None:
    global _connecting
    _connecting = threading.Lock()
    _stores.clear()


os.register_at_fork(after_in_child=_forget_connections)


def request(verb: str, path: str, send: Callable[[stores.Store], T]) -> T:
    """What `send(store)` gives. `verb` is read, list, write or delete."""
    if _goes_anonymously(verb, path):
        with suppress(RefusedError):
            return _retried(verb, path, _store(path, anonymous=True), send)
    store = _store(path)
    try:
        return _retried(verb, path, store, send)
    except RefusedError:
        if store.is_anonymous and not (again := _with_second_search(path)).is_anonymous:
            return _retried(verb, path, again, send)
        if verb not in _READS or store.is_anonymous:
            raise
        # Credentials that have expired, or are confined to their own buckets, are refused even by a public one.
        with suppress(StorageError):  # the refusal of the credentials says more
            found = _as_the_public(verb, path, send)
            _read_anonymously.add(_bucket(path))
            return found
        raise


def first_store(verb: str, path: str) -> stores.Store:
    """The one that `request` tries first."""
    return _store(path, anonymous=_goes_anonymously(verb, path))


def _goes_anonymously(verb: str, path: str) -> bool:
    return verb in _READS and _bucket(path) in _read_anonymously


def _bucket(path: str) -> tuple[str, str]:
    return path.partition("://")[0], stores.bucket_and_key(path)[0]


def _as_the_public(verb: str, path: str, send: Callable[[stores.Store], T]) -> T:
    store = _store(path, anonymous=True)
    try:
        return _retried(verb, path, store, send)
    except FileNotFoundError:
        # Some servers tell strangers that a private bucket does not exist, so only one that they can list is believed.
        try:
            _retried("list", path, store, lambda store: store.list_page(path, None, 1))
        except FileNotFoundError:
            raise RefusedError(f"{path} is not public.") from None
        raise


def connect(scheme: str, options: Mapping[str, Any], anonymous: bool = False) -> stores.Store:
    """A store with the credentials that the options or the machine hold, or an anonymous one where there are none."""
    from apache_beam.options.pipeline_options import PipelineOptions

    pipeline_options = PipelineOptions(flags=[], **options)
    pays = str(options.get("requester_pays")).lower() == "true" and not anonymous
    if scheme not in stores.EXTRAS:
        from imaging_io.storage.beam_store import BeamStore

        return BeamStore(scheme, pipeline_options)
    try:
        if scheme == "s3":
            from imaging_io.storage.s3 import S3Store

            return S3Store(pipeline_options, anonymous, pays)
        from imaging_io.storage.gcs import GcsStore

        return GcsStore(pipeline_options, anonymous, pays)
    except ImportError as error:
        raise UsageError(
            f"{scheme}:// paths need Microtome's {stores.EXTRAS[scheme]} extra, on every worker too ({error}). "
            f"Install it: pip install 'apache-beam[{stores.EXTRAS[scheme]}]'"
        ) from None


def _store(path: str, anonymous: bool = False) -> stores.Store:
    key = path.partition("://")[0], anonymous
    with _connecting:
        if key not in _stores:
            try:
                _stores[key] = connect(key[0], _options, anonymous)
            except UsageError:
                raise
            except Exception as error:
                raise StorageError(f"Cannot connect to {path}: {error}. Check the pipeline's options.") from error
        return _stores[key]


def _with_second_search(path: str) -> stores.Store:
    """A cloud's metadata server may be slow to answer when all of a machine's workers start at once."""
    with _connecting:
        if (scheme := path.partition("://")[0]) not in _looked_again:
            _looked_again.add(scheme)
            _stores.pop((scheme, False), None)
    return _store(path)


def _retried(verb: str, path: str, store: stores.Store, send: Callable[[stores.Store], T]) -> T:
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return send(store)
        except UsageError:
            raise
        except Exception as error:
            status = store.status(error)
            if status == stores.NOT_FOUND:
                raise stores.missing(path) from None
            if status == stores.PAST_THE_END:
                raise EOFError from None
            cause = f"Cannot {verb} {path}: {str(error).rstrip('.') or type(error).__name__}."
            # GCS answers 400 where the requester must pay. S3 does not say why it refuses.
            if status in (stores.UNAUTHORIZED, stores.FORBIDDEN) or "requester pays" in cause.lower():
                raise RefusedError(f"{cause} {_remedy(path, store)}") from error
            if status is None or (status < 500 and status not in (408, 429)):
                raise StorageError(f"{cause} Check the path, the credentials and their permissions.") from error
            if (wait := next(waits, None)) is None:
                raise StorageError(f"{cause} Retries did not help. Check the network, then run again.") from error
            logging.getLogger(__name__).log(logging.WARNING if wait > 2 else logging.INFO, "%s Retrying.", cause)
        time.sleep(wait * random.uniform(0.5, 1))


def _remedy(path: str, store: stores.Store) -> str:
    paying = "If the bucket charges its readers, agree to that with --requester_pays."
    if not store.is_anonymous:
        return f"Check the path, the credentials and their permissions. {paying}"
    login = "aws configure" if path.startswith("s3:") else "gcloud auth application-default login"
    return f"No credentials were found, so only public data can be read. Set them up, as with `{login}`. {paying}"
