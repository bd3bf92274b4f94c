"""Seeded augmentation: no-call examples, distractor tools, shuffled tools and function masking."""

import re
import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from tooltune.config import Augment
from tooltune.data_prep.ledger import Draft, Ledger
from tooltune.trace import Call, Json, Tool, Trace, Turn
from tooltune.utils.files import dumps
from tooltune.utils.similarity import name_words, words

_COMMON = {"get", "find", "fetch", "search", "list", "the", "for", "and", "from", "with", "given", "api", "calculate"}
_REFUSAL = Turn("assistant", thought="None of the tools does what is asked.")
_QUERIES_DRAWN = 8
# With any of these, a parameter's name also stands somewhere other than in `properties` and `required`.
_NAMES_ELSEWHERE = {
    *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "examples"),
    *("dependentRequired", "dependentSchemas", "dependencies", "propertyNames"),
}
_POINTS_AT_PARAMETERS = re.compile(r'"\$ref": "#(/properties/|")')


def augment(drafts: Sequence[Draft], options: Augment, seed: int, ledger: Ledger) -> Iterator[Draft]:
    """Each draft, varied as the options ask, followed by the copies made of it."""
    pool = list({tool.name: tool for draft in drafts for tool in draft.trace.tools}.values())
    # By source, or a query's style would give away that it does not belong to the tools.
    asked: dict[int, list[Trace]] = defaultdict(list)
    for draft in filter(lambda draft: _opens_with_call(draft.trace), drafts):
        asked[draft.source].append(draft.trace)
    for number, draft in enumerate(drafts):
        rng = Random(f"{seed}:{number}")
        unfit = _strangers(draft.trace, pool, options.distractors + 1, rng)
        variants = [draft]
        if rng.random() < options.no_call and (declined := _declined(draft.trace, unfit[-1:])):
            ledger.added["no_call"] += 1
            variants.append(Draft(declined, {}))
        offered = (*draft.trace.tools, *unfit[: options.distractors])
        for variant in variants:
            _vary(variant, unfit[: options.distractors], options, rng)
            yield variant
        if rng.random() < options.off_topic and (query := _off_topic_query(offered, asked[draft.source], rng)):
            ledger.added["off_topic"] += 1
            # Over the tools as they now stand, so that training shares their tokens with the original.
            turns = (*draft.trace.system, Turn("user", query), _REFUSAL)
            yield Draft(Trace(f"{draft.trace.id}+off_topic", draft.trace.tools, turns), {})


def _vary(draft: Draft, distractors: list[Tool], options: Augment, rng: Random) -> None:
    tools = list(draft.trace.tools)
    for tool in distractors:
        if tool not in tools:
            tools.insert(rng.randint(0, len(tools)), tool)
            draft.note("distractors_added")
    if options.shuffle_tools and len(tools) > 1:
        rng.shuffle(tools)
        draft.note("tools_shuffled")
    draft.trace = draft.trace.with_tools(tuple(tools))
    if rng.random() < options.mask and tools:
        draft.keep_only_chosen()
        draft.trace = mask(draft.trace, rng)
        draft.note("names_masked")


def _topic(tool: Tool) -> set[str]:
    said = name_words(tool.name) + words(tool.description)
    return {word.rstrip("s") for word in said if len(word) > 2 and word not in _COMMON}


def _alike(tool: Tool, other: Tool) -> bool:
    """A look-alike of the right tool might fit too, which would make the label wrong."""
    one = _topic(tool)
    two = _topic(other)
    return tool.name == other.name or len(one & two) > 0.5 * min(len(one), len(two))


def _strangers(trace: Trace, pool: list[Tool], count: int, rng: Random) -> list[Tool]:
    drawn = rng.sample(pool, min(len(pool), count + 8))
    return [tool for tool in drawn if not any(_alike(tool, offered) for offered in trace.tools)][:count]


def _first_step(trace: Trace) -> int:
    return next(index for index, turn in enumerate(trace.turns) if turn.role == "assistant")


