"""Arithmetic with `add` and `multiply`, where each call needs earlier results."""

import re
import zlib
from random import Random

from tooltune.trace import Call, Tool, Trace, Turn

_OPERANDS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
TOOLS = (Tool("add", "Add two integers.", _OPERANDS), Tool("multiply", "Multiply two integers.", _OPERANDS))
_QUESTIONS = ["What is {}?", "Calculate {}", "{}", "Work out {}."]


def _number(rng: Random) -> str:
    return str(rng.choice([rng.randint(2, 9), rng.randint(2, 9), rng.randint(10, 99), 10 * rng.randint(1, 20)]))


def expression(rng: Random, held_out: bool = False) -> str:
    """Two to five operations. A hash sets one expression in five aside, so training never sees those."""
    while True:
        operations = rng.randint(2, 5)
        parts = [_number(rng)]
        for _ in range(operations):
            parts += [rng.choice(["+", "x"]), _number(rng)]
        for place in range(1, len(parts), 2):
            if (
                parts[place] == "+"
                and "x" in parts[max(0, place - 2) : place + 3]
                and parts[place - 1].isdigit()
                and rng.random() < 0.4
            ):
                parts[place - 1] = f"({parts[place - 1]}"
                parts[place + 1] = f"{parts[place + 1]})"
        text = " ".join(parts)
        if (zlib.crc32(text.encode()) % 5 == 0) == held_out:
            return text


def solve(text: str, question: str = _QUESTIONS[0]) -> Trace:
    """Brackets first, then products, then sums, each from the left. The thought restates what is left."""
    turns = [Turn("user", question.format(text))]
    while not text.isdigit():
        patterns = (r"\((\d+) (\+) (\d+)\)", r"(\d+) (x) (\d+)", r"(\d+) (\+) (\d+)")
        match = next(found for pattern in patterns if (found := re.search(pattern, text)))
        a = int(match[1])
        b = int(match[3])
        adding = match[2] == "+"
        result = str(a + b if adding else a * b)
        call = Call("add" if adding else "multiply", {"a": a, "b": b})
        turns += [Turn("assistant", calls=(call,), thought=f"{text}, next {match[0]}"), Turn("tool", result)]
        text = text[: match.start()] + result + text[match.end() :]
    return Trace("", TOOLS, (*turns, Turn("assistant", text, thought=f"{text}, done")))


def calculation(rng: Random) -> Trace:
    return solve(expression(rng), rng.choice(_QUESTIONS))
