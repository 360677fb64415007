"""The shared assets, and folding them into one page that needs no other file and no network."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ASSETS = Path(__file__).parent / "assets"
GENERATOR = '<meta name="generator" content="Covey">'

_LIBRARIES = ("uplot", "preact", "preact-hooks", "htm")
_MODULES = ("base", "plot", "series", "curves", "timeline", "funnel", "report")  # each imports only from earlier ones
_PAGE = """<!doctype html>
<html lang="en">
{generator}
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src {scripts}; style-src {styles}">
<title>{title}</title>
<style>{style}</style>
<main><noscript>The charts need JavaScript. Their data is in this file, as JSON.</noscript></main>
<script type="application/json" id="run">{data}</script>
<script>{libraries}</script>
<script type="module">{program}</script>
<!--
{licences}
-->
"""


def report(title: str, data: Mapping[str, Any]) -> str:
    """`assets/report.js` says what `data` holds."""
    style = _read("vendor/uplot.css", "style.css")
    libraries = _read(*(f"vendor/{name}.js" for name in _LIBRARIES))
    # One scope for all, since a module within a page cannot be imported.
    program = re.sub(r"(?m)^(import [^;]+;|export )", "", _read(*(f"{name}.js" for name in _MODULES)))
    return _PAGE.format(
        generator=GENERATOR,
        scripts=f"{_allowed(libraries)} {_allowed(program)}",
        styles=_allowed(style),
        title=html.escape(title),
        style=style,
        data=json.dumps(data).replace("<", "\\u003c"),
        libraries=libraries,
        program=program,
        licences=_read("vendor/LICENSES.txt"),
    )


def data_in(report: str) -> Any:
    """The data that a report was made from. Raises `ValueError` for any other page."""
    return json.loads(report.partition('<script type="application/json" id="run">')[2].partition("</script>")[0])


def _read(*names: str) -> str:
    return "\n".join((ASSETS / name).read_text(encoding="utf-8") for name in names)


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
