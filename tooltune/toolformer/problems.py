"""Word problems as a benchmark."""

import re
from pathlib import Path
from typing import Any

from tooltune.data_prep.containers import entries
from tooltune.envs.items import Benchmark, Item, fixed_sample
from tooltune.envs.verdicts import Verdict
from tooltune.errors import UsageError
from tooltune.toolformer.wire import Wire
from tooltune.trace import Reply, Turn

SAMPLE = Path(__file__).parent / "data" / "problems.txt"
# Enough for a short equation and its result.
ANSWER_TOKENS = 20

_NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"
_EQUATION = re.compile(rf"{_NUMBER}(?:[\s)]*[-+*/x×÷][\s($]*{_NUMBER})+[\s)]*=[\s$]*({_NUMBER})")


def answer_in(text: str) -> float | None:
    """The first number, or the one after `=` if that number starts an equation."""
    if not (first := re.search(_NUMBER, text)):
        return None
    equation = _EQUATION.match(text, first.start())
    return float((equation[1] if equation else first[0]).replace(",", ""))


def _item(number: int, row: Any) -> Item:
    fields = {key.lower(): value for key, value in row.items()}
    problem = " ".join(filter(None, [fields.get("body"), fields["question"]])).strip()
    turn = Turn("user", f"{problem} The answer is")
    return Item(f"{number}:{fields.get('id', '')}".rstrip(":"), "word_problems", (), (turn,), [float(fields["answer"])])


def benchmark(name: str | Path, limit: int | None, wire: Wire) -> Benchmark:
    """At most `limit` of a file's problems, each right if the number that the model writes is the answer."""
    path = Path(name).expanduser()
    items: list[Item] = []
    if not path.is_file():
        raise UsageError(f"{name} is not a file. Correct toolformer.problems.")
    for position, row, _ in entries(path, lambda row: isinstance(row, dict) and "question" in map(str.lower, row)):
        try:
            items.append(_item(len(items), row))
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{name}, {position} is not a problem. Each needs a question and a number as its answer."
            ) from error
    if not items:
        raise UsageError(f"{name} holds no problems. Correct toolformer.problems.")

    def judge(item: Item, reply: Reply) -> Verdict:
        answer = answer_in(wire.outside_calls(reply.text))
        right = answer is not None and abs(answer - item.expected[0]) < 1e-6
        error = "format" if answer is None else "wrong number"
        measures = {"call_rate": float(bool(reply.calls))}
        return Verdict(item.id, item.category, right, right, None if right else error, measures)

    chosen = fixed_sample(items, limit)
    title = "built-in problems" if path == SAMPLE else path.stem
    return Benchmark(title, "test", chosen, judge, sampled=len(chosen) < len(items))
