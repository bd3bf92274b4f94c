"""Names the folder of an evaluation after all that shapes its predictions.

So the same command goes on where it stopped, and another never mixes in. Users have folders under these names, so the
text that is hashed is a stored format. It is spelled out here, and does not follow the classes that it describes.
"""

from collections.abc import Sequence
from pathlib import Path

from tooltune.config import EndpointConfig, EvalConfig
from tooltune.envs.items import Benchmark, Item
from tooltune.envs.task_sets import TaskSet
from tooltune.inference.adapters import ModelSpec
from tooltune.store.keys import tools_text, trace_text, turns_text
from tooltune.store.records import ScoredModel
from tooltune.trace import Json, Trace
from tooltune.utils.files import digest, dumps, file_digest


def identify(spec: ModelSpec, endpoint: EndpointConfig) -> ScoredModel:
    """What tells this model from any other: its settings, and its weights' hashes or its address."""
    model = {key: getattr(spec.model, key) for key in ("name", "revision", "bits", "dtype", "trust_remote_code")}
    target = {"name": spec.target.name, "trigger": spec.target.trigger}
    if spec.target.tool_text != "written":  # Names were in use before this key, so its default stays out of them.
        target["tool_text"] = spec.target.tool_text
    if spec.model.thinking is not None:
        model["thinking"] = spec.model.thinking
    if endpoint.url:
        address: Json = {"url": endpoint.url, "model": endpoint.model, "tools": endpoint.native_tools}
        if endpoint.options:
            address["options"] = endpoint.options
        return ScoredModel(model=model, target=target, endpoint=address)
    folder = spec.adapter or Path(spec.model.name)
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("*config.json")])
    return ScoredModel(model=model, target=target, weights={file.name: file_digest(file) for file in files})


def evaluation_name(
    model: ScoredModel, config: EvalConfig, examples: Sequence[Trace], benchmark: Benchmark | TaskSet, edition: int
) -> str:
    """`edition` is that of the prompt templates."""
    shown = [trace_text(trace) for trace in examples]
    wording = [config.guided, config.shots, config.shots_by, config.max_new_tokens, shown]
    if config.prompt != "tooltune" and not benchmark.is_own:
        wording.append(config.prompt)
    if isinstance(benchmark, TaskSet):
        drawn = [config.attempts, config.temperature] if benchmark.is_own and config.attempts > 1 else None
        prefix = "tasks" if benchmark.is_own else f"multi-turn-{benchmark.split}"
        return f"{prefix}-{digest([model.to_json(), wording, benchmark.content, drawn, edition])[:8]}"
    hashed: list[object] = [model.to_json(), wording, [item_text(item) for item in benchmark.items]]
    # Later editions may show a schema as it was written, where that differs from its normal form.
    tools = [tool for item in benchmark.items for tool in item.tools]
    tools += [tool for trace in examples for tool in trace.tools]
    written = [tool.schema for tool in tools if dumps(tool.schema) != dumps(tool.parameters)]
    if edition > 1 and written:
        hashed.append(written)
    return f"{benchmark.split}-{digest(hashed)[:8]}"


def item_text(item: Item) -> str:
    """The text that stands for an item in the hash."""
    return (
        f"Item(id={item.id!r}, category={item.category!r}, "
        f"tools={tools_text(item.tools)}, turns={turns_text(item.turns)}, "
        f"expected={item.expected!r}, functions={item.functions!r})"
    )
