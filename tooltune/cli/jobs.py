"""`train`, `eval` and `toolformer`: one job, or a sweep of them."""

import argparse
import gc
import logging
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from tooltune import ranks as launch
from tooltune.cli import recipes, sweeps
from tooltune.cli.compose import key_of, overrides_for, run_hydra
from tooltune.cli.main import set_up_logging
from tooltune.config import Config, ToolformerRun, checked, flatten
from tooltune.data_prep.sources import resolve
from tooltune.errors import RunError, Stopped, UsageError, first_line
from tooltune.runs import Run, fresh_folder, refuse_used

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """What Hydra calls for each job. Launchers pickle it."""

    command: str
    source: str | None
    chosen: frozenset[str]
    sweep: Path | None = None

    @property
    def kind(self) -> type[Config]:
        return ToolformerRun if self.command == "toolformer" else Config

    def single(self, settings: Any) -> Run | None:
        config: Any = checked(self.kind, settings)
        if self.command == "eval":
            from tooltune.evaluation.command import evaluate

            return evaluate(config, self.source, self.chosen)
        if self.command == "toolformer":
            from tooltune.toolformer.command import toolformer

            return toolformer(config)
        sources = launch.current().once(lambda: resolve(config.data.path))  # Before the slow imports.
        from tooltune.training.command import train

        return train(config, sources)

    def __call__(self, composed: DictConfig) -> float:
        settings: Any = OmegaConf.to_container(composed, resolve=True)
        if self.sweep is None:
            self.single(settings)
            return 0.0
        set_up_logging()
        job, ranks = HydraConfig.get(), launch.current()
        # Each rank has its own sweeper, which need not draw the same values.
        settings, overrides = ranks.once(lambda: (settings, list(job.overrides.task)))
        settings["output_dir"] = str(self.sweep / str(job.job.num))
        settings["tracker"]["group"] = settings["tracker"]["group"] or self.sweep.name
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
    elif (resumed := _value(words, "resume")) and arguments.command != "eval":
        recipe = Run.open(resumed).settings()
    overrides = overrides_for(words, recipe)
    task = Task(arguments.command, first, frozenset(map(key_of, words)))
    flags = ["--cfg", arguments.cfg] if arguments.cfg else []
    sweeping = arguments.multirun or "MULTIRUN" in (flatten(recipe).get("hydra.mode"), _value(words, "hydra.mode"))
    if sweeping and not flags:
        if _value(words, "resume"):
            raise UsageError(
                "A sweep cannot be resumed as a whole. Resume one job: resume=SWEEP_FOLDER/NUMBER, without -m."
            )
        given = _value(words, "output_dir") or _value(words, "hydra.sweep.dir") or recipe.get("output_dir")
        folder = launch.current().once(lambda: _sweep_folder(given))
        task = replace(task, sweep=folder)
        overrides = [word for word in overrides if key_of(word) != "hydra.sweep.dir"]
        # Hydra's own files go aside, in a folder for each rank, and the job folders stay free for the runs.
        flags = ["--multirun", f"hydra.sweep.dir='{folder}/.hydra/{launch.current().rank}'"]
    run_hydra(task.kind, recipe, [*flags, *overrides], lambda composed: task(composed))
    if task.sweep:
        launch.current().once(lambda: sweeps.finish(folder))


def _sweep_folder(given: str | None) -> Path:
    refuse_used(given)
    return Path(given).expanduser() if given else fresh_folder("-sweep")
