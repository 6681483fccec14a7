"""pca.png: the first two scores beside a scree plot."""

import io
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from transforms.pca.chunks import is_numeric
from transforms.pca.model import Model

_COLOURS = colormaps["tab10"](range(10))
_MARKERS = "os^Dv<>PX"  # 9 against 10 colours: 90 classes before a pair repeats
_GREY = "#b8b8b8"
_LEGEND_ROWS = 20
_MAX_LABEL = 32
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def draw_plot(points: pa.Table, model: Model, color_by: str | None, rows: int) -> bytes:
    """`points` has pc1, then pc2 if there is one, then the column to colour by if there is one."""
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(10, 4.6))
        scatter, scree = figure.subplots(1, 2, width_ratios=(2, 1))
        _draw_scores(scatter, points, model, color_by)
        scatter.set_title(f"{rows:,} rows" if len(points) == rows else f"{len(points):,} of {rows:,} rows")
        _draw_scree(scree, model)
        figure.tight_layout()
        figure.set_layout_engine(None)  # or saving would draw it all twice
        figure.savefig(stream := io.BytesIO(), format="png", dpi=110)
    return stream.getvalue()


def _draw_scores(axes: Axes, points: pa.Table, model: Model, color_by: str | None) -> None:
    x = points["pc1"].to_numpy()
    axes.set_xlabel(f"pc1 ({model.scree[0]:.1%} of the variance)")
    if len(model.components) > 1:
        y = points["pc2"].to_numpy()
        axes.set_ylabel(f"pc2 ({model.scree[1]:.1%})")
    else:
        y = np.arange(len(x))
        axes.set_ylabel("rows, in order")
    style: dict[str, Any] = {"s": float(np.clip(12_000 / max(len(x), 1), 5, 28)), "alpha": 0.7, "linewidths": 0}
    column = points.columns[-1]
    if not color_by:
        axes.scatter(x, y, **style)
    elif is_numeric(column.type) and len(column.unique()) > _LEGEND_ROWS:
        values = column.cast(pa.float64(), safe=False).to_numpy()
        shades = colormaps["viridis"].with_extremes(bad=_GREY)
        dots = axes.scatter(x, y, c=values, cmap=shades, plotnonfinite=True, **style)
        axes.figure.colorbar(dots, ax=axes, label=_short(color_by))
    else:
        _draw_classes(axes, x, y, column, _short(color_by), style)


def _draw_classes(
    axes: Axes, x: np.ndarray, y: np.ndarray, column: pa.ChunkedArray, title: str, style: dict[str, Any]
) -> None:
    members = defaultdict(list)
    for row, value in enumerate(column.to_pylist()):
        members["" if value is None else str(value)].append(row)
    names = sorted(filter(None, members), key=float if is_numeric(column.type) else str)
    looks: dict[tuple[Any, str], list[int]] = defaultdict(list)
    handles = []
    for number, name in enumerate(names + [""] * ("" in members)):
        colour = tuple(_COLOURS[number % len(_COLOURS)]) if name else _GREY
        marker = _MARKERS[number % len(_MARKERS)]
        looks[colour, marker] += members[name]
        if number < _LEGEND_ROWS:
            handles.append(Line2D([], [], color=colour, marker=marker, linestyle="", label=_short(name) or "(missing)"))
    # In interleaved layers, so that no class hides another just by being drawn last.
    layers = max(1, 40 // max(len(looks), 1))
    for layer in range(layers):
        for (colour, marker), rows in looks.items():
            axes.scatter(x[rows[layer::layers]], y[rows[layer::layers]], color=colour, marker=marker, **style)
    if len(members) > _LEGEND_ROWS:
        title = f"{title} (first {_LEGEND_ROWS} of {len(members):,})"
    labels = [str(handle.get_label()) for handle in handles]
    axes.legend(handles, labels, title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)


def _short(name: str) -> str:
    return name if len(name) <= _MAX_LABEL else f"{name[:22]}\N{HORIZONTAL ELLIPSIS}{name[-9:]}"


def _draw_scree(axes: Axes, model: Model) -> None:
    shares = model.scree[:50]
    numbers = np.arange(1, len(shares) + 1)
    axes.bar(numbers, shares, color=["#35507a" if number <= len(model.components) else _GREY for number in numbers])
    axes.plot(numbers, shares.cumsum(), ".-", color="#333333", linewidth=1, label="cumulative")
    axes.set(title="Share of the variance", xlabel="component", ylim=(0, 1.03), xlim=(0.4, len(shares) + 0.6))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="center right", frameon=False)
