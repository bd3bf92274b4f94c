"""The tools that text can call, each with the few-shot prompt that proposes its calls."""

import ast
import datetime
import inspect
import operator
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from tooltune.config import ToolformerConfig
from tooltune.errors import UsageError, require_extra
from tooltune.toolformer.texts import read_texts
from tooltune.utils.usercode import import_file

MAX_EXPRESSION = 200
MAX_RESULT = 200
TIMEOUT_SECONDS = 10.0
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_THRESHOLDS = ("tau_s", "tau_f", "k", "m")


@dataclass(frozen=True)
class TextTool:
    """The thresholds keep the paper's names.

    Calls are sampled at the `k` likeliest places whose chance is above `tau_s`, `m` times at each. A call is kept if it
    lowers the loss by `tau_f`.
    """

    name: str
    function: Callable[[str], object]
    prompt: str
    tau_s: float = 0.05
    tau_f: float = 1.0
    k: int = 5
    m: int = 5

    @property
    def needs_date(self) -> bool:
        """Whether the result depends on the day when the text was written."""
        return self.function is calendar

    def run(self, argument: str, date: str | None = None) -> str | None:
        """The result on one line, or None if the tool fails, hangs or has nothing to say."""
        results: list[object] = []

        def call() -> None:
            try:
                results.append(calendar(argument, date) if self.needs_date else self.function(argument))
            except Exception:  # One candidate is lost, not the run.
                results.append(None)

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(TIMEOUT_SECONDS)
        if not results or results[0] is None:
            return None
        one_line = " ".join(str(results[0]).split())
        return one_line[:MAX_RESULT] or None


def _value(node: ast.expr) -> Fraction:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_value(node.left), _value(node.right))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    raise ValueError("not arithmetic")


def calculator(expression: str) -> str:
    """The four operations, rounded to two places. With no powers, the length limit bounds the time as well."""
    text = re.sub(r"(?<=\d),(?=\d{3})|\$", "", expression).translate(str.maketrans("x×÷", "**/")).strip()
    if len(text) > MAX_EXPRESSION or not re.fullmatch(r"[\d\s.+\-*/()]+", text):
        raise ValueError("not arithmetic")
    tree = ast.parse(text, mode="eval").body
    if not isinstance(tree, ast.BinOp):
        raise ValueError("nothing to calculate")
    result = round(_value(tree), 2)
    return str(result) if result.denominator == 1 else str(float(result))


def calendar(argument: str, date: str | None = None) -> str:
    """Says what day it is: `date`, or else today."""
    if argument.strip():
        raise ValueError("the calendar takes no input")
    day = datetime.date.fromisoformat(date[:10]) if date else datetime.date.today()
    return f"Today is {day:%A, %B} {day.day}, {day.year}."


def search_in(corpus: str | None) -> Callable[[str], str | None]:
    """A BM25 search over the passages of this file."""
    if corpus is None:
        raise UsageError("The search tool needs passages to search. Pass toolformer.corpus=FILE.")
    require_extra("search", "bm25s")
    import bm25s

    passages = [text.text for text in read_texts(corpus)[0]]
    index = bm25s.BM25()
    index.index(bm25s.tokenize(passages, show_progress=False), show_progress=False)

    def search(query: str) -> str | None:
        (terms,) = bm25s.tokenize([query], return_ids=False, show_progress=False)
        scores = index.get_scores(terms)
        if scores.max() <= 0:
            return None
        # A result is short, so it is the passage's sentence with most of the query's words.
        sentences = re.split(r"(?<=[.!?])\s+", passages[int(scores.argmax())])
        return max(sentences, key=lambda sentence: sum(term in sentence.lower() for term in terms))

    return search


def _prompt(name: str) -> str:
    return (Path(__file__).parent / "data" / f"{name}.txt").read_text(encoding="utf-8").strip()


def _users_tool(spec: str) -> TextTool:
    file, _, name = spec.rpartition(":")
    if not file:
        raise UsageError(f"{spec} is not a tool. Use calculator, calendar, search, or FILE.py:FUNCTION.")
    function = getattr(import_file(file), name, None)
    if not callable(function):
        raise UsageError(f"{file} has no function {name}. Correct toolformer.tools.")
    prompt = inspect.getdoc(function) or ""
    if not all(mark in prompt for mark in ("Input:", "Output:", f"[{name}(")):
        raise UsageError(
            f"The docstring of {name} is its few-shot prompt. "
            f"Give it Input: and Output: lines, with calls written [{name}(…)]."
        )
    thresholds = {key: getattr(function, key) for key in _THRESHOLDS if hasattr(function, key)}
    return TextTool(name, function, prompt, **thresholds)


def load_tools(config: ToolformerConfig) -> list[TextTool]:
    """The tools that the settings name. A threshold that is set there overrides each tool's own."""
    built_in: dict[str, Callable[[], TextTool]] = {
        "calculator": lambda: TextTool(
            "Calculator", calculator, _prompt("calculator"), tau_s=0.0, tau_f=0.5, k=20, m=10
        ),
        "calendar": lambda: TextTool("Calendar", calendar, _prompt("calendar")),
        "search": lambda: TextTool("Search", search_in(config.corpus), _prompt("search")),
    }
    given = {key: getattr(config, key) for key in _THRESHOLDS if getattr(config, key) is not None}
    tools = [replace(built_in[spec]() if spec in built_in else _users_tool(spec), **given) for spec in config.tools]
    if len({tool.name for tool in tools}) < len(tools):
        raise UsageError("Two of toolformer.tools have the same name. Rename one.")
    return tools
