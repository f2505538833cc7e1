"""`make gpu-report`: its scheduler on made-up jobs, and a rehearsal on the CPU."""

import os
import subprocess
import sys
import time

import pytest

from tools.gpu_report.jobs import ROOT
from tools.gpu_report.ledger import Ledger
from tools.gpu_report.scheduler import Job, Outcome, run_jobs, wait_for_quiet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the report is for Linux")


def outcomes(jobs, seconds=60):
    return {job.name: outcome for job, outcome in run_jobs(jobs, 2, time.monotonic() + seconds)}


def crash():
    os.write(2, b"last words")
    os._exit(3)


def test_a_job_that_fails_or_crashes_leaves_the_others_alone():
    found = outcomes(
        [Job("crash", crash), Job("raise", lambda: 1 / 0), Job("fine", lambda: Outcome("passed"))]
    )
    assert found["crash"] == Outcome("failed", "last words\nThe process ended with 3")
    assert found["raise"].status == "failed" and "ZeroDivisionError" in found["raise"].detail
    assert found["fine"].status == "passed"


def test_the_deadline_ends_jobs_and_starts_no_more():
    found = outcomes([Job(name, time.sleep, (600,)) for name in "abc"], 0.2)
    assert found == dict.fromkeys("ab", Outcome("interrupted"))


def test_other_jobs_stand_still_while_one_is_timed(tmp_path):
    ticks, done = tmp_path / "ticks", tmp_path / "done"

    def tick():
        with ticks.open("ab", buffering=0) as file:
            while not done.exists():
                file.write(b".")
        return Outcome("passed")

    def timed():
        while not ticks.exists():
            time.sleep(0.01)
        wait_for_quiet()
        before = ticks.stat().st_size
        time.sleep(0.1)
        done.touch()
        return Outcome("passed", data=ticks.stat().st_size - before)

    found = outcomes([Job("tick", tick), Job("timed", timed)])
    assert found == {"timed": Outcome("passed", data=0), "tick": Outcome("passed")}


def test_a_job_that_is_short_of_memory_gets_one_more_try(tmp_path):
    def hungry():
        (tmp_path / str(os.getpid())).touch()
        raise RuntimeError("CUDA out of memory")

    assert outcomes([Job("hungry", hungry)])["hungry"].status == "failed"
    assert len(list(tmp_path.iterdir())) == 2


def test_results_are_kept_for_the_same_machine_only(tmp_path):
    Ledger(tmp_path, "H100").add("first", Outcome("failed", "a cause"))
    with (tmp_path / "report.jsonl").open("a") as log:
        log.write('\n{"run": "cut o')
    Ledger(tmp_path, "H100").add("second", Outcome("interrupted"))
    again = Ledger(tmp_path, "H100")
    assert list(again.results) == ["first"] and again.interruptions == {"second": 1}
    assert "a cause" in again.page.read_text()
    assert not Ledger(tmp_path, "H100, another torch").results


@pytest.mark.slow
def test_a_rehearsal_goes_on_where_it_stopped(tmp_path):
    def report(only):
        command = [sys.executable, "-m", "tools.gpu_report", "--out", tmp_path, "--only", only]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    check, test, race = (
        "check route, float32",
        "side_stream.gate",
        "time gate-small-float32.*backward",
    )
    assert f"passed      {check}" in report(check)
    second = report(f"{check}|{test}|{race}")
    assert check not in second and "test_a_side_stream" in second and "speed-up" in second
    assert "0 still to run" in second
    assert list(tmp_path.glob("*/workloads.csv"))
