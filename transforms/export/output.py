"""An export's folder. export.json lists its files before they are written, so that no other is ever replaced."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from imaging_io import storage
from imaging_io.errors import UsageError
from transforms.core.folder import delete_files, final_name, lies_within, list_files, refuse_foreign_files
from transforms.core.step import refusal_path
from transforms.export.settings import ExportSettings

RECEIPT_NAME = "export.json"
_VERSION_KEY = "microtome_export"


def check_output(settings: ExportSettings) -> None:
    output, folder = settings.output, settings.folder
    if lies_within(output, folder):
        raise UsageError(f"--output: {output} lies inside the dataset {folder}. Name a folder outside it.")
    ours = _claimed(output)
    refuse_foreign_files(output, lambda name: final_name(name) in ours or name.endswith(".DS_Store"))
    if is_finished(output) and settings.mode == "error":
        raise UsageError(f"{output} already holds an export. Pass --mode=overwrite to replace it.")


def is_finished(output: str) -> bool:
    return bool(_receipt(output).get("finished"))


def claim(output: str, files: Collection[str]) -> None:
    """An earlier export stops counting as finished, and its files stay ours until `finish`."""
    _write_receipt(output, {*files, *_receipt(output).get("files", ())}, {"finished": False})


def finish(output: str, files: Collection[str], facts: Mapping[str, Any]) -> None:
    ours, stale = _claimed(output), list_files(output) - {*files, RECEIPT_NAME}
    delete_files([storage.join(output, name) for name in sorted(stale) if final_name(name) in ours])
    _write_receipt(output, files, {"finished": True, **facts})


def _claimed(output: str) -> set[str]:
    return {RECEIPT_NAME, refusal_path(""), *_receipt(output).get("files", ())}


def _receipt(output: str) -> dict[str, Any]:
    path = storage.join(output, RECEIPT_NAME)
    if storage.stat(output) or not storage.stat(path):
        return {}
    try:
        stored = json.loads(storage.read_bytes(path))
    except ValueError:
        stored = None
    if not (isinstance(stored, dict) and _VERSION_KEY in stored):
        raise UsageError(f"--output: {path} is damaged, or this job did not write it. Name a new or empty folder.")
    return stored


def _write_receipt(output: str, files: Collection[str], facts: Mapping[str, Any]) -> None:
    stored = {_VERSION_KEY: 1, **facts, "files": sorted(files)}
    storage.write_bytes(storage.join(output, RECEIPT_NAME), json.dumps(stored, indent=1).encode())
