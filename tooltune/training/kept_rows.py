"""Records that a program passed in memory. They are read from a file in the cache, and the run keeps a copy.

The file is named after its content, so the name alone says whether two paths mean the same records.
"""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tooltune.config import C, Config
from tooltune.utils.files import atomic_file

_FOLDER = "rows"
_NAME = re.compile(r"rows-[0-9a-f]{16}\.jsonl")


def keep(config: Config, run_folder: Path) -> None:
    """Copies each such file that the settings name into the run."""

    def copy(file: Path) -> str:
        kept = run_folder / _FOLDER / file.name
        if not kept.exists():
            with file.open("rb") as source, atomic_file(kept, "wb") as target:
                shutil.copyfileobj(source, target)
        return str(kept)

    _replace_files([config.data.path, config.eval.path, config.eval.tasks, config.eval.shots_path], copy)


def read_from_run(config: C, run_folder: Path) -> C:
    """The config with the run's copies in place of the cache's files, which may be gone."""

    def copy_of(file: Path) -> str:
        kept = run_folder.resolve() / _FOLDER / file.name
        return str(kept if kept.exists() else file)

    data = replace(config.data, path=_replace_files(config.data.path, copy_of))
    path = _replace_files(config.eval.path, copy_of)
    tasks = _replace_files(config.eval.tasks, copy_of)
    shots_path = _replace_files(config.eval.shots_path, copy_of)
    return replace(config, data=data, eval=replace(config.eval, path=path, tasks=tasks, shots_path=shots_path))


def by_name(value: Any) -> Any:
    """A setting or a path, fit to compare: each such file is given without its folder."""
    return _replace_files(value, lambda file: file.name)


def _replace_files(value: Any, replacement: Callable[[Path], str]) -> Any:
    if isinstance(value, dict):
        return {key: _replace_files(each, replacement) for key, each in value.items()}
    if isinstance(value, list):
        return [_replace_files(each, replacement) for each in value]
    if isinstance(value, str) and _NAME.fullmatch(Path(value).name):
        return replacement(Path(value))
    return value
