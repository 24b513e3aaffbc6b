"""Draws a race's `--json` file as an SVG chart of each contender's speed, with the peer's as 1."""

import argparse
import json
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

PEER = "best"
BARS = {
    PEER: ("#9aa4ae", "torch.compile, max-autotune, in one CUDA graph"),
    "stepfile": ("#1f7a4d", "stepgraph"),
}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 96, 130, 58, 17, 12


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'
    )


def draw(race: dict[str, Any]) -> str:
    rows = {name: row for name, row in race["results"].items() if name in WORKLOADS}
    fastest = max(row[PEER]["us"] / row[bar]["us"] for row in rows.values() for bar in BARS)
    height = TOP + len(rows) * (len(BARS) * BAR + GAP)
    title = f"Training steps a second on an {race['device']}, relative to the best peer"
    parts = [box(0, 0, WIDTH, height, "#fff"), text(LEFT, 20, title, ' font-weight="bold"')]
    for place, (colour, label) in enumerate(BARS.values()):
        x = LEFT + 360 * place
        parts += [box(x, 32, 12, 12, colour), text(x + 18, 43, label)]
    y = TOP
    for name, row in rows.items():
        parts.append(text(LEFT - 8, y + BAR + 4, name, ' text-anchor="end"'))
        for bar, (colour, _) in BARS.items():
            us = row[bar]["us"]
            speed = row[PEER]["us"] / us
            length = (WIDTH - LEFT - RIGHT) * speed / fastest
            label = f"{us:,.{1 if us < 100 else 0}f} &#181;s"
            if bar != PEER:
                label = f'<tspan font-weight="bold">{speed:.2f}&#215;</tspan> {label}'
            parts += [box(LEFT, y, length, BAR - 2, colour), text(LEFT + length + 6, y + 12, label)]
            y += BAR
        y += GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    return "\n".join([head, *parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", type=Path, help=f"of a race with --peers {','.join(BARS)}")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        chart = draw(json.loads(args.race.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.race} is no race with --peers {','.join(BARS)}: {error!r}")
    args.chart.write_text(chart)


if __name__ == "__main__":
    main()
