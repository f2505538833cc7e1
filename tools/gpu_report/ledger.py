"""The report's files: a line of JSON for each result as it comes, and a page made from them."""

import collections
import contextlib
import hashlib
import json

from tools.gpu_report.jobs import ROOT

SOURCES = (
    "fusemoe_kernels/**/*.py",
    "csrc/**/*.*",
    "python/*",
    "tests/**/*.py",
    "benchmarks/**/*.py",
)


class Ledger:
    """Results hold for one machine and one state of the sources. Older ones stay in the log."""

    def __init__(self, folder, machine):
        folder.mkdir(parents=True, exist_ok=True)
        self._log, self.page = folder / "report.jsonl", folder / "report.md"
        self._machine, self._run = machine, _fingerprint(machine)
        self.results, self.interruptions, self.expected = {}, collections.Counter(), []
        for line in self._log.read_text().splitlines() if self._log.exists() else []:
            with contextlib.suppress(json.JSONDecodeError):  # cut off when a call was killed
                if (result := json.loads(line))["run"] == self._run:
                    self._count(result)

    @property
    def failures(self):
        return [result for result in self.results.values() if result["status"] == "failed"]

    @property
    def remaining(self):
        return [name for name in self.expected if name not in self.results]

    def add(self, name, outcome):
        result = {"run": self._run, "name": name, "status": outcome.status}
        result["detail"] = outcome.detail
        if result != self.results.get(name):
            with self._log.open("a") as file:
                file.write("\n" + json.dumps(result))
            self._count(result)
        self.write_page()

    def write_page(self):
        self.page.write_text(self._markdown())

    def summary(self):
        counts = collections.Counter(result["status"] for result in self.results.values())
        parts = [f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")]
        return f"{', '.join(parts)}, {len(self.remaining)} still to run."

    def _count(self, result):
        if result["status"] == "interrupted":
            self.interruptions[result["name"]] += 1
        else:
            self.results[result["name"]] = result

    def _markdown(self):
        lines = [f"# {self._machine}", "", self.summary(), ""]
        for failure in self.failures:
            lines += [f"## Failed: {failure['name']}", "", "```text", failure["detail"], "```", ""]
        lines += ["## Results", "", "| Job | Status | Detail |", "|---|---|---|"]
        places = {name: place for place, name in enumerate(self.expected)}
        for name in sorted(self.results, key=lambda name: places.get(name, -1)):
            status, detail = self.results[name]["status"], last_line(self.results[name]["detail"])
            lines.append(f"| `{name}` | {status} | {detail.replace('|', '/')} |")
        return "\n".join(lines) + "\n"


def last_line(text):
    return text.rpartition("\n")[2]


def _fingerprint(machine):
    digest = hashlib.sha256(machine.encode())
    for path in sorted(path for pattern in SOURCES for path in ROOT.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
