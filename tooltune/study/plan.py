"""Turns the `study.*` settings into arms and findings, and checks them all before any work starts."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tooltune.config import AUTO, Config, EvalConfig, StudyRun, checked
from tooltune.errors import UsageError, did_you_mean
from tooltune.settings import merged
from tooltune.trace import Json

# The `eval.*` settings that say which items are scored.
_ITEM_KEYS = ("categories", "limit", "split", "bfcl_dir", "path", "tasks", "tools", "attempts")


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
    if config.data.validation not in (0, AUTO):
        raise UsageError("A study holds no data out. Leave data.validation out, and name a file as eval.path.")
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
    if key := _other_items(config.eval, checked(Config, common).eval):
        raise UsageError(f"study.arms.{name} changes eval.{key}, but all arms need the same items. Set it at the top.")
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
        return checked(Config, merged(settings, changes))
    except UsageError as error:
        raise UsageError(f"In study.{where}: {error}") from error


def _other_items(one: EvalConfig, other: EvalConfig) -> str | None:
    """A key by which the two ask for different items."""
    return next((key for key in _ITEM_KEYS if getattr(one, key) != getattr(other, key)), None)


def scorings(arms: list[Arm]) -> dict[str, EvalConfig]:
    """Every evaluation of the study, by its label."""
    return {label: scoring.eval for arm in arms for label, scoring in arm.scorings.items()}


def findings(config: StudyRun, scored: Mapping[str, EvalConfig]) -> list[Finding]:
    """The study's claims. `scored` are the evaluations that they may name."""
    labels = list(scored)
    found = []
    for name, value in config.study.findings.items():
        given = _mapping(f"findings.{name}", value)
        if not {"better", "than"} <= given.keys() <= {"better", "than", "categories"}:
            raise UsageError(f"study.findings.{name} takes better and than, and may take categories. Correct it.")
        for label in (given["better"], given["than"]):
            if label not in labels:
                hint = did_you_mean(str(label), labels) or f" Use: {', '.join(labels)}."
                raise UsageError(f"study.findings.{name} names {label}, which is not scored.{hint}")
        if key := _other_items(scored[given["better"]], scored[given["than"]]):
            raise UsageError(f"study.findings.{name} compares scorings that differ in eval.{key}. Give the same items.")
        found.append(Finding(name, given["better"], given["than"], _listed(given.get("categories") or [])))
    return found
