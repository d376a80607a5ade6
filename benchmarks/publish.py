"""Puts the results of `phobos-kbench --json` into docs/benchmarks.md, as tables and a chart.

python benchmarks/publish.py kbench.json sweep.json
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from phobos.tools.kbench.report import JSON_VERSION

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
START, END = "<!-- figures -->", "<!-- end of figures -->"
LABEL_WIDTH, PLOT_WIDTH, ROW_HEIGHT, TOP = 260, 480, 22, 56


def rate(result, timing):
    if not timing or not timing["seconds"]:
        return "-"
    if result["traffic_bytes"]:
        return f"{result['traffic_bytes'] / timing['seconds'] / 1e9:.0f} GB/s"
    return f"{result['flops'] / timing['seconds'] / 1e12:.1f} TFLOP/s"


def ratio(result):
    return (result["peer"] or {}).get("ratio")


def assignments(values):
    return " ".join(f"{name}={value}" for name, value in values.items())


def table(results):
    lines = ["| Benchmark | Size | Phobos | Peer | Ratio | Triton | Constants |", "|---|---|--:|--:|--:|--:|---|"]
    for result in results:
        cells = [
            result["benchmark"],
            assignments(result["sizes"]),
            "failed" if result["failure"] else rate(result, result["ours"]),
            f"{result['peer']['name']} {rate(result, result['peer'])}" if result["peer"] else "-",
            f"**{ratio(result):.2f}**" if ratio(result) else "-",
            rate(result, result["triton"]),
            "; ".join(assignments(winner["constants"]) for winner in result["winners"]),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if ratios := [*filter(None, map(ratio, results))]:
        mean = statistics.geometric_mean(ratios)
        lines.append(
            f"\nThe geometric mean of {len(ratios)} ratios is {mean:.2f}, and the lowest is {min(ratios):.2f}."
        )
    return "\n".join(lines)


def chart(results, gpu):
    """A bar for each ratio to the peer, with Triton's as a thinner one under it."""
    rows = [(r["benchmark"], ratio(r), ratio(r) / ((r["triton"] or {}).get("ratio") or float("inf"))) for r in results]
    scale = PLOT_WIDTH / max([1.2, *(value for _, *values in rows for value in values)])
    width, bottom = LABEL_WIDTH + PLOT_WIDTH + 60, TOP + ROW_HEIGHT * len(rows)

    def text(x, y, words, style=""):
        return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'

    def bar(y, length, height, colour):
        return f'<rect x="{LABEL_WIDTH}" y="{y}" width="{length * scale:.1f}" height="{height}" fill="{colour}"/>'

    shapes = [
        f'<rect width="{width}" height="{bottom + 12}" fill="white"/>',
        text(12, 22, f"Speed over the peer's on an {gpu}: Phobos in orange, Triton in grey", 'font-size="14"'),
        text(LABEL_WIDTH + scale, TOP - 10, "peer", 'text-anchor="middle"'),
        f'<path d="M{LABEL_WIDTH + scale:.1f} {TOP - 6}V{bottom}" stroke="#444" stroke-dasharray="3"/>',
    ]
    for position, (name, ours, triton) in enumerate(rows):
        y = TOP + ROW_HEIGHT * position
        shapes += [text(LABEL_WIDTH - 8, y + 12, name, 'text-anchor="end"'), bar(y, ours, 13, "#d9622b")]
        shapes += [bar(y + 14, triton, 4, "#999"), text(LABEL_WIDTH + max(ours, 1) * scale + 6, y + 11, f"{ours:.2f}")]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 12}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="12">', *shapes, "</svg>\n"])


def read(path):
    try:
        run = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if not isinstance(run, dict) or run.get("version") != JSON_VERSION:
        sys.exit(f"{path} is not what this version of `phobos-kbench --json` writes")
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="each becomes a table; the first also becomes the chart")
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args()
    runs, picture = [read(path) for path in options.runs], options.page.with_suffix(".svg")
    around = re.fullmatch(f"(?s)(.*{START}).*({END}.*)", options.page.read_text())
    if not around:
        sys.exit(f"{options.page} lacks the lines {START} and {END}")

    parts = [f"![Each benchmark's ratio to its peer]({picture.name})"]
    for run in runs:
        command = re.sub(r" --(json|csv)[ =]\S+", "", run["command"])
        parts += [f"`{command}` on an {run['card']['name']}:", table(run["results"])]
    picture.write_text(chart([*filter(ratio, runs[0]["results"])], runs[0]["card"]["name"]))
    options.page.write_text("\n\n".join([around[1], *parts, around[2]]))


if __name__ == "__main__":
    main()