def _opens_with_call(trace: Trace) -> bool:
    step = trace.turns[_first_step(trace)]
    return bool(step.calls) and step.is_target


def _unfit(tools: Sequence[Tool], trace: Trace) -> list[Tool]:
    called = {call.name for turn in trace.turns for call in turn.calls}
    right = [tool for tool in trace.tools if tool.name in called]
    return [tool for tool in tools if not any(_alike(tool, each) for each in right)]


def _declined(trace: Trace, spare: list[Tool]) -> Trace | None:
    if not _opens_with_call(trace):
        return None
    tools = _unfit(trace.tools, trace) or spare
    turns = (*trace.turns[: _first_step(trace)], _REFUSAL)
    return Trace(f"{trace.id}+no_call", tuple(tools), turns, synthetic=trace.synthetic)


def _off_topic_query(tools: Sequence[Tool], asked: Sequence[Trace], rng: Random) -> str | None:
    """Of a few queries that need other tools, the closest in wording: a plain mismatch teaches little."""
    drawn = rng.sample(asked, min(len(asked), _QUERIES_DRAWN))
    queries = [trace.query for trace in drawn if tools and len(_unfit(tools, trace)) == len(tools)]
    topic = set().union(*map(_topic, tools))

    def closeness(query: str) -> float:
        said = {word.rstrip("s") for word in words(query)}
        return len(said & topic) / (1 + len(said))

    return max(queries, key=closeness, default=None)


def mask(trace: Trace, rng: Random) -> Trace:
    """Function masking: random names, so that a model must read the descriptions. What has none keeps its name."""
    taken = {tool.name for tool in trace.tools}

    def fresh() -> str:
        while (name := "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 7)))) in taken:
            pass
        taken.add(name)
        return name

    names = {tool.name: fresh() for tool in trace.tools if tool.description}
    keys = {tool.name: {key: fresh() for key in _maskable(tool)} for tool in trace.tools}
    tools = tuple(_masked_tool(tool, names.get(tool.name, tool.name), keys[tool.name]) for tool in trace.tools)
    turns = tuple(_masked_turn(turn, names, keys) for turn in trace.turns)
    return Trace(trace.id, tools, turns, synthetic=trace.synthetic)


def _maskable(tool: Tool) -> list[str]:
    if tool.schema.keys() & _NAMES_ELSEWHERE or _POINTS_AT_PARAMETERS.search(dumps(tool.schema)):
        return []
    listed = tool.schema.get("properties", {})
    return [key for key, spec in tool.parameters["properties"].items() if spec.get("description") and key in listed]


def _masked_tool(tool: Tool, name: str, keys: dict[str, str]) -> Tool:
    def masked(schema: Json) -> Json:
        schema = dict(schema) if name == tool.name else _untitled(schema)
        if "properties" in schema:
            listed = {key: _untitled(spec) if key in keys else spec for key, spec in schema["properties"].items()}
            schema["properties"] = {keys.get(key, key): spec for key, spec in listed.items()}
        if "required" in schema:
            schema["required"] = [keys.get(key, key) for key in schema["required"]]
        return schema

    written = None if tool.written is None else masked(tool.written)
    return Tool(name, tool.description, masked(tool.parameters), written)


def _untitled(schema: Json) -> Json:
    """pydantic's titles repeat the names that are being hidden."""
    return {key: value for key, value in schema.items() if key != "title"}


def _masked_turn(turn: Turn, names: dict[str, str], keys: dict[str, dict[str, str]]) -> Turn:
    calls = []
    thought = turn.thought
    for call in turn.calls:
        name = names.get(call.name, call.name)
        renamed = keys.get(call.name, {})
        calls.append(Call(name, {renamed.get(key, key): value for key, value in call.arguments.items()}))
        thought = re.sub(rf"(?<!\w){re.escape(call.name)}(?!\w)", name.replace("\\", r"\\"), thought)
    return replace(turn, calls=tuple(calls), thought=thought)
