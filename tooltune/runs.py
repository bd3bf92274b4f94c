"""A run folder and its metrics.json."""

import dataclasses
import importlib.metadata
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from tooltune.errors import UsageError
from tooltune.files import read_json, write_json
from tooltune.trace import Json

FORMAT_VERSION = 1
_PACKAGES = ("tooltune", "torch", "transformers", "trl", "peft", "accelerate", "llguidance")


def read_versioned(path: Path) -> Json:
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by tooltune. Name a folder that tooltune made.")
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, newer than this tooltune reads. Upgrade tooltune.")
    return content


def refuse_used(folder: str | Path | None) -> None:
    path = Path(folder).expanduser() if folder else None
    if path and path.exists() and (not path.is_dir() or any(path.iterdir())):
        hint = f", or go on with resume={folder}" if (path / "metrics.json").exists() else ""
        raise UsageError(f"{folder} is already in use. Choose another folder{hint}.")


def fresh_folder(kind: str = "") -> Path:
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}{kind}"
    for number in count():
        try:
            (path := Path("runs") / (f"{stem}-{number}" if number else stem)).mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path


class Run:
    def __init__(self, path: Path, metrics: Json) -> None:
        self.path, self.metrics = path, metrics

    @classmethod
    def create(cls, config: Any, **facts: Any) -> "Run":
        refuse_used(config.output_dir)
        path = Path(config.output_dir).expanduser() if config.output_dir else fresh_folder()
        path.mkdir(parents=True, exist_ok=True)
        settings = dataclasses.asdict(config) | {"output_dir": str(path)}
        try:  # Exclusive, in case two runs chose this folder at the same moment.
            with (path / "config.yaml").open("x", encoding="utf-8") as file:
                yaml.safe_dump(settings, file, sort_keys=False, allow_unicode=True)
        except FileExistsError as error:
            raise UsageError(f"{path} was just taken by another run. Choose another output_dir.") from error
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        run = cls(
            path, {"format_version": FORMAT_VERSION, "versions": versions, "status": "running", **facts, "evals": []}
        )
        run.save()
        return run

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        path = Path(folder).expanduser()
        if not (path / "metrics.json").is_file():
            raise UsageError(f"{folder} is not a run folder: it has no metrics.json. Name a folder that a run made.")
        return cls(path, read_versioned(path / "metrics.json"))

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def evals(self) -> list[Json]:
        return self.metrics["evals"]

    def settings(self) -> Json:
        return yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))

    def eval_folder(self, name: str) -> Path:
        return self.path / "eval" / name

    def add_eval(self, record: Json) -> None:
        self.metrics["evals"] = [each for each in self.evals if each["name"] != record["name"]] + [record]

    def save(self) -> None:
        """Keeps evaluations that another process recorded meanwhile."""
        file = self.path / "metrics.json"
        ours = {record["name"] for record in self.evals}
        self.evals.extend(
            record for record in (read_json(file)["evals"] if file.exists() else []) if record["name"] not in ours
        )
        write_json(file, self.metrics)
