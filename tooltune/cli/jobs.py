"""`train`, `eval`, `toolformer` and `study`: one job, or a sweep of them."""

import argparse
import gc
import logging
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from tooltune import ranks as launch
from tooltune.cli import recipes, sweeps
from tooltune.cli.compose import key_of, overrides_for, run_hydra
from tooltune.cli.main import set_up_logging
from tooltune.config import Config, StudyRun, ToolformerRun, checked, flatten
from tooltune.data_prep.sources import resolve
from tooltune.errors import RunError, Stopped, UsageError, first_line
from tooltune.store.runs import fresh_folder, is_run, read_settings, refuse_used
from tooltune.trace import Json
from tooltune.training.resume import where_it_began

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    """A command, ready to be given settings. Launchers pickle it.

    `source` is the word before the settings, and `chosen` are the keys that the user or the recipe set.
    """

    name: str
    source: str | None
    chosen: frozenset[str]

    @property
    def config_class(self) -> type[Config]:
        return {"toolformer": ToolformerRun, "study": StudyRun}.get(self.name, Config)

    def run(self, settings: Json) -> float | None:
        """Gives the score that ranks the job in a sweep. Each command's slow imports come after its quick checks."""
        config = checked(self.config_class, settings)
        if isinstance(config, StudyRun):
            from tooltune.study.study import study

            study(config)
            return None
        if self.name == "eval":
            from tooltune.evaluation.evaluate import evaluate

            return evaluate(config, self.source, self.chosen).records[0].score
        with where_it_began(config) as config:
            if isinstance(config, ToolformerRun):
                from tooltune.toolformer.toolformer import toolformer

                run = toolformer(config)
            else:
                sources = launch.current().once(lambda: resolve(config.data.path))
                from tooltune.training.train import train

                run = train(config, sources, self.chosen)
        return run.record.score if run else None

    def run_in_sweep(self, folder: Path, composed: DictConfig) -> float:
        """Runs one job of a sweep in its numbered folder, and gives the figure that a sweeper maximises."""
        set_up_logging()
        hydra = HydraConfig.get()
        ranks = launch.current()
        # Each rank has its own sweeper, which need not draw the same values.
        settings = ranks.once(lambda: _plain(composed))
        overrides = ranks.once(lambda: [word.lstrip("+") for word in hydra.overrides.task])
        job_folder = folder / str(hydra.job.num)
        settings["output_dir"] = str(job_folder)
        settings["tracker"]["group"] = settings["tracker"]["group"] or folder.name
        log.info("Job %s: %s", hydra.job.num, " ".join(overrides))
        outcome = self._outcome(settings, overrides, ranks)
        ranks.once(lambda: outcome.save(job_folder))
        gc.collect()
        return outcome.score or 0.0

    def _outcome(self, settings: Json, overrides: list[str], ranks: launch.Ranks) -> sweeps.Outcome:
        """A job's failure is recorded, and the sweep goes on."""
        try:
            return sweeps.Outcome(overrides, score=self.run(settings))
        except Stopped:
            raise
        except Exception as error:
            if not isinstance(error, UsageError | RunError):
                traceback.print_exc()
            if not ranks.all_failed():
                raise RunError(f"Only this process failed, so the sweep cannot go on: {first_line(error)}") from error
            log.warning("The job failed: %s", first_line(error))
            return sweeps.Outcome(overrides, failure=first_line(error))


def run(arguments: argparse.Namespace) -> None:
    """Composes the recipe and the settings, and runs the job or the sweep."""
    words = list(arguments.words)
    first = words.pop(0) if words and not _is_setting(words[0]) else None
    if stray := [word for word in words if not _is_setting(word)]:
        raise UsageError(f"{stray[0]} is not a setting. Write key=value, after the recipe or folder.")
    recipe = _recipe(arguments.command, first, resumed=_value(words, "resume"))
    command = Command(arguments.command, first, chosen=frozenset([*flatten(recipe), *map(key_of, words)]))
    overrides = overrides_for(words, recipe)
    modes = (flatten(recipe).get("hydra.mode"), _value(words, "hydra.mode"))
    if arguments.cfg:
        run_hydra(command.config_class, recipe, ["--cfg", arguments.cfg, *overrides], lambda _: None)
    elif arguments.multirun or "MULTIRUN" in modes:
        _sweep(command, recipe, words, overrides)
    else:
        # Hydra only composes. Inside its call, every error would get a second message from it.
        composed: list[Json] = []
        run_hydra(command.config_class, recipe, overrides, lambda settings: composed.append(_plain(settings)))
        command.run(composed[0])


def _is_setting(word: str) -> bool:
    """`~key` is Hydra's way to delete a key, and `~/path` is a path that the shell did not expand."""
    return "=" in word or (word.startswith("~") and not word.startswith("~/"))


def _value(words: list[str], key: str) -> str | None:
    """The last value that the words give this key."""
    found = [word.partition("=")[2].strip("'\"") for word in words if key_of(word) == key]
    return found[-1] if found and found[-1] != "null" else None


def _recipe(command: str, first: str | None, resumed: str | None) -> Json:
    """The settings that the user's overrides are laid over."""
    # A shipped recipe may have changed since the run began, and the run's own settings then hold.
    goes_on = command == "train" and resumed is not None and is_run(resumed)
    if first and command != "eval" and not (goes_on and recipes.find(first) in recipes.shipped().values()):
        recipe = recipes.load(recipes.find(first))
        if "study" in recipe and command != "study":
            raise UsageError(f"{first} is a study. Run it with `tooltune study {first}`.")
        return recipe
    if resumed and command in ("train", "toolformer"):
        return read_settings(resumed)
    return {}


def _sweep(command: Command, recipe: Json, words: list[str], overrides: list[str]) -> None:
    if _value(words, "resume"):
        raise UsageError("A sweep cannot be resumed as a whole. Resume one job: resume=SWEEP/NUMBER, without -m.")
    ranks = launch.current()
    given = _value(words, "output_dir") or _value(words, "hydra.sweep.dir") or recipe.get("output_dir")
    folder = ranks.once(lambda: _sweep_folder(given))
    # Hydra's own files go aside, in a folder for each rank, and the job folders stay free for the runs.
    argv = ["--multirun", f"hydra.sweep.dir='{folder}/.hydra/{ranks.rank}'"]
    argv += [word for word in overrides if key_of(word) != "hydra.sweep.dir"]
    run_hydra(command.config_class, recipe, argv, lambda settings: command.run_in_sweep(folder, settings))
    ranks.once(lambda: sweeps.finish(folder))


def _sweep_folder(given: str | None) -> Path:
    refuse_used(given)
    return Path(given).expanduser() if given else fresh_folder("-sweep")


def _plain(composed: DictConfig) -> Json:
    return cast(Json, OmegaConf.to_container(composed, resolve=True))
