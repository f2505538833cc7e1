"""Builds, checks every kernel, runs the GPU tests and times the named workloads, in that order.

Each result is written as it comes, and the next call goes on where this one stopped.
"""

import argparse
import os
import re
import signal
import sys
import time
from pathlib import Path

SPARE_SECONDS = 10  # for starting Python, and for ending the jobs that are cut off
GIBIBYTES_PER_JOB = 4
PATIENCE = 2  # a job that was cut off this often may hang, and lets the others go first


def parse_arguments():
    parser = argparse.ArgumentParser("make gpu-report ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9, help="for this call (default: 9)")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the jobs' names")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--out",
        type=Path,
        help="for the results (default: benchmarks/results; without a GPU, build/gpu-report)",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    deadline = time.monotonic() + 60 * arguments.minutes - SPARE_SECONDS
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinding ends the jobs' processes
    # The jobs fill the cores, so each keeps to one. torch reads these when it is imported.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    from tools.gpu_report import jobs
    from tools.gpu_report.ledger import Ledger, last_line
    from tools.gpu_report.scheduler import Job, Outcome, run_jobs

    jobs.stand_in_for_missing_packages()
    first = dict(run_jobs([Job("machine", jobs.describe_machine)], 1, deadline))
    status, description, machine = next(iter(first.values()), Outcome("interrupted"))
    if status != "passed":
        sys.exit(description or "--minutes leaves no time")
    gibibytes = machine["gibibytes"]
    workers = min(arguments.cores, max(gibibytes // GIBIBYTES_PER_JOB, 1) if gibibytes else 4)
    out = arguments.out or jobs.ROOT / ("benchmarks/results" if gibibytes else "build/gpu-report")
    ledger = Ledger(out / re.sub(r"\W+", "-", machine["hardware"].lower()), description)
    print(f"{description}; {workers} jobs at a time", flush=True)

    def run(some_jobs):
        """What each of these jobs found, by name."""
        ledger.expected += [job.name for job in some_jobs if job.name not in ledger.expected]
        found = {}
        for job, outcome in run_jobs(some_jobs, workers, deadline):
            ledger.add(job.name, outcome)
            print(f"{outcome.status:12}{job.name}  {last_line(outcome.detail)}", flush=True)
            found[job.name] = outcome.data
        return found

    run([Job("build", jobs.build, (arguments.cores,))])
    lists = [
        Job("backends", jobs.list_checks),
        Job("list of tests", jobs.list_tests),
        Job("list of workloads", jobs.list_races, (out.resolve(),)),
    ]
    listed = run(lists)
    planned = [job for each in lists for job in listed.get(each.name) or []]
    planned = [job for job in planned if re.search(arguments.only, job.name)]
    ledger.expected += [job.name for job in planned]
    unfinished = [job for job in planned if job.name not in ledger.results]
    unfinished.sort(key=lambda job: ledger.interruptions[job.name] >= PATIENCE)
    failed = {failure["name"] for failure in ledger.failures}  # the machine may have been mended
    run(unfinished + [job for job in planned if job.name in failed])

    ledger.write_page()
    again = " Run this again to go on." if ledger.remaining or len(listed) < len(lists) else ""
    print(f"{ledger.summary()}{again} See {ledger.page}")
    return int(bool(ledger.failures))


if __name__ == "__main__":
    sys.exit(main())
