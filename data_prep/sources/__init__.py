"""Turns what the user named into local files, each source with its weight and limit."""

import glob
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tooltune.data_prep.containers import READ_SUFFIXES, is_archive_name
from tooltune.data_prep.sources import hub, splits
from tooltune.data_prep.sources.rows import is_rows, save_rows
from tooltune.data_prep.sources.splits import Choice
from tooltune.errors import UsageError
from tooltune.utils.files import cache_dir, write_jsonl

# Files that hold JSON records, as opposed to tables or plain text.
SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".parquet", ".arrow")

_BOOKKEEPING = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow|README\.md")
_OPTIONS = re.compile(r"(.+?)((?:@\w+=[^@/]*)*)", re.DOTALL)
_OPTION_NAMES = ("weight", "limit", "license", "config", "split")
_NAME_SOME = "Name a file, a folder, a glob or a Hub dataset."


@dataclass(frozen=True)
class Source:
    """`skipped` are the files that were found beside those to read, each with the reason why it is not."""

    name: str
    files: tuple[Path, ...]
    weight: float = 1.0
    limit: int | None = None
    license: str | None = None
    public: bool = False
    choice: Choice = field(default_factory=Choice)
    skipped: Mapping[Path, str] = field(default_factory=dict)


def resolve(paths: Any, whole: bool = False) -> list[Source]:
    """Takes one entry or a list. With `whole`, a folder's held-out splits are read too.

    An entry is a path, `PATH@weight=2@limit=100`, a mapping with those keys, a list of records, or a `Dataset`.
    """
    entries = paths if isinstance(paths, list | tuple) and not is_rows(paths) else [paths]
    if not entries or any(entry is None for entry in entries):
        raise UsageError(f"No data was given. {_NAME_SOME}")
    return [_source(_as_mapping(entry), whole) for entry in entries]


def with_rows_saved(paths: Any) -> Any:
    """The same entries as plain strings and mappings, fit for a config. Records in memory go to a file in the cache."""
    if is_rows(paths):
        return str(save_rows(paths))
    if isinstance(paths, list | tuple):
        return [with_rows_saved(entry) for entry in paths]
    if isinstance(paths, Mapping) and "path" in paths:
        return {**paths, "path": with_rows_saved(paths["path"])}
    return str(paths) if isinstance(paths, Path) else paths


def _as_mapping(entry: Any) -> Mapping[str, Any]:
    entry = with_rows_saved(entry)
    if isinstance(entry, Mapping):
        return entry
    match = _OPTIONS.fullmatch(str(entry))
    if match is None:
        raise UsageError(f"A data path is empty. {_NAME_SOME}")
    return {"path": match[1], **dict(option.split("=", 1) for option in match[2].split("@")[1:])}


def _source(entry: Mapping[str, Any], whole: bool) -> Source:
    if "path" not in entry or entry.keys() - {"path", *_OPTION_NAMES}:
        raise UsageError(f"A data source takes path, and may take {', '.join(_OPTION_NAMES)}. Got: {', '.join(entry)}.")
    name = str(entry["path"])
    try:
        weight = float(entry.get("weight", 1))
        limit = None if entry.get("limit") is None else int(entry["limit"])
        if not 0 < weight < math.inf or (limit is not None and limit < 1):
            raise ValueError
    except (ValueError, TypeError) as error:
        raise UsageError(f"{name}: weight must be a number above 0, and limit a whole number above 0.") from error
    config, split = (str(entry[key]) if entry.get(key) else None for key in ("config", "split"))
    source = _found(name, Choice(config, split, whole))
    return replace(source, weight=weight, limit=limit, license=entry.get("license", source.license))


def _found(name: str, choice: Choice) -> Source:
    if name.startswith("synth:"):
        return Source(name, (_synthetic(name),), license="Apache-2.0", public=True)
    if source := _local(name, choice):
        return source
    path, terms = hub.download(name, choice)
    source = _local(str(path), choice, on_hub=True)
    if source is None:
        raise UsageError(f"The Hub dataset has no file {name}. Check the name.")
    return replace(source, name=name, license=terms, public=True)


def _local(name: str, choice: Choice, on_hub: bool = False) -> Source | None:
    path = Path(name).expanduser()
    if path.is_file():
        if choice.config:
            raise UsageError(f"{name} is one file, and has no configs. Take @config= off it.")
        return Source(name, (path,), choice=choice)
    if path.is_dir():
        saved_splits = (path / "dataset_dict.json").exists()
        return _among(name, path, _files_in(path), choice, only_train=on_hub or saved_splits)
    if path.exists():
        raise UsageError(f"{name} is a pipe or a device, and input is read twice. Save it to a file first.")
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        return None
    fixed = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
    files = [file for match in matches for file in (_files_in(match) if match.is_dir() else [match])]
    # A pattern such as `test*` names the split, and what any pattern matches is read whatever its suffix.
    choice = replace(choice, whole=choice.whole or splits.is_held_out(path.relative_to(fixed).as_posix()))
    return _among(name, fixed, list(dict.fromkeys(files)), choice, only_train=False, named=set(matches))


def _files_in(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_file())
    shown = (path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(path for path in shown if not _BOOKKEEPING.fullmatch(path.name))


def _among(
    name: str, root: Path, found: list[Path], choice: Choice, only_train: bool, named: set[Path] | None = None
) -> Source:
    skipped = {file: why for file in found if (why := _unfit(file, is_named=file in (named or ())))}
    data = [file for file in found if file not in skipped]
    if not data:
        seen = f" It has {found[0].name}; unpack an archive first, or name a file to read it." if found else ""
        raise UsageError(f"{name} holds no data file. tooltune looks for {', '.join(READ_SUFFIXES)}.{seen}")
    files, choice = splits.choose(root, data, choice, only_train)
    for file in sorted(set(data) - set(files)):
        skipped[file] = splits.HELD_OUT if splits.is_held_out(file.relative_to(root).as_posix()) else splits.OTHER_SPLIT
    return Source(name, tuple(files), choice=choice, skipped=skipped)


def _unfit(file: Path, is_named: bool) -> str | None:
    if is_archive_name(file.name):
        return "archive"
    if file.name.endswith(".rejects.jsonl"):
        return "rejects_file"
    return None if is_named or file.suffix.lower() in READ_SUFFIXES else "other_file"


def _synthetic(name: str) -> Path:
    from tooltune.data_prep.synth.sets import SETS, records

    match = re.fullmatch(r"synth:(\w+):(\d+)(?::(\d+))?", name)
    if not match or match[1] not in SETS:
        raise UsageError(f"{name} is not known. Write synth:SET:COUNT[:SEED], with a SET of: {', '.join(SETS)}.")
    path = cache_dir() / "synth" / f"{name.replace(':', '-')}.jsonl"
    write_jsonl(path, records(match[1], int(match[2]), int(match[3] or 0)))
    return path
