"""Imports a Python file that the user named."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from tooltune.errors import UsageError, first_line


def import_file(name: str) -> ModuleType:
    """Runs the file as a module. A failure inside it is the user's to mend."""
    path = Path(name).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"tooltune_user_{path.stem}", path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UsageError(f"{name} is not a Python file. Name a .py file that defines the tools.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # As any import does. Dataclasses and pydantic look their module up there.
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(
            f"{name} failed on import: {type(error).__name__}: {first_line(error)}. Correct it."
        ) from error
    return module
