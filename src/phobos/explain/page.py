"""Reports as one web page that needs nothing else. The data is JSON, which the script only ever shows as text."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from phobos.explain.report import Report
from phobos.explain.text import TITLES, heading, summary


def _data(report: Report) -> dict[str, Any]:
    """Code and pictures name their source line by its position in `lines`, or by -1."""
    positions = {(line.file, line.number): position for position, line in enumerate(report.lines)}

    def position(place: Any) -> int:
        return positions.get(place[:2], -1) if place else -1

    return {
        **report.to_json(),
        "heading": heading(report),
        "summary": summary(report),
        "listings": {
            name: {"title": TITLES[name], "code": [[position(code.place), code.text] for code in listing]}
            for name, listing in report.listings.items()
        },
        "pictures": [asdict(picture) | {"place": position(picture.place)} for picture in report.pictures],
    }


def page(reports: Sequence[Report], line: int | None = None) -> str:
    """It opens at `line`, or else at the first dot."""
    style, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("page.css", "page.js"))
    data = json.dumps({"line": line, "kernels": list(map(_data, reports))}, separators=(",", ":"))
    data = data.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    title = html.escape(f"{', '.join(report.name for report in reports)}: phobos explain")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript. <code>phobos explain</code> prints the same as text.</noscript>
<header><h1 id="heading"></h1><nav id="kernels"></nav><dl id="summary"></dl></header>
<main>
<section id="left">
<div class="pane"><h2>Source <small>click a line, or use the arrow keys</small></h2><div id="source"></div></div>
<div class="pane" id="shared"><h2>Shared memory</h2><div id="map"></div></div>
</section>
<section id="right">
<div class="pane"><h2 id="ir-tabs"></h2><div id="ir" class="code"></div></div>
<div class="pane"><h2 id="machine-tabs"></h2><div id="machine" class="code"></div></div>
<div class="pane"><h2>Layouts <small id="owner"></small></h2><div id="layouts"></div></div>
</section>
</main>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""
