"""Turns what the user named into local files, each source with its weight and limit."""

import glob
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tooltune.errors import UsageError, first_line
from tooltune.files import cache_dir, write_jsonl

log = logging.getLogger(__name__)

SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz", ".parquet", ".arrow")
_NOT_DATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow|.*\.rejects\.jsonl")
_OPTIONS = re.compile(r"(.+?)((?:@\w+=[^@/]*)*)", re.DOTALL)


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    weight: float = 1.0
    limit: int | None = None
    license: str | None = None
    public: bool = False


def resolve(paths: Any) -> list[Source]:
    """Takes one entry or a list. An entry is `PATH`, `PATH@weight=2@limit=100`, or a mapping with those keys."""
    entries = paths if isinstance(paths, list | tuple) else [paths]
    if not entries or None in entries:
        raise UsageError("No data was given. Name a file, a folder, a glob or a Hub dataset.")
    return [_source(entry) for entry in entries]


def _source(entry: Any) -> Source:
    if not isinstance(entry, Mapping):
        match = _OPTIONS.fullmatch(str(entry))
        if match is None:
            raise UsageError("A data path is empty. Name a file, a folder, a glob or a Hub dataset.")
        entry = {"path": match[1], **dict(option.split("=", 1) for option in match[2].split("@")[1:])}
    if "path" not in entry or entry.keys() - {"path", "weight", "limit", "license"}:
        raise UsageError(f"A data source takes path, and may take weight, limit and license. Got: {', '.join(entry)}.")
    name = str(entry["path"])
    try:
        weight, limit = float(entry.get("weight", 1)), None if entry.get("limit") is None else int(entry["limit"])
        if not 0 < weight < math.inf or (limit is not None and limit < 1):
            raise ValueError
    except (ValueError, TypeError) as error:
        raise UsageError(f"{name}: weight must be a number above 0, and limit a whole number above 0.") from error
    if name.startswith("synth:"):
        return Source(name, (_synthetic(name),), weight, limit, "Apache-2.0", public=True)
    if files := _local(name):
        return Source(name, files, weight, limit, entry.get("license"))
    files, terms = _from_hub(name)
    return Source(name, files, weight, limit, entry.get("license", terms), public=True)


def _in_folder(folder: Path) -> tuple[Path, ...]:
    if (folder / "dataset_dict.json").exists() and (folder / "train").is_dir():
        log.warning("%s has splits; reading train. Name a split's folder to read another.", folder)
        folder = folder / "train"
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix.lower() in SUFFIXES)
    shown = (path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    files = tuple(sorted(path for path in shown if not _NOT_DATA.fullmatch(path.name)))
    if not files:
        raise UsageError(f"{folder} holds no data file. tooltune looks for {', '.join(SUFFIXES)}.")
    return files


def _local(name: str) -> tuple[Path, ...]:
    path = Path(name).expanduser()
    if path.exists() and not path.is_file() and not path.is_dir():
        raise UsageError(f"{name} is a pipe or a device, and input is read twice. Save it to a file first.")
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    return tuple(dict.fromkeys(file for each in matches for file in (_in_folder(each) if each.is_dir() else [each])))


def _from_hub(name: str) -> tuple[tuple[Path, ...], str | None]:
    explicit = re.fullmatch(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.+))?", name)
    bare = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists()
    if not explicit and (not bare or Path(name).suffix.lower() in SUFFIXES):
        raise UsageError(f"{name} does not exist. Check the path; a Hub dataset is written ORG/NAME.")
    import huggingface_hub as hub

    repo, revision, inner = explicit.groups() if explicit else (name, None, None)
    patterns = ["README.md", *([inner, f"{inner}/*"] if inner else [f"*{suffix}" for suffix in SUFFIXES])]
    try:
        root = Path(hub.snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception as error:  # The client raises a different type for each kind of network failure.
        raise UsageError(
            f"{name} is not a local path, and the Hub did not give it as a dataset ({first_line(error)}). "
            "Check the name; a gated dataset needs `hf auth login`."
        ) from error
    files = _local(str(root / (inner or "")))
    if not files:
        raise UsageError(f"The Hub dataset {repo} has no file {inner}. Check the name.")
    train = tuple(file for file in files if re.search(r"(^|[/_.-])train([/_.-]|$)", str(file.relative_to(root))))
    if train and not inner and train != files:
        log.warning("%s has splits; reading train. Use hf://datasets/%s/FILE to read another.", repo, repo)
        files = train
    card = root / "README.md"
    terms = re.search(r"^license:\s*-?\s*(\S+)", card.read_text(encoding="utf-8"), re.M) if card.exists() else None
    return files, terms[1] if terms else None


def _synthetic(name: str) -> Path:
    from tooltune.data_prep.synth.sets import SETS, records

    match = re.fullmatch(r"synth:(\w+):(\d+)(?::(\d+))?", name)
    if not match or match[1] not in SETS:
        raise UsageError(f"{name} is not known. Write synth:SET:COUNT[:SEED], with a SET of: {', '.join(SETS)}.")
    path = cache_dir() / "synth" / f"{name.replace(':', '-')}.jsonl"
    write_jsonl(path, records(match[1], int(match[2]), int(match[3] or 0)))
    return path
