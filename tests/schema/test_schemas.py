"""Schemas as pydantic, zod, OpenAPI and MCP write them: the checks, the repairs and the grammar."""

import enum
import json
from functools import cache
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, ConfigDict, Field, create_model

from tests import strategies, tiny
from tests.tiny import calls, trace, user
from tooltune.data_prep.pipeline import read_traces
from tooltune.formats import make_format
from tooltune.formats.grammar import Constraint, Rules
from tooltune.schema import make_tool, normalise_parameters, violation
from tooltune.trace import Tool


@cache
def _bytes_as_tokens():
    return LLTokenizer("byte")


def accepts(grammar, text):
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = _bytes_as_tokens().tokenize_str(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def guided(schema, arguments):
    """Whether the grammar lets a model write this call, with its keys in this order."""
    grammar = make_format("json").grammar([make_tool("f", "", schema)], Constraint(), lambda text: None)
    return accepts(grammar, json.dumps([{"name": "f", "arguments": arguments}], ensure_ascii=False))


@pytest.fixture
def checked(tmp_path):
    """Reads one call beside a sound trace. Gives the trace that is kept, if any, and the report."""

    def run(schema, arguments):
        row = trace([Tool("f", "Does it.", schema)], user("Go"), calls(("f", arguments)))
        traces, report = read_traces(tiny.write(tmp_path / "in.jsonl", [tiny.LESSONS[0], row]))
        return next(iter(traces[1:]), None), report

    return run


def holding(schema, required=True, **more):
    return {"type": "object", "properties": {"x": schema}, **({"required": ["x"]} if required else {}), **more}


class Glaze(enum.Enum):
    ASH = "ash"
    SALT = "salt"


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
_LEAVES = [
    (int, st.integers(-(2**53), 2**53)),
    (float, _FLOATS),
    (bool, st.booleans()),
    (str, strategies.text | st.sampled_from(["12", "true"])),
    (Any, st.sampled_from([None, 1, "2", [0.5], {"a": {}}])),
    (Glaze, st.sampled_from(["ash", "salt"])),
    (Literal["a", 1, None], st.sampled_from(["a", 1, None])),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], st.integers(-(2**53), 2**53)),
    (Annotated[int, Field(gt=0, le=100, multiple_of=5)], st.integers(1, 20).map(lambda n: 5 * n)),
    (Annotated[float, Field(ge=0, lt=1)], st.floats(0, 1, exclude_max=True).map(abs)),
    (Annotated[float, Field(multiple_of=0.01)], st.integers(1, 10**5).map(lambda cents: cents / 100)),
    (Annotated[str, Field(pattern=r"^\p{L}+$", max_length=4)], st.sampled_from(["Zoë", "港", "Łódź"])),
    (Tree, st.sampled_from([{"label": "a"}, {"children": [{"label": "1", "children": []}], "label": "a"}])),
]


@st.composite
def annotations(draw, depth=0):
    """A type, and a strategy for its valid values as JSON."""
    shapes = ["list", "dict", "tuple", "optional", "union", "tagged", "model"] if depth < 3 else []
    shape = draw(st.sampled_from(["leaf", "leaf", *shapes]))
    if shape == "leaf":
        return draw(st.sampled_from(_LEAVES))
    if shape == "model":
        return draw(models(depth + 1))
    if shape == "tagged":
        (cat, cats), (dog, dogs) = (draw(models(depth + 1, tag)) for tag in ("cat", "dog"))
        return Annotated[cat | dog, Field(discriminator="kind")], cats | dogs
    kind, values = draw(annotations(depth + 1))
    if shape == "list":
        return Annotated[list[kind], Field(max_length=draw(st.sampled_from([None, 2])))], st.lists(values, max_size=2)
    if shape == "dict":
        return dict[str, kind], st.dictionaries(st.sampled_from(["a", "label", 'ü"']), values, max_size=2)
    other, other_values = (None, st.none()) if shape == "optional" else draw(annotations(depth + 1))
    if shape == "tuple":
        return tuple[kind, other], st.tuples(values, other_values).map(list)
    return kind | other, values | other_values


@st.composite
def models(draw, depth=0, tag=None):
    names = st.sampled_from(["a", "b", "label", "type", "items", "properties", "required", "title"])
    drawn = draw(st.dictionaries(names, annotations(depth), min_size=1, max_size=3))
    optional = {name for name in drawn if draw(st.booleans())}
    fields = {
        name: (kind, Field(None if name in optional else ..., description="It.")) for name, (kind, _) in drawn.items()
    }
    values = {name: each for name, (_, each) in drawn.items() if name not in optional}
    if tag:
        fields["kind"] = (Literal[tag], ...)
        values["kind"] = st.just(tag)
    extra = draw(st.sampled_from(["ignore", "forbid", "allow"]))
    maybe = {name: drawn[name][1] for name in sorted(optional)} | (
        {"more": st.integers(0, 9)} if extra == "allow" else {}
    )
    model = create_model(f"M{draw(st.integers(0, 10**6))}", __config__=ConfigDict(extra=extra), **fields)
    return model, st.fixed_dictionaries(values, optional=maybe)


