"""Fetches BFCL's data from its official wheel, without installing the wheel or its 82 dependencies."""

import importlib.util
import logging
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tooltune.errors import UsageError
from tooltune.utils.files import atomic_file, cache_dir, file_digest

log = logging.getLogger(__name__)

VERSION = "2026.3.23"
SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"
_OFFLINE = "On a machine with no package index, pass a copy of the wheel or of its data folder as eval.bfcl_dir."


def wheel() -> Path:
    """The cached wheel, which is downloaded if it is missing or damaged."""
    path = cache_dir() / f"bfcl_eval-{VERSION}-py3-none-any.whl"
    if path.exists() and file_digest(path) == SHA256:
        return path
    log.info("Downloading the BFCL data (bfcl-eval %s, 2 MB).", VERSION)
    with tempfile.TemporaryDirectory() as folder:
        # pip knows the user's index, proxy and certificates. Binary only, so that no build script runs.
        options = ["--no-deps", "--only-binary=:all:", "--no-input", "--retries=1", "--timeout=30", "--dest", folder]
        done = subprocess.run(
            [*pip_command(), "download", *options, f"bfcl-eval=={VERSION}"], capture_output=True, text=True
        )
        fetched = Path(folder) / path.name
        if not fetched.exists():
            why = "".join(done.stderr.strip().splitlines()[-1:])
            raise UsageError(f"pip could not download bfcl-eval {VERSION} ({why}). {_OFFLINE}")
        if file_digest(fetched) != SHA256:
            raise UsageError(f"The downloaded bfcl-eval wheel has the wrong SHA-256, so it was not used. {_OFFLINE}")
        with atomic_file(path, "wb") as file:
            file.write(fetched.read_bytes())
    return path


def pip_command() -> list[str]:
    """The words that start pip. Environments made by uv have no pip, but Python carries one."""
    bundled = importlib.util.find_spec("pip") is None and importlib.util.find_spec("ensurepip")
    for path in Path(str(bundled.origin)).parent.glob("_bundled/pip-*.whl") if bundled else ():
        return [sys.executable, str(path / "pip")]
    return [sys.executable, "-m", "pip"]


def data_folder(given: str | None) -> Path | zipfile.Path:
    """The folder of BFCL_v*.json files inside what the user named, or inside the official wheel."""
    path = Path(given).expanduser() if given else wheel()
    if path.is_file() and zipfile.is_zipfile(path):
        return zipfile.Path(path, "bfcl_eval/data/")
    if not path.is_dir():
        raise UsageError(f"{given} is neither a folder nor a wheel. Point it at the folder of BFCL_v*.json files.")
    return next((inner for inner in (path / "bfcl_eval" / "data", path / "data") if inner.is_dir()), path)


def code_folder(given: str | None) -> str:
    """The wheel or folder that holds the package `bfcl_eval`: the one that the user named, if the code is there."""
    if given:
        data = data_folder(given)
        if isinstance(data, zipfile.Path):
            return str(Path(given).expanduser().resolve())
        if (data.resolve().parent / "eval_checker").is_dir():
            return str(data.resolve().parents[1])
    return str(wheel())
