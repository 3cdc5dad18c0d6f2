"""Text settings and file output that all figures share."""

import os
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from sb3_pg import checks
from sb3_pg.files import open_atomic_file

#: Disables mathtext and LaTeX, so that a ``$`` in a name is drawn literally.
PLAIN_TEXT_RC_PARAMS: Any = {"text.parse_math": False, "text.usetex": False}
#: A colorblind-safe palette.
COLOR_PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#555555"]


def set_plain_title(figure: Figure, title: str, fontsize: float | str) -> None:
    """
    Set a wrapped title that is never parsed as mathtext.

    Matplotlib ignores ``text.parse_math`` when it measures text for wrapping, so the dollar signs are escaped instead.
    """
    figure.suptitle(title.replace("$", r"\$"), fontsize=fontsize, wrap=True, parse_math=True, usetex=False)


def check_figure_suffix(path: str | os.PathLike | None) -> None:
    """Raise ``ValueError`` unless ``path`` is None or has the suffix of a supported format."""
    if path is not None:
        checks.choice(".png", ".pdf", ".svg")("The suffix of path", Path(path).suffix.lower())


def save_figure(figure: Figure, path: str | os.PathLike | None) -> None:
    """Write ``figure`` to ``path`` atomically. Do nothing if ``path`` is None."""
    if path is not None:
        with matplotlib.rc_context(PLAIN_TEXT_RC_PARAMS), open_atomic_file(path) as file:
            figure.savefig(file, format=Path(path).suffix.lower()[1:], dpi=150)
