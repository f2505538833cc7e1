"""Files that are written whole or not at all, and are checked when they are read."""

import contextlib
import errno
import io
import itertools
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

import torch


def write_whole(path: str | os.PathLike[str], content: bytes) -> None:
    """Give `path` this content in one step. If that fails, it keeps what it held."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(content)  # a pipe or a device is not replaced
        else:
            _replace(Path(path).resolve(), content)  # a link stays, and its target changes
    except OSError as error:
        message = f"could not write {path}, and left it as it was: {error.strerror or error}"
        raise OSError(error.errno, message) from None


def keep_earlier(path: Path, content: bytes) -> Path | None:
    """Copy a file that `content` would replace to `NAME.earlier-N`, and return that path."""
    if not path.is_file() or (earlier := path.read_bytes()) in (b"", content):
        return None
    copies = (path.with_name(f"{path.name}.earlier-{number}") for number in itertools.count(1))
    copy = next(copy for copy in copies if not copy.exists())
    with copy.open("xb") as file:
        shutil.copymode(path, copy)
        file.write(earlier)
    return copy


def save_state(path: str | os.PathLike[str], state: Any) -> None:
    """`torch.save`, all or nothing."""
    content = io.BytesIO()
    torch.save(state, content)
    write_whole(path, content.getvalue())


def load_state(path: str | os.PathLike[str]) -> Any:
    """`torch.load` of tensors and plain values. Raises ValueError for a damaged or foreign file."""
    content = Path(path).read_bytes()
    if not content:
        raise ValueError("it is empty")
    # torch.load ignores the file's checksums, so it gets a copy of the parts that match them.
    checked = io.BytesIO()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as given, zipfile.ZipFile(checked, "w") as copy:
            for member in given.infolist():
                if member.CRC == 0:  # saved under torch.serialization.set_crc32_options(False)
                    del member.CRC
                copy.writestr(member.filename, given.read(member))
        checked.seek(0)
        return torch.load(checked, map_location="cpu", weights_only=True)
    except Exception as error:  # damage surfaces as a dozen types
        raise ValueError("it is damaged, cut off or a file of another kind") from error


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):  # a new file, or a file system without modes
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
