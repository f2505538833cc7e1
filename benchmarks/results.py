"""Result files, with one row for each contender in each case, and their summary as a table."""

import csv
import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine

FOLDER = Path(__file__).parent / "results"
PROJECT = Path(__file__).parents[1] / "pyproject.toml"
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


def _machine_folder():
    about = machine.describe()
    folder = FOLDER / re.sub(r"\W+", "-", about["hardware"].lower())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "machine.json").write_text(json.dumps(about, indent=2) + "\n")
    return folder


def record_growth(growth):
    (_machine_folder() / "growth.json").write_text(json.dumps(growth, indent=2) + "\n")


def record(rows, seed):
    """Replace these cases in this machine's file, and keep its other cases."""
    path = _machine_folder() / ("workloads.csv" if seed is None else f"sweep-{seed}.csv")
    measured = {_case_of(row) for row in rows}
    kept = [row for row in load(path) if _case_of(row) not in measured] if path.exists() else []
    release = re.search(r'^version = "(.*)"', PROJECT.read_text(), re.MULTILINE)[1]
    with path.open("w", newline="") as file:
        columns = [*CASE, "contender", *FIGURES, "release"]
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for row in kept + [row | {"release": release} for row in rows]:
            writer.writerow(row | {name: row[name] and f"{row[name]:.5g}" for name in FIGURES})


def load(path):
    with path.open(newline="") as file:
        return [
            row | {name: float(row[name]) if row[name] else None for name in FIGURES}
            for row in csv.DictReader(file)
        ]


def table(all_races):
    lines = [{name: race.ours[name] for name in CASE} | cells(race) for race in all_races]
    return f"{markdown(lines)}\n\nOver all of them, {spread(all_races)}."


def spread(all_races):
    speedups = [race.speedup() for race in all_races]
    mean = statistics.geometric_mean(speedups)
    return f"the geometric mean is {mean:.1f}x and the worst {min(speedups):.2f}x"


def verdict(race):
    """One race in a line."""
    return "; ".join(f"{name} {cell}" for name, cell in cells(race).items() if cell)


def growth_table(growth):
    return markdown(
        [
            {
                "what grows": name,
                "from": f"{row['from']:,}",
                "time": f"{row['time']}x",
                "peak memory": f"{row['memory']}x",
            }
            for name, row in growth.items()
        ]
    )


def markdown(lines):
    """Aligned, so that it also reads well in a terminal."""
    header = list(lines[0])
    cells = [header, ["---"] * len(header), *(list(line.values()) for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in cells
    )


def cells(race):
    """A race's figures as text, by column."""
    ours, fastest, published = race.ours, race.fastest(), race.fastest(prefix="published")
    line = {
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
