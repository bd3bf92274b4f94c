"""BFCL's AST verdict, quirks included, and a strict verdict beside it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tooltune.envs.bfcl.source_text import from_java, from_javascript
from tooltune.envs.items import Item
from tooltune.envs.verdicts import Verdict, unusable
from tooltune.trace import Call, Json, Reply

# Among the accepted values, this one means that the argument may be left out.
OMITTED = ""

_NAMES: dict[type, str] = {
    int: "integer byte short long Bigint",
    float: "float double",
    bool: "boolean Boolean",
    list: "array tuple Array ArrayList Queue Stack",
    dict: "dict HashMap Hashtable",
}
_TYPES = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_IGNORED = str.maketrans("'", '"', " ,./-_*^")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def language_of(category: str) -> str:
    return {"simple_java": "Java", "simple_javascript": "JavaScript"}.get(category, "Python")


def _official_form(text: str) -> object:
    return text.translate(_IGNORED).lower()


def _strict_form(text: str) -> object:
    """The official form loses signs and decimal points, so the numbers are kept beside it."""
    return _official_form(text), [float(number) for number in _NUMBER.findall(_THOUSANDS.sub("", text))]


def _answer_type(accepted: Sequence[Any]) -> type | None:
    return next((type(option) for option in accepted if option != OMITTED), None)


def _items_typed(items: list[Any], kind: type, option: Any) -> bool:
    return not isinstance(option, list) or all(type(item) in (kind, _answer_type(option)) for item in items)


@dataclass(frozen=True)
class _Checker:
    """Each check gives the kind of error, or None."""

    language: str
    form: Callable[[str], object]

    def calls(self, item: Item, calls: Sequence[Call]) -> str | None:
        if len(calls) != len(item.expected):
            return "wrong number of calls" if calls else "no call"
        left = list(calls)
        for answer in item.expected:
            ((name, accepted),) = answer.items()
            named = [function for function in item.functions if function["name"] == name]
            chooses = "multiple" in item.category or "parallel" in item.category
            function = (named if chooses and named else item.functions)[0]
            # Greedy, as the official matching is: the first call that fits an answer is used up.
            errors = [self.call(call, function, accepted) for call in left]
            if None not in errors:
                return next((error for error in errors if error != "wrong tool"), "wrong tool")
            del left[errors.index(None)]
        return None

    def call(self, call: Call, function: Json, accepted: Json) -> str | None:
        if call.name != function["name"]:
            return "wrong tool"
        properties = function["parameters"]["properties"]
        needed = {key for key in accepted if OMITTED not in accepted[key]}
        needed.update(function["parameters"].get("required", ()))
        if needed - call.arguments.keys():
            return "missing argument"
        if call.arguments.keys() - (properties.keys() & accepted.keys()):
            return "unknown argument"
        errors = (self.argument(value, properties[key], accepted[key]) for key, value in call.arguments.items())
        return next(filter(None, errors), None)

    def argument(self, value: Any, spec: Json, accepted: list[Any]) -> str | None:
        kind = _TYPES.get(spec["type"], str)
        item_name = spec.get("items", {}).get("type") if kind is list else None
        item_kind = _TYPES.get(item_name, str) if item_name else None
        if self.language != "Python":
            if not isinstance(value, str):
                return "wrong type"
            value = (from_java if self.language == "Java" else from_javascript)(value, spec["type"], item_name)
        elif kind is float and type(value) is int:
            value = float(value)

        answer_type = _answer_type(accepted)
        typed = type(value) is kind
        odd_items = typed and item_kind and not any(_items_typed(value, item_kind, each) for each in accepted)
        if odd_items or type(value) not in (kind, answer_type):
            return "wrong type"
        # An answer of another type than the schema's stands for a variable, which must match to the letter.
        literal = not typed or answer_type not in (None, kind)
        matches = value in accepted if literal else any(self.same(value, option, item_kind) for option in accepted)
        if matches:
            return None
        return "wrong number" if any(_only_numbers_differ(value, option) for option in accepted) else "wrong value"

    def same(self, value: Any, option: Any, item_kind: type | None = None) -> bool:
        if isinstance(value, dict):
            return self.same_object(value, option)
        if not isinstance(value, list):
            return self.folded(value) == self.folded(option)
        if not isinstance(option, list | str | dict) or len(value) != len(option):
            return False
        if item_kind is dict:
            return all(map(self.same_object, value, option))
        return list(map(self.folded, value)) == list(map(self.folded, option))

    def same_object(self, value: Any, option: Any) -> bool:
        """An accepted object lists the accepted values of each key."""
        if not isinstance(value, dict) or not isinstance(option, dict) or value.keys() - option.keys():
            return False
        choices = {key: each if isinstance(each, list | str) else [each] for key, each in option.items()}
        return all(
            self.folded(value[key]) in map(self.folded, each) if key in value else OMITTED in each
            for key, each in choices.items()
        )

    def folded(self, value: Any) -> object:
        return self.form(value) if isinstance(value, str) else value


def _only_numbers_differ(value: Any, option: Any) -> bool:
    if isinstance(value, dict) and isinstance(option, dict):
        first = {key: each[0] for key, each in option.items() if key in value and isinstance(each, list) and each}
        value = sorted(value.items())
        option = sorted(first.items())
    one, two = (_official_form(_NUMBER.sub("#", str(each))) for each in (value, option))
    return one == two and "#" in str(one)


def _error(item: Item, calls: Sequence[Call], form: Callable[[str], object]) -> str | None:
    if item.category.endswith("irrelevance"):
        return "needless call" if calls else None
    if item.category == "live_relevance":
        return None if calls else "no call"
    try:
        return _Checker(language_of(item.category), form).calls(item, calls)
    except (OverflowError, ValueError):  # A number too large to convert.
        return "wrong number"


def judge(item: Item, reply: Reply) -> Verdict:
    """Officially, output that does not parse counts as no call, and so passes irrelevance. So do quoted arguments."""
    calls = reply.calls or ()
    official = _error(item, () if any(call.quoted for call in calls) else calls, _official_form)
    error = unusable(reply) or _error(item, calls, _official_form) or _error(item, calls, _strict_form)
    return Verdict(item.id, item.category, official is None and reply.status != "failed", error is None, error)
