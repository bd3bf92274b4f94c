"""Hands a recipe and the user's overrides to Hydra."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from tooltune.cli.quoting import quoted
from tooltune.cli.recipes import CONF
from tooltune.config import Config
from tooltune.errors import UsageError, did_you_mean, first_line, require_extra
from tooltune.trace import Json

GROUPS = ("model", "data", "target", "lora", "trainer", "eval", "tracker")

_INSTEAD_OF_A_PRESET = {"model": " For any other model, pass model.name=…", "data": " For your files, pass data.path=…"}


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def overrides_for(words: Sequence[str], recipe: Json) -> list[str]:
    """Takes the choices of group out of the recipe. No key needs a `+`: the dataclasses refuse unknown ones."""
    given = {key_of(word) for word in words}
    choices = {key: recipe.pop(key) for key in list(recipe) if _is_choice(key) and isinstance(recipe[key], str)}
    for group in given & {"model", "target", "tracker"}:  # A preset on the command line beats the recipe's own name.
        if isinstance(recipe.get(group), dict):
            recipe[group] = {key: value for key, value in recipe[group].items() if key not in ("name", "revision")}
    overrides = [f"{key}={value}" for key, value in choices.items() if key not in given]
    for word in map(quoted, words):
        overrides.append(word if word[0] in "+~" or _is_choice(key_of(word)) else f"++{word}")
    for override in overrides:
        _check_choice(key_of(override), override.partition("=")[2])
    return overrides


def _is_choice(key: str) -> bool:
    """Whether the key chooses one of a group of presets."""
    return key in GROUPS or key.startswith("hydra/")


def _check_choice(key: str, value: str) -> None:
    if key == "hydra/sweeper" and value == "optuna":
        require_extra("sweeps", "optuna")
    if key == "hydra/launcher" and value.startswith("submitit"):
        require_extra("sweeps", "submitit")
    if key not in GROUPS or "(" in value:  # A sweep function, which Hydra checks.
        return
    known = sorted(path.stem for path in (CONF / key).glob("*.yaml"))
    for choice in value.split(","):
        if choice not in known:
            hint = did_you_mean(choice, known)
            raise UsageError(
                f"{key}={choice} is not known.{hint} Use: {', '.join(known)}.{_INSTEAD_OF_A_PRESET.get(key, '')}"
            )


def run_hydra(kind: type[Config], recipe: Json, argv: Sequence[str], task: Callable[[DictConfig], object]) -> None:
    """Composes the settings and gives them to `task`: once, or for each job of a sweep."""
    store = ConfigStore.instance()
    store.store("tooltune_defaults", dataclasses.asdict(kind()))
    # From the store and not the search path, where a built-in file of the same name would silently win.
    store.store("chosen", recipe, group="tooltune_recipe")
    try:
        with _hydra_command_line(argv):
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
    except (HydraException, OmegaConfBaseException) as error:
        mend = "Write key=value, and quote a value with odd characters: \"key='a=b'\"."
        if "Ambiguous" in str(error):
            mend = "Add -m to sweep."
        raise UsageError(f"The settings cannot be composed: {first_line(error)}. {mend}") from error


@contextmanager
def _hydra_command_line(argv: Sequence[str]) -> Iterator[None]:
    """`hydra.main`, the only public way to a sweep, reads `sys.argv`, and raises errors only if a variable is set."""
    own_argv = sys.argv
    own_setting = os.environ.get("HYDRA_FULL_ERROR")
    sys.argv = ["tooltune", *argv]
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        sys.argv = own_argv
        os.environ.pop("HYDRA_FULL_ERROR", None)
        if own_setting is not None:
            os.environ["HYDRA_FULL_ERROR"] = own_setting
