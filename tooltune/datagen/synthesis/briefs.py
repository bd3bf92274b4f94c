"""A plan in the few lines from which the teacher writes a message."""

from collections.abc import Iterator
from typing import Any

from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.plan import Exchange, Move, Wish
from tooltune.datagen.synthesis.prompts import purpose
from tooltune.datagen.synthesis.text import as_text, spoken, to_repeat
from tooltune.datagen.synthesis.toolbox import Action, Toolbox
from tooltune.trace import Call

# Of a result, in characters.
_SHOWN = 600


def for_user(exchange: Exchange) -> str:
    if exchange.move in (Move.OFF_TOPIC, Move.CHAT):
        return exchange.wishes[0].goal
    if exchange.move in (Move.SUPPLY, Move.CORRECT):
        return "\n".join(_detail_lines(exchange.wishes[0]))
    lines = []
    for number, wish in enumerate(exchange.wishes):
        if not wish.is_implied:
            lines.append(f"{'Then ask' if number else 'Ask'} to: {wish.goal}")
            lines += [f"for: {how} {spoken(name).removesuffix(' id')}" for name, how in wish.referred.items()]
        lines += _detail_lines(wish)
    if exchange.missing:
        lines.append(f"(Do not give the {exchange.missing.label}.)")
    return "\n".join(lines)


def _detail_lines(wish: Wish) -> Iterator[str]:
    for argument in dict.fromkeys(detail.argument for detail in wish.details):
        values = [_written(detail.words) for detail in wish.details if detail.argument == argument]
        yield f"{argument.label}: {' and '.join(values)}"


def _written(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_written, value))
    if isinstance(value, dict):
        return ", ".join(f"{spoken(key)} {_written(inner)}" for key, inner in value.items())
    return f'"{value}"' if " " in as_text(value) else as_text(value)


def arguments_text(call: Call) -> str:
    return ", ".join(f"{spoken(name)}: {_written(value)}" for name, value in call.arguments.items())


def for_answer(actions: list[Action], toolbox: Toolbox) -> str:
    lines = []
    for action in actions:
        what = f"{purpose(toolbox.tools[action.call.name])} ({arguments_text(action.call)})"
        lines.append(f"{'Tried' if action.failed else 'Done'}: {what}")
        lines.append(f"Result: {_on_one_line(action.result)[:_SHOWN]}")
    if news := [value for action in actions if not action.failed for value in to_repeat(action.result)]:
        lines.append(f"Mention: {', '.join(news)}")
    return "\n".join(lines)


def _on_one_line(result: str) -> str:
    return " ".join(result.split()).replace("{ ", "{").replace(" }", "}").replace("[ ", "[").replace(" ]", "]")


def for_question(wish: Wish, missing: Argument) -> str:
    choices = f" ({', '.join(map(_written, missing.choices))})" if 1 < len(missing.choices) <= 5 else ""
    return f"Task: {wish.goal}\nMissing: {missing.label}{choices}"
