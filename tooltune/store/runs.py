"""A run folder: its settings, its record, and the locks that keep several processes from damaging them."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

import yaml
from filelock import BaseFileLock, FileLock, Timeout
from pydantic import ValidationError

from tooltune.errors import Stopped, UsageError, first_line
from tooltune.store.records import FORMAT_VERSION, EvalRecord, RunRecord, Status
from tooltune.trace import Json
from tooltune.utils.files import read_json, write_json, write_text

RECORD = "metrics.json"
SETTINGS = "config.yaml"
_LOCKS = ".locks"
_PACKAGES = ("tooltune", "torch", "transformers", "trl", "peft", "accelerate", "llguidance")


class Run:
    """One process owns the record and calls `save`. Any process may add an evaluation meanwhile."""

    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path = path
        self.record = record

    @classmethod
    def create(cls, folder: str | None, settings: Json, facts: RunRecord) -> "Run":
        """A new run in `folder`, or with none given, in a new folder under runs/."""
        refuse_used(folder)
        path = Path(folder).expanduser() if folder else fresh_folder()
        header = {
            "format_version": FORMAT_VERSION,
            "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
            "status": Status.RUNNING,
            "evals": (),
        }
        run = cls(path, facts.model_copy(update=header))
        with _lock(path, "record"):
            refuse_used(path)  # Another run may have chosen this folder at the same moment.
            write_text(path / SETTINGS, _to_yaml(settings | {"output_dir": str(path)}))
            write_json(path / RECORD, run.record.to_json())
        return run

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        path = Path(folder).expanduser()
        if not is_run(path):
            raise UsageError(f"{folder} is not a run folder: it has no {RECORD}. Name a folder that a run made.")
        return cls(path, _read_record(path))

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def began_in(self) -> Path:
        """The directory against which its relative paths are read: the present one, if its own is gone."""
        folder = Path(self.record.started_in or ".")
        return folder if folder.is_dir() else Path()

    @property
    def data_report(self) -> Json:
        """It is empty in a folder that `eval` made."""
        file = self.path / "data_report.json"
        return read_json(file) if file.exists() else {}

    def eval_folder(self, name: str) -> Path:
        return self.path / "eval" / name

    @contextmanager
    def editing(self) -> Iterator[RunRecord]:
        """The record as it is on disk now. It is written back when the block ends, and nobody writes in between."""
        with _lock(self.path, "record"):
            stored = _read_record(self.path)
            yield stored
            write_json(self.path / RECORD, stored.to_json())

    def add_eval(self, evaluation: EvalRecord) -> None:
        """Saves it in the place of any earlier one of that name, and changes nothing else on disk."""
        with self.editing() as stored:
            others = [each for each in stored.evals if each.name != evaluation.name]
            stored.evals = (*others, evaluation)
        self.record.evals = stored.evals

    @contextmanager
    def keeping_status(self) -> Iterator[None]:
        """The status on disk is `running` inside the block, and afterwards says how the block ended."""
        self.record.status = Status.RUNNING
        self.save()
        try:
            yield
            self.record.status = Status.FINISHED
        except (Stopped, KeyboardInterrupt):
            self.record.status = Status.STOPPED
            raise
        except BaseException:
            self.record.status = Status.FAILED
            raise
        finally:
            self.save()

    def save(self) -> None:
        """Writes the owner's record, with what other processes have added to it."""
        with _lock(self.path, "record"):
            stored = _read_record(self.path)
            self.record.evals = stored.evals
            if stored.wandb_id:
                self.record.wandb_id = stored.wandb_id
            write_json(self.path / RECORD, self.record.to_json())


class Claim(ExitStack):
    """Keeps other processes from doing the same work in a run folder, until the block ends or this process dies."""

    def take(self, folder: Path, work: str, mend: str) -> None:
        try:
            self.enter_context(_lock(folder, work).acquire(timeout=0))
        except Timeout as error:
            raise UsageError(f"{folder} is in use by another process. {mend}") from error


def _lock(folder: Path, name: str) -> BaseFileLock:
    (folder / _LOCKS).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / _LOCKS / name)


def _read_record(folder: Path) -> RunRecord:
    try:
        return RunRecord.model_validate(read_versioned(folder / RECORD))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UsageError(f"{folder / RECORD} is damaged at {where}: {first['msg']}. Restore it from a copy.") from error


def read_versioned(path: Path) -> Json:
    """A JSON file that tooltune wrote, in a format version that this release knows."""
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by tooltune. Name a folder that tooltune made.")
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}, newer than this tooltune reads. Upgrade tooltune.")
    return content


def read_settings(folder: str | Path) -> Json:
    """The settings that a run began with, also if it was killed before it had a record."""
    path = Path(folder).expanduser()
    if not _wrote_only_settings(path):
        Run.open(folder)
    try:
        settings = yaml.safe_load((path / SETTINGS).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"{path / SETTINGS} cannot be read ({first_line(error)}). Restore it from a copy.") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path / SETTINGS} holds no settings. Restore it from a copy, or start a new run.")
    if "gradient_checkpointing" in (trainer := settings.get("trainer") or {}):  # Its name in stored runs.
        trainer["activation_checkpointing"] = trainer.pop("gradient_checkpointing")
    return settings


def is_run(folder: str | Path) -> bool:
    return (Path(folder).expanduser() / RECORD).is_file()


def run_of(folder: str | Path) -> Run | None:
    """The run in this folder, or the one whose `adapter` folder it is."""
    path = Path(folder).expanduser().resolve()
    path = path.parent if path.name == "adapter" and not is_run(path) else path
    return Run.open(path) if is_run(path) else None


def runs_in(folder: Path) -> list[Run]:
    """The runs of a sweep or a study. Numbered ones come in the order of their numbers."""
    found = [file.parent for file in folder.expanduser().glob(f"*/{RECORD}")]
    return [Run.open(path) for path in sorted(found, key=lambda path: (len(path.name), path.name))]


def refuse_used(folder: str | Path | None) -> None:
    """A folder is free if it is missing, is empty, or holds only the start of a run that was killed at once."""
    if not folder:
        return
    path = Path(folder).expanduser()
    if not path.exists() or (path.is_dir() and not _contents(path)) or _wrote_only_settings(path):
        return
    hint = f", or go on with resume={folder}" if is_run(path) else ""
    raise UsageError(f"{folder} is already in use. Choose another folder{hint}.")


def _contents(folder: Path) -> set[str]:
    """The names in a folder, less the locks and half-written files that `Run.create` may leave."""
    unfinished = [*folder.glob(f".{SETTINGS}.*.partial"), *folder.glob(f".{RECORD}.*.partial")]
    return {path.name for path in folder.iterdir() if path not in unfinished} - {_LOCKS}


def _wrote_only_settings(folder: Path) -> bool:
    """A config.yaml of the user's own must not pass for ours, or a new run would overwrite it."""
    if not folder.is_dir() or _contents(folder) != {SETTINGS}:
        return False
    try:
        text = (folder / SETTINGS).read_text(encoding="utf-8")
        settings = yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError):
        return False
    if not text:
        return True
    is_whole = isinstance(settings, dict) and settings.keys() >= {"model", "sharing", "tracker", "resume", "dry_run"}
    return is_whole and bool(settings.get("output_dir")) and text == _to_yaml(settings)


def _to_yaml(settings: Json) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def fresh_folder(suffix: str = "") -> Path:
    """Makes a folder under runs/, named after the time, that no other process has got."""
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}{suffix}"
    path = Path("runs") / stem
    taken = 0
    while True:
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            taken += 1
            path = path.with_name(f"{stem}-{taken}")
        else:
            return path
