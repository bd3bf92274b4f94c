"""Our verdicts beside those of BFCL's own code, unpacked from its wheel and run unmodified."""

import copy
import json
from collections import Counter
from random import Random

import pytest

from tests.official import eval_runner
from tooltune.envs import bfcl
from tooltune.envs.bfcl.checker import judge, language_of
from tooltune.trace import Call, Reply

FAIL_ON_THEIR_OWN_ANSWERS = {
    "simple_java_36",
    "simple_java_64",
    "simple_java_65",
    "live_simple_106-63-0",
    "live_simple_112-68-0",
    "live_multiple_862-181-3",
    "live_multiple_964-207-0",
}


class Handler:
    def decode_ast(self, calls, *_, **__):
        return [{name: arguments} for name, arguments in calls]  # None raises, as output that does not parse does.


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    with eval_runner(tmp_path_factory.mktemp("official")) as runner:
        pass

    def verdict(item, calls):
        entry, language = {"function": item.functions}, runner.Language(language_of(item.category).lower())
        if "relevance" in item.category:
            return runner._evaluate_single_relevance_entry(Handler(), item.id, calls, entry, "model", item.category)[
                "valid"
            ]
        return runner._evaluate_single_ast_entry(
            Handler(), item.id, calls, item.expected, entry, "model", item.category, language, None
        )["valid"]

    return verdict


def chosen(option, pick):
    """One value from an accepted answer, whose objects list options for each key."""
    if isinstance(option, dict):
        picked = {key: pick(each) if isinstance(each, list) and each else each for key, each in option.items()}
        return {key: value for key, value in picked.items() if value != ""}
    return [chosen(each, pick) for each in option] if isinstance(option, list) else option


def source(value, spec, java, top=True):
    kind, inner = spec.get("type"), spec.get("items", {})
    if isinstance(value, str):
        bare = top or (java and kind is not None and not spec.get("quoted")) or kind == "any"
        return value if bare else f'"{value}"'
    if isinstance(value, list):
        items = ", ".join(
            source(each, inner | {"quoted": kind == "ArrayList"} if inner else {}, java, False) for each in value
        )
        return (
            f"[{items}]"
            if not java
            else f"new T[]{{{items}}}"
            if kind == "Array"
            else f"new ArrayList<>({f'Arrays.asList({items})' if items else ''})"
        )
    if isinstance(value, dict):
        puts = " ".join(f'put("{key}", {source(each, {}, java, False)});' for key, each in value.items())
        return f"new HashMap<String, Object>() {{{{ {puts} }}}}" if java else json.dumps(value)
    return json.dumps(value) + {"long": "L", "float": "f" * java, "Bigint": "n"}.get(kind, "")


def answer(item, pick):
    if item.expected is None:
        return [(item.functions[0]["name"], {})] if item.category == "live_relevance" else []
    calls, language = [], language_of(item.category)
    for ((name, accepted),) in (each.items() for each in item.expected):
        schema = next(each["parameters"] for each in item.functions if each["name"] == name)
        arguments = {}
        for key, options in accepted.items():
            required = key in schema["required"]
            value = chosen(pick([each for each in options if each != "" or not required] or [""]), pick)
            if required or (value != "" and key in schema["properties"]):
                arguments[key] = (
                    value
                    if language == "Python"
                    else source(value, schema["properties"].get(key, {}), language == "Java")
                )
        calls.append((name, arguments))
    return calls


def deep(kind, change):
    def apply(value):
        if isinstance(value, dict) and kind is not dict:
            return {key: apply(each) for key, each in value.items()}
        if isinstance(value, list) and kind is not list:
            return list(map(apply, value))
        return change(value) if type(value) is kind else value

    return apply


VALUE_CHANGES = {
    "upper case": deep(str, str.upper),
    "punctuation": deep(str, lambda text: f" {text.replace(' ', '_')}."),
    "quoted": deep(str, lambda text: f"'{text}'"),
    "other quotes": deep(str, lambda text: text.replace('"', "'")),
    "clipped text": deep(str, lambda text: text[:-1]),
    "line break": deep(str, lambda text: text + "\n"),
    "no spaces": deep(str, lambda text: text.replace(", ", ",")),
    "int to float": deep(int, float),
    "float to int": deep(float, int),
    "other number": deep(int, lambda number: number * 10 + 1),
    "bool to int": deep(bool, int),
    "reversed list": deep(list, lambda items: items[::-1]),
    "longer list": deep(list, lambda items: items + items[:1]),
    "extra key": deep(dict, lambda members: members | {"extra": 1}),
    "lost key": deep(dict, lambda members: dict(list(members.items())[1:])),
    "to text": str,
    "wrapped": lambda value: [value],
    **{f"replaced by {each!r}": lambda _, each=each: each for each in (None, "", [], {}, True)},
}


def alterations(item, right, rng):
    name, arguments = (right or [(item.functions[0]["name"] if item.functions else "f", {"a": 1})])[0]
    yield from {
        "unparsed": None,
        "no call": [],
        "repeated call": [(name, arguments), *right],
        "lost call": right[1:],
        "reordered calls": right[::-1],
        "same call throughout": [(name, arguments)] * max(1, len(right)),
        "wrong name": [(name + "x", arguments), *right[1:]],
        "other tool": [((item.functions or [{"name": "f"}])[-1]["name"], arguments), *right[1:]],
        "extra argument": [(name, arguments | {"extra": 1}), *right[1:]],
        "lost argument": [(name, dict(list(arguments.items())[:-1])), *right[1:]],
        "other options": answer(item, rng.choice),
        "last options": answer(item, lambda options: options[-1]),
    }.items()
    for kind, change in VALUE_CHANGES.items():
        for key in arguments:
            yield kind, [(name, arguments | {key: change(arguments[key])}), *right[1:]]


def test_no_verdict_differs_on_any_item(official):
    items, rng, counts, differing, wrong = bfcl.load(None).everything(), Random(0), Counter(), [], set()
    assert len(items) == 3641
    for item in items:
        right = answer(item, lambda options: options[0])
        for kind, calls in [("right", right), *alterations(item, right, rng)]:
            ours = judge(item, Reply("", None if calls is None else tuple(Call(*each) for each in calls)))
            assert ours.valid >= ours.strict and (ours.error is None) == ours.strict
            try:
                theirs = official(item, copy.deepcopy(calls))
            except Exception:
                counts["crashed"] += 1
                continue
            counts[theirs] += 1
            if ours.valid != theirs:
                differing.append((item.id, kind, calls))
            if kind == "right" and not ours.strict:
                wrong.add(item.id)
    print(dict(counts), sorted(wrong))
    assert differing[:3] == []
    assert wrong <= FAIL_ON_THEIR_OWN_ANSWERS
    assert min(counts[True], counts[False]) > 30_000 and counts["crashed"] < 1000
