"""Teach a language model to call tools. The names here are the whole public interface; see docs/python.md."""

from pathlib import Path
from typing import Any

from tooltune.errors import UsageError, require_extra

__all__ = ["ChatTooltune", "UsageError", "create_agent", "evaluate", "export", "read_traces", "train"]  # noqa: F822


def read_traces(paths: Any) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The checked traces in any supported files, in the shape that `convert` writes, and the data report."""
    from tooltune.data_prep import pipeline

    traces, report = pipeline.read_traces(paths)
    return [trace.to_json() for trace in traces], report


def train(**settings: Any) -> Path | None:
    """Runs `tooltune train` with nested settings, such as `data={"path": "a.jsonl"}`. Gives the run folder."""
    from tooltune.config import Config, checked, flatten
    from tooltune.data_prep.sources import resolve
    from tooltune.settings import from_python, merged
    from tooltune.store.runs import read_settings
    from tooltune.training.resume import where_it_began
    from tooltune.training.train import train as run_training

    settings = from_python(settings)
    if settings.get("resume"):
        settings = merged(read_settings(settings["resume"]), settings)
    with where_it_began(checked(Config, settings)) as config:
        run = run_training(config, resolve(config.data.path), chosen=flatten(settings))
    return run.path if run else None


def evaluate(source: str | Path | None = None, **settings: Any) -> Path:
    """Runs `tooltune eval` on a run, an adapter or, with no source, a base model. Gives the results' folder."""
    from tooltune.config import Config, checked, flatten
    from tooltune.evaluation.evaluate import evaluate as run_evaluation
    from tooltune.settings import from_python

    settings = from_python(settings)
    name = None if source is None else str(source)
    return run_evaluation(checked(Config, settings), name, chosen=flatten(settings)).run.path


def export(
    run: str | Path,
    folder: str | Path,
    *,
    merge: bool = False,
    gguf: str | None = None,
    traces: str | Path | None = None,
    pin_tools: bool = True,
    check_runtimes: bool = True,
    max_tasks: int = 10,
    tolerance: float | None = None,
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Runs `tooltune export`, whose flags these are. Gives the folder, which appears only if the checks pass."""
    from tooltune.exporting import export as exporting

    options = exporting.Options(
        merge=merge,
        gguf=gguf,
        traces=traces,
        pin_tools=pin_tools,
        check_runtimes=check_runtimes,
        max_tasks=max_tasks,
        tolerance=tolerance,
        base_model=base_model,
        trust_remote_code=trust_remote_code,
    )
    path = Path(folder).expanduser()
    exporting.export(str(run), path, options)
    return path


def __getattr__(name: str) -> Any:
    """The agent's two names need an extra, so they are imported on first use."""
    import importlib

    if module := {"create_agent": "graph", "ChatTooltune": "chat_model"}.get(name):
        require_extra("agent", "langgraph")
        return getattr(importlib.import_module(f"tooltune.agent.{module}"), name)
    raise AttributeError(f"module 'tooltune' has no attribute {name!r}")
