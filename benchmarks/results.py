"""Result files, with one row for each contender in each case, and their summary as a table."""

import csv
import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine

FOLDER = Path(__file__).parent / "results"
CASE = ("subject", "workload", "dtype", "direction")
FIGURES = ("wall_ms", "gpu_ms", "peak_mb", "share_of_limit")


class Race(NamedTuple):
    """One case's rows."""

    ours: dict
    rivals: list

    def fastest(self, figure="wall_ms", prefix=""):
        named = [row for row in self.rivals if row["contender"].startswith(prefix)]
        return min(named, key=lambda row: row[figure], default=None)

    def speedup(self, figure="wall_ms"):
        return self.fastest(figure)[figure] / self.ours[figure]


def races(rows):
    cases = {}
    for row in rows:
        cases.setdefault(_case_of(row), []).append(row)
    return [Race(ours, rivals) for ours, *rivals in cases.values()]


def record(rows, seed):
    """Replace these cases in this machine's file, and keep its other cases."""
    about = machine.describe()
    folder = FOLDER / re.sub(r"\W+", "-", about["hardware"].lower())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "machine.json").write_text(json.dumps(about, indent=2) + "\n")
    path = folder / ("workloads.csv" if seed is None else f"sweep-{seed}.csv")
    measured = {_case_of(row) for row in rows}
    kept = [row for row in load(path) if _case_of(row) not in measured] if path.exists() else []
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*CASE, "contender", *FIGURES], lineterminator="\n")
        writer.writeheader()
        for row in kept + rows:
            writer.writerow(row | {name: row[name] and f"{row[name]:.5g}" for name in FIGURES})
    return path


def load(path):
    with path.open(newline="") as file:
        return [
            row | {name: float(row[name]) if row[name] else None for name in FIGURES}
            for row in csv.DictReader(file)
        ]


def table(all_races, columns=CASE):
    """Markdown, aligned so that it also reads well in a terminal."""
    lines = [_line(race, columns) for race in all_races]
    header = list(lines[0])
    cells = [header, ["---"] * len(header), *(list(line.values()) for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    text = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    speedups = [race.speedup() for race in all_races]
    mean = statistics.geometric_mean(speedups)
    return "\n".join([*text, "", f"Geometric mean {mean:.1f}x, worst {min(speedups):.2f}x."])


def _line(race, columns):
    ours, fastest, published = race.ours, race.fastest(), race.fastest(prefix="published")
    line = {name: ours[name] for name in columns} | {
        "ms": _shown(ours["wall_ms"]),
        "fastest rival, ms": f"{_shown(fastest['wall_ms'])} ({fastest['contender']})",
        "speed-up": f"{race.speedup():.1f}x",
        "published, ms": _shown(published and published["wall_ms"]),
        "MB, ours / rival": f"{_shown(ours['peak_mb'], 0)} / {_shown(fastest['peak_mb'], 0)}",
        "of limit": f"{ours['share_of_limit']:.0%}" if ours["share_of_limit"] else "",
    }
    if ours["gpu_ms"]:
        line |= {"GPU ms": _shown(ours["gpu_ms"]), "GPU speed-up": f"{race.speedup('gpu_ms'):.1f}x"}
    return line


def _shown(value, decimals=None):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 or decimals == 0 else f"{value:.3g}"


def _case_of(row):
    return tuple(row[name] for name in CASE)
