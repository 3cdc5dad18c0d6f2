"""Define the style of all figures, and render figures to bytes."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from sb3_pg.analysis.plotting.figures import COLOR_PALETTE, PLAIN_TEXT_RC_PARAMS

#: The text width of a two-column paper
PAGE_WIDTH_INCHES = 7.2
# Markers distinguish the algorithms in greyscale print.
_MARKERS = "os^DvPX"
_STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    **PLAIN_TEXT_RC_PARAMS,
}


def get_color(index: int) -> str:
    """Return the colour of the algorithm at ``index``."""
    return COLOR_PALETTE[index % len(COLOR_PALETTE)]


def get_line_style(index: int) -> dict[str, Any]:
    """Return the Matplotlib line and marker properties of the algorithm at ``index``."""
    return {"color": get_color(index), "marker": _MARKERS[index % len(_MARKERS)], "ms": 3.5, "lw": 1.4}


def compute_legend_shape(labels: list[str], width_chars: int, min_columns: int) -> tuple[int, int]:
    """Return the number of columns and of text lines in a legend that is ``width_chars`` characters wide."""
    label_width = max(len(line) for label in labels for line in label.splitlines())
    column_count = min(len(labels), max(min_columns, width_chars // (label_width + 7)))
    return column_count, -(-len(labels) // column_count) * max(label.count("\n") + 1 for label in labels)


@contextlib.contextmanager
def use_paper_style() -> Iterator[None]:
    """Apply the report's rcParams in the block, ignoring the user's Matplotlib settings."""
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        yield


def render_figure(figure: Figure) -> dict[str, bytes]:
    """Render ``figure`` as PNG and PDF, keyed by file suffix."""
    files = {"png": io.BytesIO(), "pdf": io.BytesIO()}
    for suffix, file in files.items():
        figure.savefig(file, format=suffix)
        figure.set_layout_engine("none")  # Reuse the PNG's layout for the PDF, which halves its cost.
    return {suffix: file.getvalue() for suffix, file in files.items()}
