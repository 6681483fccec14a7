"""A dataset's README.md, from which Hugging Face's `load_dataset` takes the splits instead of guessing them."""

import json

from imaging_io import storage
from imaging_io.dataset.manifest import Manifest, array_features
from imaging_io.dataset.shards import SHARD_FORMATS
from transforms.core.run import Run

README_NAME = "README.md"
_MARK = "<!-- Microtome writes this file anew with each run. Delete this line to keep changes of your own. -->"


def render_readme(run: Run, manifest: Manifest) -> bytes | None:
    """None where the folder has one that its owner has made their own."""
    if (old := storage.read_if_present(run.path(README_NAME))) is not None and _MARK.encode() not in old:
        return None
    lines, taken = ["---", "configs:", "- config_name: default", "  data_files:"], {"all", *manifest.splits}
    for split in manifest.splits:
        name = split.replace("-", "_")  # Hugging Face allows no hyphen, and keeps `all` for itself
        while name == "all" or (name != split and name in taken):
            name += "_"
        taken.add(name)
        pattern = f"{split}/{split}-*{SHARD_FORMATS[manifest.format].suffix}"
        lines += [f"  - split: {json.dumps(name)}", f"    path: {json.dumps(pattern)}"]
    arrays = ", ".join(f"`{name}`" for name in array_features(manifest.features)) or "none"
    about = f"A Microtome dataset of {manifest.records():,} records. Arrays: {arrays}. `dataset.json` describes it."
    return "\n".join([*lines, "---", _MARK, "", about, ""]).encode()
