"""A MkDocs hook that brings in the pages and files outside docs/, so that links work on the site as in the tree."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
OUTSIDE = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages at the top of the repository, the licence, and each file that a page links to with `../`."""
    sources = {**OUTSIDE, "LICENSE": "LICENSE"}
    for page in files.documentation_pages():
        for linked in re.findall(r"]\(\.\./([^)#]+)", page.content_string):
            if linked not in sources.values():
                sources[linked] = linked
    for name, source in sources.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """On the site, all pages are in one folder."""
    markdown = markdown.replace("](../README.md", "](index.md")
    return re.sub(r"]\((docs|\.\.)/", "](", markdown)