def test_valid_instances_of_random_pydantic_models_are_kept_unchanged_and_the_grammar_accepts_their_targets(checked):
    @strategies.seeded
    @given(st.data())
    def check(data):
        model, values = data.draw(models())
        schema = model.model_json_schema()
        arguments = data.draw(values)
        model.model_validate_json(json.dumps(arguments))
        found, report = checked(schema, arguments)
        assert not report["dropped"] and not report["repaired"]
        assert repr(found.turns[1].calls[0].arguments) == repr(arguments)
        assert json.dumps(found.tools[0].schema) == json.dumps(schema)
        for name in ("json", "hermes"):
            fmt = make_format(name)
            assert accepts(fmt.grammar(found.tools, Constraint(), lambda text: None), fmt.example(found, 1).target)

    check()


ONE_OF = {"properties": {"id": {"type": "string"}, "mail": {"type": "string"}}, "type": "object"}
ONE_OF |= {"oneOf": [{"required": ["id"]}, {"required": ["mail"]}]}
SHARED = {"type": "object", "properties": {"a": {"type": "integer"}, "x": {"$ref": "#/properties/a"}}}
EXTENDED = {"allOf": [{"$ref": "#/definitions/Base"}, holding({"type": "integer"})]}
EXTENDED |= {"definitions": {"Base": {"type": "object", "properties": {"id": {"type": "string"}}}}}
CONDITIONAL = holding({"type": "boolean"}, **{"if": holding({"const": True}), "then": {"properties": {"why": {}}}})


@pytest.mark.parametrize(
    ("schema", "right", "wrong", "reason"),
    [
        (
            holding({"type": "string", "pattern": r"^(?<y>\d{4})-\p{Lu}$"}),
            {"x": "2024-É"},
            {"x": "24"},
            "invalid_value",
        ),
        (holding({"type": "number", "multipleOf": 0.01}), {"x": 19.99}, {"x": 19.995}, "invalid_value"),
        (holding({"type": "number", "minimum": 0, "exclusiveMinimum": True}), {"x": 1e-09}, {"x": 0}, "invalid_value"),
        (holding({"type": "string", "enum": ["a"], "nullable": True}), {"x": None}, {"x": "b"}, "invalid_value"),
        (holding({"type": ["integer", "null"]}), {"x": None}, {"x": "many"}, "wrong_type"),
        (holding({"type": "array", "items": [{"type": "integer"}]}), {"x": [1, "b"]}, {"x": ["b"]}, "wrong_type"),
        (holding({"type": "array", "minItems": 2, "maxItems": 3}), {"x": [1, 2]}, {"x": [1]}, "invalid_value"),
        (
            holding({"anyOf": [holding({}), {"type": "null"}]}),
            {"x": {"x": 1}},
            {"x": {"x": 1, "y": 2}},
            "unknown_argument",
        ),
        (ONE_OF, {"mail": "a"}, {}, "missing_argument"),
        (SHARED, {"x": 1, "a": 2}, {"x": "b"}, "wrong_type"),
        (EXTENDED, {"x": 1, "id": "a"}, {"x": 1, "other": 1}, "unknown_argument"),
        (CONDITIONAL, {"x": True, "why": "so"}, {"x": True, "how": "so"}, "unknown_argument"),
        ({"x": {"type": "str | int"}}, {"x": 5}, {"x": []}, "wrong_type"),
        ({"x": {"type": "List[Union[int, None]]"}}, {"x": [1, None]}, {"x": ["b"]}, "wrong_type"),
        ({"x": {"type": "string[]"}}, {"x": ["a"]}, {"x": "a"}, "wrong_type"),
    ],
)
def test_the_checks_and_the_grammar_agree_on_each_way_to_write_a_schema(checked, schema, right, wrong, reason):
    assert repr(checked(schema, right)[0].turns[1].calls[0].arguments) == repr(right)
    assert checked(schema, wrong)[1]["dropped"] == {reason: 1}
    assert guided(schema, right) and not guided(schema, wrong)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda schema: holding({"$ref": "#/$defs/It"}, False, **{"$defs": {"It": schema}}),
        lambda schema: holding({"allOf": [{"$ref": "#/$defs/It"}]}, False, **{"$defs": {"It": schema}}),
        lambda schema: holding({"anyOf": [schema, {"type": "null"}]}, False),
    ],
    ids=["ref", "allOf", "anyOf"],
)
@pytest.mark.parametrize(
    ("kind", "value"), [("integer", "6"), ("integer", 2.0), ("integer", 0.5), ("string", 7), ("boolean", None)]
)
def test_repairs_are_the_same_as_inline_and_both_forms_of_the_schema_follow(checked, wrap, kind, value):
    inner = holding({"type": kind}, False)
    inline, inline_report = checked(holding(inner, False), {"x": {"x": value}})
    found, report = checked(wrap(inner), {"x": {"x": value}})
    assert repr(found.turns) == repr(inline.turns) and report["repaired"] == inline_report["repaired"] != {}
    (tool,) = found.tools
    assert tool.parameters == normalise_parameters(tool.written)
    assert guided(tool.written, found.turns[1].calls[0].arguments)


