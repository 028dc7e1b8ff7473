"""``html``: one page about a store, which needs no server and no network. The plots are uPlot's."""

import importlib.util
import json
import re
from pathlib import Path
from typing import Any

from mmreplay import checks
from mmreplay.formats.common import record
from mmreplay.formats.html.content import Report
from mmreplay.tools.summary import strict

START = b"<!doctyp"
_HERE = Path(__file__).parent
_SCRIPTS = ("elements.js", "charts.js", "player.js", "episodes.js", "page.js")


def record_of(path: Path) -> record.Record | None:
    with path.open("rb") as file:
        found = re.search(rb"<!--(.*?)-->", file.read(4096))
    return record.parse(found[1]) if found else None


def _plotting() -> Path:
    """The folder with uPlot. Importing its package would import IPython."""
    if (spec := importlib.util.find_spec("uplot")) is None or spec.origin is None:
        return Path(checks.require("uplot", "report").__path__[0], "static")
    return Path(spec.origin).with_name("static")


def _text(*files: Path) -> str:
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def write(path: Path, report: Report) -> None:
    library = _plotting()
    data: Any = json.dumps(strict(report.content(), 5), separators=(",", ":"), allow_nan=False)
    parts = {
        "record": record.Record().text(),
        "style": _text(library / "uPlot.min.css", _HERE / "page.css"),
        "data": data.replace("<", "\\u003c"),  # No name or label can end its element.
        "script": _text(library / "uPlot.iife.js", *(_HERE / name for name in _SCRIPTS)),
    }
    with path.open("x", encoding="utf-8") as file:
        file.write(re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _text(_HERE / "page.html")))
