"""`train`, `eval`, `toolformer` and `study`: one job, or a sweep of them."""

import argparse
import gc
import logging
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from tooltune import ranks as launch
from tooltune.cli import recipes, sweeps
from tooltune.cli.compose import key_of, overrides_for, run_hydra
from tooltune.cli.main import set_up_logging
from tooltune.config import Config, StudyRun, ToolformerRun, checked, flatten
from tooltune.data_prep.sources import resolve
from tooltune.errors import RunError, Stopped, UsageError, first_line
from tooltune.runs import Run, fresh_folder, refuse_used

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """A command, ready to be given settings. Launchers pickle it."""

    command: str
    source: str | None
    chosen: frozenset[str]

    @property
    def kind(self) -> type[Config]:
        return {"toolformer": ToolformerRun, "study": StudyRun}.get(self.command, Config)

    def single(self, settings: Any) -> Run | None:
        config: Any = checked(self.kind, settings)
        if self.command == "eval":
            from tooltune.evaluation.command import evaluate

            return evaluate(config, self.source, self.chosen)
        if self.command == "toolformer":
            from tooltune.toolformer.command import toolformer

            return toolformer(config)
        if self.command == "study":
            from tooltune.study.command import study

            study(config)
            return None
        sources = launch.current().once(lambda: resolve(config.data.path))  # Before the slow imports.
        from tooltune.training.command import train

        return train(config, sources)

    def in_sweep(self, folder: Path, composed: DictConfig) -> float:
        settings = _plain(composed)
        set_up_logging()
        job, ranks = HydraConfig.get(), launch.current()
        # Each rank has its own sweeper, which need not draw the same values.
        settings, overrides = ranks.once(lambda: (settings, list(job.overrides.task)))
        settings["output_dir"] = str(folder / str(job.job.num))
        settings["tracker"]["group"] = settings["tracker"]["group"] or folder.name
        log.info("Job %s: %s", job.job.num, " ".join(word.lstrip("+") for word in overrides))
        score, failure = self._guarded(settings, ranks)
        ranks.once(lambda: sweeps.record(Path(settings["output_dir"]), overrides, score, failure))
        gc.collect()
        return score or 0.0

    def _guarded(self, settings: Any, ranks: launch.Ranks) -> tuple[float | None, str | None]:
        """A job's failure is recorded, and the sweep goes on."""
        try:
            run = self.single(settings)
        except Stopped:
            raise
        except Exception as error:
            if not isinstance(error, UsageError | RunError):
                traceback.print_exc()
            if not ranks.all_failed():
                raise RunError(f"Only this process failed, so the sweep cannot go on: {first_line(error)}") from error
            log.warning("The job failed: %s", first_line(error))
            return None, first_line(error)
        return run.metrics.get("score") if run else None, None


def _value(words: list[str], key: str) -> str | None:
    found = [word.partition("=")[2].strip("'\"") for word in words if key_of(word) == key]
    return found[-1] if found and found[-1] != "null" else None


def run(arguments: argparse.Namespace) -> None:
    words = list(arguments.words)
    first = words.pop(0) if words and "=" not in words[0] and not words[0].startswith("~") else None
    if stray := [word for word in words if "=" not in word and not word.startswith("~")]:
        raise UsageError(f"{stray[0]} is not a setting. Write key=value, after the recipe or folder.")
    recipe: dict[str, Any] = {"model": "smollm2-135m-base"} if arguments.command == "toolformer" else {}
    if first and arguments.command != "eval":
        recipe = recipes.load(recipes.find(first))
    elif (resumed := _value(words, "resume")) and arguments.command in ("train", "toolformer"):
        recipe = Run.open(resumed).settings()
    if "study" in recipe and arguments.command != "study":
        raise UsageError(f"{first} is a study. Run it with `tooltune study {first}`.")
    overrides = overrides_for(words, recipe)
    task = Task(arguments.command, first, frozenset(map(key_of, words)))
    sweeping = arguments.multirun or "MULTIRUN" in (flatten(recipe).get("hydra.mode"), _value(words, "hydra.mode"))
    if arguments.cfg or not sweeping:
        # Hydra only composes. Inside its call, every error would get a second message from it.
        composed: list[Any] = []
        flags = ["--cfg", arguments.cfg] if arguments.cfg else []
        run_hydra(task.kind, recipe, [*flags, *overrides], lambda settings: composed.append(_plain(settings)))
        for settings in composed:
            task.single(settings)
        return
    if _value(words, "resume"):
        raise UsageError("A sweep cannot be resumed as a whole. Resume one job: resume=SWEEP/NUMBER, without -m.")
    ranks = launch.current()
    given = _value(words, "output_dir") or _value(words, "hydra.sweep.dir") or recipe.get("output_dir")
    folder = ranks.once(lambda: _sweep_folder(given))
    overrides = [word for word in overrides if key_of(word) != "hydra.sweep.dir"]
    # Hydra's own files go aside, in a folder for each rank, and the job folders stay free for the runs.
    flags = ["--multirun", f"hydra.sweep.dir='{folder}/.hydra/{ranks.rank}'"]
    run_hydra(task.kind, recipe, [*flags, *overrides], lambda settings: task.in_sweep(folder, settings))
    ranks.once(lambda: sweeps.finish(folder))


def _plain(composed: DictConfig) -> Any:
    return OmegaConf.to_container(composed, resolve=True)


def _sweep_folder(given: str | None) -> Path:
    refuse_used(given)
    return Path(given).expanduser() if given else fresh_folder("-sweep")
