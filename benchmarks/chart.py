"""Draws the `--json` files of races as an SVG chart of stepgraph's speed, with the peer's as 1."""

import argparse
import json
from pathlib import Path
from typing import Any

PEER = "best"
OURS = "stepfile", "stepgraph"
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 96, 190, 52, 17, 10


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'
    )


def times_in(race: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """The peer's microseconds and stepgraph's, by workload."""
    return {
        name: (row[PEER]["us"], (row.get(OURS[0]) or row[OURS[1]])["us"])
        for name, row in race["results"].items()
    }


def draw(races: list[dict[str, Any]]) -> str:
    groups = list(map(times_in, races))
    unit = (WIDTH - LEFT - RIGHT) / max(a / b for group in groups for a, b in group.values())
    height = TOP + sum(len(group) * BAR + GAP for group in groups)
    title = f"Training steps a second on an {races[0]['device']}"
    parts = [box(0, 0, WIDTH, height, "#fff"), text(LEFT, 20, title, ' font-weight="bold"')]
    y = TOP
    for group in groups:
        for name, (peer, ours) in group.items():
            speed = peer / ours
            label = f'<tspan font-weight="bold">{speed:.2f}&#215;</tspan> {ours:,.0f} &#181;s'
            parts += [
                text(LEFT - 8, y + 12, name, ' text-anchor="end"'),
                box(LEFT, y, unit * speed, BAR - 3, "#1f7a4d" if speed >= 1 else "#b3541e"),
                text(LEFT + unit * max(speed, 1) + 6, y + 12, label),
            ]
            y += BAR
        y += GAP
    parts += [
        box(LEFT + unit, TOP - 20, 1, height - TOP + 14, "#1f2328"),
        text(LEFT + unit + 6, TOP - 10, "torch.compile in one CUDA graph"),
    ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    return "\n".join([head, *parts, "</svg>", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", type=Path, nargs="+", help=f"with {PEER}, and {' or '.join(OURS)}")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    if args.chart.suffix != ".svg":
        parser.error(f"the last argument is the chart, and {args.chart} does not end in .svg")
    try:
        chart = draw([json.loads(each.read_bytes()) for each in args.races])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        parser.error(f"each race needs {PEER}, and {' or '.join(OURS)}: {error!r}")
    args.chart.write_text(chart)


if __name__ == "__main__":
    main()
