"""Builds the C++ libraries that stand in for a GPU."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build_library(name, sources, headers, flags):
    """The path of a shared library, rebuilt if it is older than one of these files.

    The sources are one translation unit, so that the headers that they share are read once.
    """
    import fcntl

    library = ROOT / "build" / f"{name}.so"
    library.parent.mkdir(exist_ok=True)
    command = ["c++", *flags, "-fno-strict-aliasing", "-shared", "-fPIC", "-xc++", "-"]
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        changed = max(path.stat().st_mtime for path in [*sources, *headers])
        if not library.exists() or changed > library.stat().st_mtime:
            unit = "".join(f'#include "{path}"\n' for path in sources)
            subprocess.run([*command, "-o", library], input=unit, text=True, check=True)
    return library