def test_null_for_an_optional_reference_widens_only_that_parameter(checked):
    listed = {name: {"$ref": "#/$defs/It"} for name in "xy"}
    found, _ = checked({"type": "object", "properties": listed, "$defs": {"It": {"type": "string"}}}, {"x": None})
    assert violation(found.tools[0].schema, {"x": None}) is None
    assert violation(found.tools[0].schema, {"y": None})[0] == "wrong_type"


@pytest.mark.parametrize(
    "schema",
    [
        holding({"type": "string", "pattern": "^(a|aa|a?a)+$"}),
        {"type": "object", "patternProperties": {"^(a|aa|a?a)+$": {}}, "additionalProperties": False},
    ],
)
def test_a_pattern_that_backtracks_without_end_gets_a_verdict(checked, schema):
    endless = "a" * 80 + "!"
    arguments = {"x": endless} if "properties" in schema else {endless: 1}
    assert checked(schema, arguments)[1]["dropped"] == {"slow_pattern": 1}


def test_a_keyword_that_the_grammar_cannot_compile_goes_unenforced_and_the_rest_holds():
    code = {"type": "string", "pattern": r"^(?!\.)[a-z.]+$", "maxLength": 3}
    assert guided(holding(code), {"x": ".a"}) and not guided(holding(code), {"x": "abcd"})
    size = {"type": "integer", "minimum": 0, "maximum": 2**64 - 1}
    assert guided(holding(size), {"x": 7}) and not guided(holding(size), {"x": -7})
    many = {"type": "object", "properties": {f"key{number}": code for number in range(30)}}
    assert guided(many, {"key3": "a"}) and not guided(many, {"key3": 1})


def test_the_normal_form_that_older_adapters_know_keeps_its_losses():
    assert make_tool("f", "", ONE_OF).parameters["oneOf"] == [{}, {}]
    assert make_tool("f", "", {"x": {"type": "str | int"}}).parameters["properties"] == {"x": {"type": "string"}}


def test_the_written_schema_survives_convert_masking_and_redaction(cli):
    key = "sk-" + "x9" * 15
    city = {"description": f"Such as {key}.", "title": "City", "type": "string"}
    written = {"required": ["city"], "properties": {"city": city}, "type": "object"}
    tiny.write(
        "in.jsonl", [trace([Tool("weather", "Tells it.", written)], user("Go"), calls(("weather", {"city": "a"})))]
    )
    cli("convert", "in.jsonl", "-o", "same.jsonl", "--keep-keys")
    assert json.dumps(tiny.read("same.jsonl")[0]["tools"][0]["function"]["parameters"]) == json.dumps(written)
    cli("convert", "in.jsonl", "-o", "masked.jsonl", "--mask", "1")
    (found,), _ = read_traces("masked.jsonl")
    assert list(found.tools[0].written) == list(written)
    assert "city" not in json.dumps(found.to_json()).lower() and key not in json.dumps(found.to_json())


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "add"}]},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "add"}}]}},
        {"type": "function", "name": "add"},
    ],
)
def test_only_the_allowed_tools_can_be_called(choice):
    tools = [tiny.tool("add"), tiny.tool("multiply")]
    grammar = make_format("json").grammar(tools, Constraint.for_choice(choice, tools, True), lambda text: None)
    replies = ['[{"name": "add", "arguments": {}}]', '[{"name": "multiply", "arguments": {}}]', "[]"]
    assert [accepts(grammar, reply) for reply in replies] == [True, False, False]
    with pytest.raises(ValueError, match="no such tool"):
        Constraint.for_choice(choice, tools[1:], True)


def test_a_whole_value_can_be_held_to_a_recursive_schema():
    rules = Rules()
    grammar = rules.lark(rules.value(Tree.model_json_schema()))
    assert accepts(grammar, '{"children": [{"label": "b"}], "label": "a"}')
    assert not accepts(grammar, '{"children": [{}], "label": "a"}')
