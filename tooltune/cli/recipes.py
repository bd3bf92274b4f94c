"""Finds recipes: a file of the user's, or one that ships with tooltune."""

import argparse
from pathlib import Path
from typing import Any, cast

import tooltune.conf
import tooltune.recipes
from tooltune.errors import UsageError, did_you_mean, first_line

CONF = Path(tooltune.conf.__file__).resolve().parent


def shipped() -> dict[str, Path]:
    """The recipes and accelerate configs that come with tooltune, by name."""
    recipes = {path.stem: path for path in sorted(Path(tooltune.recipes.__file__).parent.glob("*.yaml"))}
    return recipes | {f"accelerate/{path.stem}": path for path in sorted((CONF / "accelerate").glob("*.yaml"))}


def find(name: str) -> Path:
    """A file always wins over a shipped recipe of the same name."""
    for path in (Path(name), Path(f"{name}.yaml")):
        if path.is_file():
            return path
    if name not in shipped():
        hint = did_you_mean(name, shipped()) or " `tooltune recipes` lists them; settings are written key=value."
        raise UsageError(f"{name} is neither a file nor a recipe.{hint}")
    return shipped()[name]


def load(path: Path) -> dict[str, Any]:
    """The settings in a recipe file."""
    import yaml
    from omegaconf import OmegaConf

    if path.suffix not in (".yaml", ".yml"):
        raise UsageError(f"{path} is not a YAML recipe. If it is data, pass data.path={path}.")
    try:
        content = OmegaConf.to_container(OmegaConf.load(path))
    except (yaml.YAMLError, OSError, UnicodeError) as error:
        raise UsageError(f"{path} is not valid YAML: {first_line(error)}. Correct it.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a mapping of settings. `tooltune recipes quickstart` prints an example.")
    return cast(dict[str, Any], content)


def show(arguments: argparse.Namespace) -> None:
    """Prints the named recipe, or lists them all."""
    if arguments.name:
        print(find(arguments.name).read_text(encoding="utf-8"), end="")
        return
    for name, path in shipped().items():
        print(f"{name:24}{_summary(name, path)}")


def _summary(name: str, path: Path) -> str:
    if name.startswith("accelerate/"):
        return "A config for `accelerate launch --config_file`."
    opening_comment = path.read_text(encoding="utf-8").partition("\n")[0]
    return opening_comment.lstrip("# ")
