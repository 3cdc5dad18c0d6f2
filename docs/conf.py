"""Sphinx's settings. The pages are Markdown that GitHub shows too. `make docs` builds them into build/docs."""

import sys
from pathlib import Path

from sb3_pg import __version__

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project = "sb3_pg"
author = copyright = "the sb3_pg authors"
release = __version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "mathml", "repository_pages"]
exclude_patterns = ["_site"]

myst_fence_as_directive = ["math"]
myst_heading_anchors = 6

autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
python_maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"
add_module_names = False

html_theme = "furo"
html_title = f"{project} {release}"
html_math_renderer = "mathml"
html_static_path = ["_site/static"]
html_css_files = ["site.css"]
html_copy_source = False
