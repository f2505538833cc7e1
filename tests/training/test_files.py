import contextlib
import errno
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fusemoe_kernels as fk
from fusemoe_kernels import demo
from fusemoe_kernels.training.files import load_state, save_state, write_whole
from fusemoe_kernels.training.run_folder import RUN_FILES, arriving_together

# Saved by 0.2.1, with its outputs. The modalities are not sorted, and some times are out of range.
RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def predictor():
    return demo.Predictor.load(RELEASED / "weights.pt")


def test_format_1_gives_the_same_outputs_and_still_does_once_saved_again(predictor, tmp_path):
    expected = torch.load(RELEASED / "outputs.pt")
    inputs = fk.data.collate(expected["records"])
    predictor.save(tmp_path / "again.pt")
    for own in (predictor, demo.Predictor.load(tmp_path / "again.pt")):
        assert list(own.scaler.channels) == ["vitals", "patient", "labs"]
        assert_close(own.scaler(inputs), expected["scaled"])
        assert_close(own.logits(own.prepare(inputs)), expected["logits"], rtol=1e-5, atol=1e-4)


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(predictor, tmp_path):
    (path := tmp_path / "weights.pt").write_text("good")
    with pytest.raises(OSError, match=r"weights\.pt, and left it as it was") as caught, full_disk():
        predictor.save(path)
    assert caught.value.errno == errno.EFBIG
    with pytest.raises(ValueError, match="no trained members"):
        demo.Predictor(predictor.scaler, predictor.recipe).save(path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"weights.pt": "good"}


def test_links_modes_and_pipes_stay(tmp_path):
    target, link, pipe = (tmp_path / name for name in ("target", "link", "pipe"))
    target.touch(0o600)
    link.symlink_to(target)
    write_whole(link, b"new")
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"new")
        assert reader.read() == b"new"


def test_an_empty_cut_or_foreign_file_is_named(predictor, tmp_path):
    path, whole = tmp_path / "other.pt", (RELEASED / "weights.pt").read_bytes()
    state = torch.load(RELEASED / "weights.pt")
    wrong_parts = [state | {key: value} for key in state for value in ([], {"x": 1}, [{}])]
    for content in (b"", whole[:-30], b"<html>", predictor.members[0], torch.ones(1), *wrong_parts):
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(ValueError, match=r"other\.pt must be the weights\.pt .*, but \w+"):
            demo.Predictor.load(path)


def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    state, path = {"weight": torch.randn(50)}, tmp_path / "state.pt"
    save_state(path, state)
    whole = path.read_bytes()
    for place in range(0, len(whole), 11):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        with contextlib.suppress(ValueError):
            assert torch.equal(load_state(path)["weight"], state["weight"])


def test_a_file_saved_without_checksums_loads(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        save_state(tmp_path / "state.pt", [torch.ones(3)])
    assert load_state(tmp_path / "state.pt")[0].tolist() == [1, 1, 1]


def write_run(out, text, ready=lambda: None):
    with arriving_together(out) as draft:
        for name in RUN_FILES:
            (draft / name).write_text(text)
        ready()


def runs(out):
    """What each run's files hold, by folder."""
    folders = [out, *filter(Path.is_dir, out.iterdir())]
    return {own: {(own / name).read_text() for name in RUN_FILES} for own in folders}


def test_runs_that_finish_together_are_all_whole(tmp_path, monkeypatch):
    rename, barrier = Path.rename, threading.Barrier(3, timeout=30)
    monkeypatch.setattr(Path, "rename", lambda *paths: (time.sleep(1e-3), rename(*paths)))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda text: write_run(tmp_path, text, barrier.wait), "abc"))
    assert sorted(map(list, runs(tmp_path).values())) == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("failing", [0, 3, 6, 11])
def test_a_failed_move_puts_everything_back(tmp_path, monkeypatch, failing):
    write_run(tmp_path, "old")
    rename, calls = Path.rename, iter(range(100))

    def fallible(source, target):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "full")
        rename(source, target)

    monkeypatch.setattr(Path, "rename", fallible)
    with pytest.raises(OSError, match="full"):
        write_run(tmp_path, "new")
    [draft] = tmp_path.glob("unfinished-*")
    assert runs(tmp_path) == {tmp_path: {"old"}, draft: {"new"}}
