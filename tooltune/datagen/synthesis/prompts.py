"""The questions that are put to the teacher. Their instructions and examples are in prompts.yaml."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from tooltune.datagen.synthesis.arguments import Argument, holding
from tooltune.datagen.synthesis.teacher import Question
from tooltune.datagen.synthesis.text import spoken
from tooltune.trace import Call, Json, Tool, Turn
from tooltune.utils.files import dumps

PROMPTS: Json = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))

_ANY_OBJECT = {"type": "object", "additionalProperties": True}


def few_shot(system: str, examples: Iterable[Sequence[str]], asked: str) -> tuple[Turn, ...]:
    """All that varies comes last, so that a model computes the rest once."""
    shown = [turn for brief, reply in examples for turn in (Turn("user", brief), Turn("assistant", reply))]
    return (Turn("system", system), *shown, Turn("user", asked))


def for_job(job: str, asked: str) -> tuple[Turn, ...]:
    return few_shot(PROMPTS[job]["system"], PROMPTS[job].get("examples", ()), asked)


def purpose(tool: Tool) -> str:
    """The first sentence of its description."""
    first = re.split(r"(?<=[.!?])\s|\n", tool.description.strip())[0].rstrip(".")
    return first[:160] or spoken(tool.name).capitalize()


def listing(tools: Iterable[Tool]) -> str:
    return "\n".join(f"{tool.name}: {purpose(tool)}" for tool in tools)


def for_values(tool: Tool, argument: Argument, known: list[Any], system: Sequence[Turn], seed: int) -> Question:
    kind = argument.schema.get("type", "string")
    is_complex = kind in ("array", "object") or "pattern" in argument.schema
    such_as = f", such as {', '.join(map(dumps, known))}" if known else ""
    lines = [turn.content[:200] for turn in system]
    lines.append(f"A user wants to: {purpose(tool)}")
    lines.append(f"List examples of the {argument.label}{such_as}. {argument.description[:300]}".strip())
    if is_complex or kind != "string":
        lines.append(f"Form: {dumps(argument.schema)[:600] if is_complex else kind}")
    return Question(
        for_job("values", "\n".join(lines)), 160 if is_complex else 90, 0.9, seed, holding(argument.schema, 6)
    )


def for_goals(tool: Tool, seed: int) -> Question:
    return Question(for_job("goals", listing([tool])), 110, 0.9, seed, holding({"type": "string"}, 6))


def for_result(tool: Tool, call: Call, output_schema: Json | None, seed: int) -> Question:
    asked = f"{listing([tool])}\nArguments: {dumps(call.arguments)}"
    if output_schema and output_schema.get("properties"):
        return Question(
            for_job("result", f"{asked}\nSchema: {dumps(output_schema)}"), 200, 0.7, seed, holding(output_schema)
        )
    return Question(for_job("result", asked), 100, 0.7, seed, holding(_ANY_OBJECT))


def for_choice_of_tool(tools: Sequence[Tool], goal: str) -> Question:
    turns = few_shot(f"{PROMPTS['choice_of_tool']['system']}\n{listing(tools)}", (), goal)
    return Question(turns, 40, schema=holding({"enum": [tool.name for tool in tools]}))


def for_link(tool: Tool, argument: Argument, options: list[str]) -> Question:
    asked = f"{listing([tool])}\nArgument: {argument.name}. {argument.description}\nFields: {', '.join(options)}"
    return Question(for_job("link", asked), 40, schema=holding({"enum": [*options, "none"]}))


def for_near_misses(tools: Sequence[Tool], seed: int) -> Question:
    return Question(for_job("near_misses", listing(tools)), 300, 0.9, seed, holding({"type": "string"}, 16))


def for_verdict(tools: str, conversation: str) -> Question:
    turns = few_shot(f"{PROMPTS['judge']['system']}\nThe tools are:\n{tools}", (), conversation)
    return Question(turns, 16, schema=holding({"type": "boolean"}))
