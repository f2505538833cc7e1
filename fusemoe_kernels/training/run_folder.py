"""The `--out` folder, which always shows the files of one run, and loses no earlier one."""

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fusemoe_kernels.training.figures import FIGURES
from fusemoe_kernels.training.predictor import WEIGHTS

METRICS, VALIDATION = "metrics.json", "validation_predictions.csv"
# The metrics arrive last and leave first, so a folder that has them has the whole run.
RUN_FILES = (WEIGHTS, VALIDATION, *FIGURES, METRICS)


def check_writable(out: Path) -> None:
    """Fail before the training, not after it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise OSError(f"--out must be a folder to write to, got {out}: {error.strerror}") from None


@contextlib.contextmanager
def arriving_together(out: Path) -> Iterator[Path]:
    """A folder to write a run's files to. When the block ends, they move to `out`.

    If anything fails, `out` keeps its files, and the new ones stay where they were written.
    """
    from filelock import FileLock

    draft = Path(tempfile.mkdtemp(prefix="unfinished-", dir=out))
    try:
        yield draft
        written = _present(draft)
        with FileLock(out / ".lock"):
            _move_in(draft, out)
        print(f"Wrote {', '.join(written)} to {out}")
    finally:
        if kept := _present(draft):
            print(f"Kept this run's {', '.join(kept)} in {draft}", file=sys.stderr)
        else:
            draft.rmdir()


def _present(folder: Path) -> list[str]:
    return [name for name in RUN_FILES if (folder / name).exists()]


def _move_in(draft: Path, out: Path) -> None:
    folders = (out / f"earlier-{number}" for number in itertools.count(1))
    aside, earlier = next(folder for folder in folders if not folder.exists()), _present(out)
    moves = [(out / name, aside / name) for name in reversed(earlier)]
    moves += [(draft / name, out / name) for name in _present(draft)]
    with contextlib.ExitStack() as undo:
        if earlier:
            aside.mkdir()
            undo.callback(aside.rmdir)
        for source, target in moves:
            undo.callback(_move_back, source, target)
            source.rename(target)
        undo.pop_all()
    if earlier:
        print(f"Moved the earlier run's files to {aside}")


def _move_back(source: Path, target: Path) -> None:
    if not source.exists():
        target.rename(source)
