"""Draw the step of median length in a trace that SINGA_TIMELINE wrote, without its operators."""

import argparse
import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

COLOURS = {
    "forward": "#1f5fa8",
    "backward": "#3a9a6a",
    "exchange": "#d9822b",
    "wait": "#b5b5b5",
    "update": "#7b4fa3",
}


def kind(span: dict[str, Any]) -> str:
    return "exchange" if " exchange of " in span["name"] else str(span["name"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the picture")
    args = parser.parse_args()
    events = json.loads(args.trace.read_text())
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    spans = [e for e in events if e["ph"] == "X" and kind(e) in COLOURS]
    tracks = sorted({(names[e["pid"]], e["tid"], e["pid"]) for e in spans})
    starts = {
        pid: sorted(e["ts"] for e in spans if e["pid"] == pid and e["name"] == "forward")
        for _, _, pid in tracks
    }
    fewest: list[int] = min(starts.values(), key=len) if starts else []
    lengths = [later - start for start, later in pairwise(fewest)]
    if not lengths:
        parser.error("the trace has fewer than two steps")
    step = lengths.index(sorted(lengths)[len(lengths) // 2])
    origin = min(own[step] for own in starts.values())

    figure = Figure((9, 1.2 + 0.4 * len(tracks)), layout="constrained")
    axes = figure.subplots()
    for place, (_, track, pid) in enumerate(tracks):
        for e in spans:
            if (e["pid"], e["tid"]) == (pid, track) and starts[pid][step] <= e["ts"] < starts[pid][
                step + 1
            ]:
                left, colour = (e["ts"] - origin) / 1e3, COLOURS[kind(e)]
                axes.barh(place, e["dur"] / 1e3, left=left, color=colour, edgecolor="white")
    labels = [f"{name}: {'program' if track == 1 else 'exchanges'}" for name, track, _ in tracks]
    axes.set_yticks(range(len(tracks)), labels)
    axes.invert_yaxis()
    axes.set_xlabel("ms")
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.savefig(args.out, dpi=110)


if __name__ == "__main__":
    main()
