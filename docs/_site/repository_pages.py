"""Generates a page for each linked file or directory outside docs/, so that those links work on the site too."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import download_reference, pending_xref
from sphinx.application import Sphinx
from sphinx.util.osutil import relative_uri

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
#: The paths that have been linked to. `make docs` reads every page at each build, so it is complete.
linked_paths: set[Path] = set()


def get_page_name(path: Path) -> str:
    return f"repository/{path.relative_to(ROOT).as_posix()}"


def resolve_link_target(node: nodes.Element, page: str) -> Path:
    if node.get("refdomain") == "doc":  # MyST has converted it to a page name, which has no suffix.
        return DOCS / f"{node['reftarget']}.md"
    return ((DOCS / page).parent / node["reftarget"].partition("#")[0]).resolve()


def rewrite_links(app: Sphinx, doctree: nodes.document) -> None:
    """Point links that leave docs/ at the generated pages. Links to missing paths are left for MyST to report."""
    current_page = app.env.docname
    for node in list(doctree.findall(lambda node: isinstance(node, download_reference | pending_xref))):
        path = resolve_link_target(node, current_page)
        if path.exists() and ROOT in path.parents and not path.is_relative_to(DOCS):
            linked_paths.add(path)
            uri = relative_uri(current_page, f"{get_page_name(path)}.html")
            node.replace_self(nodes.reference("", "", *node.children, refuri=uri, internal=True))


def list_source_files(directory: Path) -> list[Path]:
    return sorted(file for file in directory.iterdir() if file.suffix in (".py", ".yml"))


def render_body(app: Sphinx, path: Path) -> str:
    if path.is_dir():
        links = (f'<a href="{path.name}/{file.name}.html">{file.name}</a>' for file in list_source_files(path))
        return "<ul>" + "".join(f"<li>{link}</li>" for link in links) + "</ul>"
    language = {".py": "python", ".yml": "yaml", ".md": "markdown"}.get(path.suffix, "text")
    return app.builder.highlighter.highlight_block(path.read_text("utf-8"), language)


def generate_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    directory_files = {file for path in linked_paths if path.is_dir() for file in list_source_files(path)}
    for path in sorted(linked_paths | directory_files):
        title = escape(path.relative_to(ROOT).as_posix())
        yield get_page_name(path), {"title": title, "body": f"<h1>{title}</h1>{render_body(app, path)}"}, "page.html"


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", rewrite_links, priority=100)  # Before Sphinx collects such files as downloads.
    app.connect("html-collect-pages", generate_pages)
