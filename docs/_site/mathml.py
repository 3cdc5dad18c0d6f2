"""Writes equations as MathML, which browsers display with no script and no network."""

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util.logging import getLogger
from sphinx.writers.html5 import HTML5Translator


def convert_to_mathml(node: nodes.Element, display: str) -> str:
    result = convert(node.astext(), display=display)
    if "\\" in result or "<mi>&</mi>" in result:  # The converter copies unknown commands to its output.
        getLogger(__name__).warning("latex2mathml cannot parse this equation. For rows, use align*.", location=node)
    return result


def visit_inline(translator: HTML5Translator, node: nodes.math) -> None:
    translator.body.append(convert_to_mathml(node, "inline"))
    raise nodes.SkipNode


def visit_block(translator: HTML5Translator, node: nodes.math_block) -> None:
    translator.body.append(f'<div class="math">{convert_to_mathml(node, "block")}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (visit_inline, None), (visit_block, None))
