"""Hands a recipe and the user's overrides to Hydra."""

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from tooltune.cli.recipes import CONF
from tooltune.config import Config
from tooltune.errors import UsageError, did_you_mean, first_line, require_extra

GROUPS = ("model", "data", "target", "lora", "trainer", "eval", "tracker")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def overrides_for(words: Sequence[str], recipe: dict[str, Any]) -> list[str]:
    """Takes the choices of group out of the recipe. No key needs a `+`: the dataclasses refuse unknown ones."""
    given = {key_of(word) for word in words}
    choices = {
        key: recipe.pop(key)
        for key in list(recipe)
        if key.startswith("hydra/") or (key in GROUPS and isinstance(recipe[key], str))
    }
    for group in given & set(GROUPS):  # A preset on the command line beats the recipe's own name.
        if group in ("model", "target", "tracker") and isinstance(recipe.get(group), dict):
            recipe[group] = {key: value for key, value in recipe[group].items() if key not in ("name", "revision")}
    overrides = [f"{key}={value}" for key, value in choices.items() if key not in given]
    for word in words:
        key, value = key_of(word), word.partition("=")[2]
        if not value.isascii() or value.startswith(("<", "~")) or ("@" in value and value[0] not in "[{'\""):
            word = word if value[0] in "[{'\"" else f"{word.partition('=')[0]}='{value}'"
        overrides.append(word if word[0] in "+~" or key in GROUPS or key.startswith("hydra/") else f"++{word}")
    for override in overrides:
        _check_choice(key_of(override), override.partition("=")[2])
    return overrides


def _check_choice(key: str, value: str) -> None:
    if key == "hydra/sweeper" and value == "optuna":
        require_extra("sweeps", "optuna")
    if key == "hydra/launcher" and value.startswith("submitit"):
        require_extra("sweeps", "submitit")
    known = sorted(path.stem for path in (CONF / key).glob("*.yaml")) if key in GROUPS and "(" not in value else []
    for choice in value.split(",") if known else ():
        if choice not in known:
            other = {"model": " For any other model, pass model.name=…", "data": " For your files, pass data.path=…"}
            raise UsageError(
                f"{key}={choice} is not known.{did_you_mean(choice, known)} Use: "
                f"{', '.join(known)}.{other.get(key, '')}"
            )


def run_hydra(
    kind: type[Config], recipe: dict[str, Any], argv: Sequence[str], task: Callable[[DictConfig], Any]
) -> None:
    store = ConfigStore.instance()
    store.store("tooltune_defaults", dataclasses.asdict(kind()))
    # From the store and not the search path, where a built-in file of the same name would silently win.
    store.store("chosen", recipe, group="tooltune_recipe")
    with ExitStack() as stack:
        stack.enter_context(patch.object(sys, "argv", ["tooltune", *argv]))
        stack.enter_context(patch.dict(os.environ, HYDRA_FULL_ERROR="1"))
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(task)()
        except (HydraException, OmegaConfBaseException) as error:
            mend = (
                "Add -m to sweep."
                if "Ambiguous" in str(error)
                else "Write key=value, and quote a value with odd characters: \"key='a=b'\"."
            )
            raise UsageError(f"The settings cannot be composed: {first_line(error)}. {mend}") from error
