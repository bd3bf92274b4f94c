"""Turns the `study.*` settings into arms and findings, and checks them all before any work starts."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tooltune.config import AUTO, Config, StudyRun, checked
from tooltune.errors import UsageError, did_you_mean
from tooltune.settings import merged
from tooltune.trace import Json

# Arms that differed in these would not be scored on the same items.
_SAME_FOR_ALL = ("categories", "limit", "split", "bfcl_dir", "path", "tasks", "tools", "attempts")


@dataclass(frozen=True)
class Arm:
    """`scorings` has the settings of each evaluation, by its label."""

    name: str
    config: Config
    trained: bool
    scorings: dict[str, Config]


@dataclass(frozen=True)
class Finding:
    """A claim that `better` beats `than` in each of `categories`, or with none given, over all items."""

    name: str
    better: str
    than: str
    categories: list[str]


def arms(config: StudyRun) -> list[Arm]:
    """Each arm's own settings, laid over those that all share."""
    if not config.study.arms:
        raise UsageError("The study has no arms. Name a recipe: `tooltune recipes format-study` prints one.")
    if config.resume or config.dry_run or not config.eval.enabled:
        raise UsageError("A study takes no resume, dry_run or eval=none. To go on, repeat it with its output_dir.")
    benchmarks = [config.eval.categories, config.eval.path, config.eval.tasks]
    if config.data.validation not in (0, AUTO) or sum(map(bool, benchmarks)) > 1:
        raise UsageError(
            "A study scores one benchmark. Give eval.categories, eval.path or eval.tasks, and no data.validation."
        )
    common = {key: value for key, value in dataclasses.asdict(config).items() if key != "study"}
    scorings = {name: _mapping(f"scorings.{name}", each) for name, each in config.study.scorings.items()}
    return [_arm(name, _mapping(f"arms.{name}", each), common, scorings) for name, each in config.study.arms.items()]


def _mapping(key: str, value: Any) -> Json:
    if not isinstance(value or {}, Mapping):
        raise UsageError(f"study.{key} is not a mapping of settings. `tooltune recipes format-study` has examples.")
    return dict(value or {})


def _arm(name: str, settings: Json, common: Json, scorings: dict[str, Json]) -> Arm:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise UsageError(f"The arm {name!r} names a folder. Use letters, digits and hyphens.")
    trained = settings.pop("train", True)
    more_data = settings.pop("add_data", [])
    if not isinstance(trained, bool):
        raise UsageError(f"study.arms.{name}.train={trained} is not true or false. Give one of those.")
    config = _over(common, settings, f"arms.{name}")
    config.data.path = _listed(config.data.path) + _listed(more_data)
    scored = {
        f"{name}/{scoring}": _over(dataclasses.asdict(config), {"eval": changes}, f"scorings.{scoring}")
        for scoring, changes in scorings.items()
    }
    return Arm(name, config, trained, scored or {name: config})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _over(settings: Json, changes: Json, where: str) -> Config:
    try:
        config = checked(Config, merged(settings, changes))
    except UsageError as error:
        raise UsageError(f"In study.{where}: {error}") from error
    for key in _SAME_FOR_ALL:
        if getattr(config.eval, key) != settings["eval"][key]:
            raise UsageError(f"study.{where} changes eval.{key}, but all arms need the same items. Set it at the top.")
    return config


def findings(config: StudyRun, labels: list[str]) -> list[Finding]:
    """The study's claims. `labels` are the evaluations that they may name."""
    found = []
    for name, value in config.study.findings.items():
        given = _mapping(f"findings.{name}", value)
        if not {"better", "than"} <= given.keys() <= {"better", "than", "categories"}:
            raise UsageError(f"study.findings.{name} takes better and than, and may take categories. Correct it.")
        for label in (given["better"], given["than"]):
            if label not in labels:
                hint = did_you_mean(str(label), labels) or f" Use: {', '.join(labels)}."
                raise UsageError(f"study.findings.{name} names {label}, which is not scored.{hint}")
        found.append(Finding(name, given["better"], given["than"], _listed(given.get("categories") or [])))
    return found
