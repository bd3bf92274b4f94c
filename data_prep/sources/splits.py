"""Which of a data set's files and keys are read. Held-out splits stay out unless they are named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tooltune.errors import UsageError

HELD_OUT = "held_out_split"
OTHER_SPLIT = "other_split"

_HELD_OUT_NAME = re.compile(r"(?:test|testing|val|valid|validation|dev|eval|evaluation|heldout|holdout)(?:set)?")
_TRAIN_NAME = re.compile(r"train(?:ing)?(?:set)?")
_SPLIT_FIELDS = ("split", "data_split", "dataset_split", "partition")
# Seal-Tools keeps its tools beside its splits.
_TOOL_FILE = "tool.jsonl"


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(held|hold)[-_ ]out", r"\1out", name.lower()))


def is_train(name: str) -> bool:
    return any(map(_TRAIN_NAME.fullmatch, _words(name)))


def is_held_out(name: str) -> bool:
    """By the last part of a path that names any split: `train/test.json` is held out, and `dev/train.json` is not."""
    if name.endswith(".tasks.jsonl"):  # As `generate` writes them, beside its traces.
        return True
    for part in reversed(name.split("/")):
        if is_train(part):
            return False
        if any(map(_HELD_OUT_NAME.fullmatch, _words(part))):
            return True
    return False


def split_of(row: Any) -> str | None:
    """The split that a row names in a field of its own."""
    if not isinstance(row, dict):
        return None
    places = [row, row["metadata"]] if isinstance(row.get("metadata"), dict) else [row]
    names = (place.get(key) for place in places for key in _SPLIT_FIELDS)
    return next((name.strip() for name in names if isinstance(name, str) and 0 < len(name.strip()) < 40), None)


def _has_word(name: str, word: str) -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(word.lower())}(?![a-z])", name.lower()))


@dataclass(frozen=True)
class Choice:
    """The config and the split that the user named. With `whole`, a held-out split need not be named."""

    config: str | None = None
    split: str | None = None
    whole: bool = False

    def skips(self, name: str) -> str | None:
        """Why a file or a key of this name is not read, if it is not."""
        if self.split is None:
            return HELD_OUT if is_held_out(name) and not self.whole else None
        return None if _has_word(name, self.split) else OTHER_SPLIT


def choose(root: Path, files: Sequence[Path], choice: Choice, only_train: bool) -> tuple[list[Path], Choice]:
    """The files under `root` to read, and what is left to choose among the keys inside them.

    With `only_train`, the rule of the Hub, a file that names no split is left out if another is named `train`.
    """
    names = {file: file.relative_to(root).as_posix() for file in files if file.name != _TOOL_FILE}
    chosen = _by_card(root, names, choice) or _by_name(names, choice, only_train)
    if chosen and choice.split:
        choice = Choice(whole=True)
    # To name a folder of nothing but held-out files is to name them. A split may also be a key inside a file.
    wanted = set(chosen or _in_config(names, choice.config))
    return [file for file in files if file in wanted or file not in names], choice


def _in_config(names: dict[Path, str], config: str | None) -> dict[Path, str]:
    """Without a card, a config is a folder."""
    found = {file: name for file, name in names.items() if config is None or config in name.split("/")[:-1]}
    if config and not found:
        folders = sorted({part for name in names.values() for part in name.split("/")[:-1]})
        raise UsageError(f"There is no config {config}. The folders are: {', '.join(folders) or 'none'}.")
    return found


def _by_name(names: dict[Path, str], choice: Choice, only_train: bool) -> list[Path]:
    names = _in_config(names, choice.config)
    train = [file for file, name in names.items() if is_train(name) and not is_held_out(name)]
    if only_train and train and not choice.split:
        return train
    return [file for file, name in names.items() if not choice.skips(name)]


def card_patterns(card: Path, choice: Choice) -> list[str] | None:
    """The globs that a data set's card gives for the chosen config and split, or None if it gives none."""
    configs = _configs(card)
    if not configs or (choice.whole and not choice.config and not choice.split):
        return None
    if choice.config and choice.config not in configs:
        raise UsageError(f"The data set has no config {choice.config}. Use one of: {', '.join(configs)}.")
    offered = [splits for name, splits in configs.items() if choice.config in (None, name)]
    patterns = [
        pattern
        for splits in offered
        for split, globs in splits.items()
        for pattern in globs
        if (split == choice.split if choice.split else is_train(split))
    ]
    if not patterns and (choice.split or choice.config):
        known = ", ".join(dict.fromkeys(split for splits in offered for split in splits))
        raise UsageError(f"The data set has no split {choice.split or 'train'}. Add @split= with one of: {known}.")
    return patterns or None


def _by_card(root: Path, names: dict[Path, str], choice: Choice) -> list[Path] | None:
    patterns = card_patterns(root / "README.md", choice)
    if patterns is None:
        return None
    return [file for file, name in names.items() if any(fnmatch(name, pattern) for pattern in patterns)] or None


def _configs(card: Path) -> dict[str, dict[str, list[str]]]:
    """For each config, the globs of each split. A card that says nothing readable of them gives none."""
    import yaml

    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    header = re.match(r"\s*---\r?\n(.*?)\n---", text, re.DOTALL)
    try:
        listed = yaml.safe_load(header[1])["configs"] if header else []
        return {str(config["config_name"]): _splits(config["data_files"]) for config in listed}
    except (yaml.YAMLError, KeyError, TypeError):
        return {}


def _splits(data_files: str | list) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for entry in [data_files] if isinstance(data_files, str) else data_files:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        globs = [paths] if isinstance(paths, str) else paths
        splits.setdefault(str(split), []).extend(glob.removeprefix("./").replace("**/", "*") for glob in globs)
    return splits
