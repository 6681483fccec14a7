"""report.html: one self-contained page that answers "can I trust this dataset?"."""

import functools
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

from imaging_io import storage
from imaging_io.dataset.manifest import IMAGE, Manifest, array_features
from transforms.core.run import Run
from transforms.output.report.sources import review_sources
from transforms.output.report.splits import review_splits
from transforms.output.sheets import Sheet

if TYPE_CHECKING:
    import jinja2

REPORT_NAME = "report.html"


@functools.cache
def page_template() -> "jinja2.Template":
    import jinja2

    files = resources.files(__name__)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"count": "{:,}".format, "size": readable_size, "share": _share}
    style = files.joinpath("report.css").read_text("utf-8")
    return environment.from_string(files.joinpath("report.html").read_text("utf-8"), {"style": style})


def render_report(run: Run, manifest: Manifest, sheets: Sequence[Sheet]) -> bytes:
    sources, splits = storage.together(
        run.folder, lambda: review_sources(run, manifest, sheets), lambda: review_splits(run.folder, manifest)
    )
    page = page_template().render(
        name=run.folder.rpartition("/")[2], manifest=manifest, stored=_stored(manifest), sources=sources, splits=splits
    )
    return page.encode(errors="backslashreplace")


def readable_size(size: float) -> str:
    units = ["bytes", "KB", "MB", "GB", "TB"]
    while size >= 1000 and len(units) > 1:
        size, units = size / 1000, units[1:]
    return f"{size:,.{int(size < 10 and units[0] != 'bytes')}f} {units[0]}"


def _stored(manifest: Manifest) -> str:
    """The image by its encoding, and other arrays by their names."""
    arrays = array_features(manifest.features)
    return ", ".join(str(one.encoding) if name == IMAGE else name for name, one in arrays.items()) or "no arrays"


def _share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.1%}"
