"""Finding the PhysioNet 2012 files in a folder, as archives or unpacked."""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

SOURCE = "https://physionet.org/content/challenge-2012/1.0.0/"
# Other files lie beside the stays: index.html from wget, ._132539.txt from macOS.
STAY_FILE = re.compile(r"(?:^|[/\\])(\d+)\.(?:txt|csv)$", re.IGNORECASE)


def find(folder: Path, *names: str) -> Path:
    """The first of these names that the folder holds, in any letter case."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; expected the one that holds {names[0]}")
    present = {path.name.lower(): path for path in folder.iterdir()}
    for name in names:
        if name.lower() in present:
            return present[name.lower()]
    raise FileNotFoundError(
        f"{folder / names[0]} is missing (looked for {', '.join(names)}); get it from {SOURCE}"
    )


def stay_files(source: Path) -> Iterator[tuple[int, str, bytes]]:
    """The record ID, name and content of each stay in a folder or an archive."""
    if source.is_dir():
        paths = (path for path in sorted(source.rglob("*")) if STAY_FILE.search(path.name))
        files = [(str(path), path.read_bytes()) for path in paths]
    else:
        files = [(f"{source}/{name}", content) for name, content in _unpack(source)]
    for name, content in files:
        if match := STAY_FILE.search(name):
            yield int(match[1]), name, content


def _unpack(source: Path) -> list[tuple[str, bytes]]:
    """Every file of an archive, once all its checksums have matched."""
    archive = io.BytesIO(source.read_bytes())
    try:
        if source.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                return [(member.filename, zipped.read(member)) for member in zipped.infolist()]
        with tarfile.open(fileobj=archive) as tar:
            members = ((member.name, tar.extractfile(member)) for member in tar if member.isfile())
            files = [(name, file.read()) for name, file in members if file is not None]
            tar.fileobj.read(-1)  # tarfile stops short of the checksum, which comes last
            return files
    except Exception as error:  # damage surfaces as a dozen types, from as many decoders
        cause = str(error).partition("\n")[0].rstrip(":") or type(error).__name__
        raise ValueError(f"{source} is damaged ({cause}); get it again from {SOURCE}") from None
