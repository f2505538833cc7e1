"""Runs jobs side by side, each in a process of its own, until a deadline.

A kernel that faults spoils its whole CUDA context, so no two jobs share one. The processes are
forked, which is quick, and safe as long as this one never touches the GPU.
"""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

_SHORT_OF_MEMORY = re.compile(r"out of memory|needs \d+ GiB")
_DETAIL_CHARACTERS = 3000
_parent = None  # in a job, its end of the pipe to the scheduler


class Job(NamedTuple):
    name: str
    function: Callable[..., Outcome]
    arguments: tuple = ()
    alone: bool = False  # no other job may hold memory meanwhile


class Outcome(NamedTuple):
    status: str  # "passed", "failed", "skipped", or "interrupted" by the deadline
    detail: str = ""
    data: Any = None


def wait_for_quiet():
    """In a job: returns once every other job is paused. They go on when this one ends."""
    _parent.send(None)
    _parent.recv()


def run_jobs(jobs, workers, deadline):
    """Yields (job, outcome) as jobs end. They start in order; `deadline` is a time.monotonic()."""
    waiting, running = collections.deque(jobs), {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and _has_room(waiting[0], running.values(), workers):
                worker = _Worker(waiting.popleft())
                running[worker.pipe] = worker
            ready = multiprocessing.connection.wait(running, deadline - time.monotonic())
            if not ready:
                break
            worker = running.pop(ready[0])
            if (outcome := worker.receive(deadline)) is None:
                with _paused(running.values()):
                    worker.pipe.send(None)
                    outcome = worker.receive(deadline)
            may_be_crowded = workers > 1 and not worker.job.alone and outcome.status != "passed"
            if may_be_crowded and _SHORT_OF_MEMORY.search(outcome.detail):
                waiting.append(worker.job._replace(alone=True))
            else:
                yield worker.job, outcome
    finally:
        for worker in running.values():
            worker.end()
    for worker in running.values():
        yield worker.job, Outcome("interrupted")


def _has_room(job, running, workers):
    alone = job.alone or any(worker.job.alone for worker in running)
    return len(running) < (1 if alone else workers)


@contextlib.contextmanager
def _paused(workers):
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    try:
        time.sleep(0.2 * bool(workers))  # for what they have already queued on the GPU
        yield
    finally:
        for worker in workers:
            worker.signal(signal.SIGCONT)


class _Worker:
    """A job's process. It leads a process group, so that its compilers pause and end with it."""

    def __init__(self, job):
        self.job, self._output = job, tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, other_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_work, args=(job, other_end, self._output))
        self._process.start()
        os.setpgid(self._process.pid, self._process.pid)
        other_end.close()

    def receive(self, deadline):
        """None if the job asks for quiet. Otherwise its outcome, and the process is gone."""
        outcome = Outcome("interrupted")
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                outcome = self.pipe.recv()
        except EOFError:
            self._process.join()
            self._output.seek(0)
            said = self._output.read().decode(errors="replace")
            outcome = Outcome("failed", f"{said}\nThe process ended with {self._process.exitcode}")
        finally:
            if outcome is not None:
                self.end()
        return outcome and outcome._replace(detail=outcome.detail[-_DETAIL_CHARACTERS:].strip())

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self):
        self.signal(signal.SIGKILL)
        self._process.join()
        self._output.close()
        self.pipe.close()


def _work(job, pipe, output):
    global _parent
    _parent = pipe
    os.setpgid(0, 0)  # the scheduler does this too: either may come first
    for descriptor in 1, 2:
        os.dup2(output.fileno(), descriptor)
    try:
        pipe.send(job.function(*job.arguments))
    except Exception:
        pipe.send(Outcome("failed", traceback.format_exc()))
