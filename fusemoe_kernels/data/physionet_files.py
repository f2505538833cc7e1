"""Finding the PhysioNet 2012 files in a folder, as archives or unpacked."""

import gzip
import re
import tarfile
import zipfile
import zlib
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
    try:
        if source.is_dir():
            for path in sorted(source.rglob("*")):
                if match := STAY_FILE.search(path.name):
                    yield int(match[1]), str(path), path.read_bytes()
        elif source.suffix.lower() == ".zip":
            with zipfile.ZipFile(source) as zipped:
                for name in zipped.namelist():
                    if match := STAY_FILE.search(name):
                        yield int(match[1]), f"{source}/{name}", zipped.read(name)
        else:
            with tarfile.open(source) as tar:
                for member in tar:
                    if (match := STAY_FILE.search(member.name)) and member.isfile():
                        file = tar.extractfile(member)
                        assert file is not None
                        yield int(match[1]), f"{source}/{member.name}", file.read()
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise ValueError(f"{source} is damaged ({cause}); get it again from {SOURCE}") from None
