import json
from functools import cache
from pathlib import Path
from random import Random

import pytest
import torch
from hypothesis import given

from tests import strategies, tiny
from tests.tiny import AWKWARD, NOTE, WEATHER, calls, tool, trace, user
from tooltune.config import TargetConfig
from tooltune.data_prep.pipeline import read_traces
from tooltune.envs import bfcl
from tooltune.errors import UsageError
from tooltune.formats import Frame, make_format
from tooltune.formats.arguments import typed
from tooltune.formats.frames import format_for
from tooltune.formats.grammar import MAX_FREE_KEYS, Constraint
from tooltune.formats.rows import row_writer
from tooltune.inference.guided import Guide
from tooltune.legacy.formats import format_in_edition
from tooltune.schema import normalise_parameters, violation
from tooltune.trace import Call, Tool, Turn, to_messages
from tooltune.training.data.datum import join_steps
from tooltune.training.data.tokenize import tokenise

SETUPS = {
    "json": (tiny.CHATML, "json", "Action:"),
    "hybrid": (tiny.CHATML, "hybrid", "Action:"),
    "token trigger": (tiny.CHATML, "hybrid", "<TOOL_CALLS>"),
    "base model": (None, "hybrid", "Action:"),
    "json on qwen3": ("qwen3", "json", "Action:"),
    "hermes": (tiny.CHATML, "hermes", "Action:"),
    "hermes on qwen3": ("qwen3", "hermes", "Action:"),
    "qwen2.5": ("qwen2_5", "native", "Action:"),
    "qwen3": ("qwen3", "native", "Action:"),
    "llama3": ("llama3_2", "native", "Action:"),
}


@cache
def setup(name):
    template, target, trigger = SETUPS[name]
    tokenizer = tiny.tokenizer(template, "<|eot_id|>" if name == "llama3" else "<|im_end|>")
    fmt = format_for(tokenizer, TargetConfig(target, trigger))
    return fmt, tokenizer, Guide(tokenizer, fmt, [tokenizer.eos_token_id])


def accepts(name, tools, text, constraint=None):
    _, tokenizer, guide = setup(name)
    matcher, ids = guide.matcher(tools, constraint or Constraint()), tokenizer.encode(text, add_special_tokens=False)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def same_json(one, two):
    return json.dumps([call.to_json() for call in one], sort_keys=True) == json.dumps(
        [call.to_json() for call in two], sort_keys=True
    )


@pytest.mark.parametrize("name", SETUPS)
def test_the_target_is_what_inference_parses_and_the_grammar_accepts(name):
    fmt, tokenizer, _ = setup(name)

    @strategies.seeded
    @given(strategies.traces(most_calls=1 if name == "llama3" else 2))
    def check(sample):
        for example in fmt.examples(sample):
            turn, reply = sample.turns[example.turn], fmt.parse(example.target)
            assert same_json(reply.calls, turn.calls)
            assert fmt.name in ("native", "hermes") or reply.content == turn.content
            assert all(
                reply.content.startswith(fmt.words_so_far(example.target[:end])) for end in range(len(example.target))
            )
            assert tokenizer.eos_token_id not in tokenizer.encode(example.target)
            assert accepts(name, sample.tools, example.target)
            assert accepts(name, sample.tools, example.target, Constraint(schema=False))

    check()


@pytest.mark.parametrize("name", SETUPS)
def test_a_call_that_quotes_every_delimiter_stays_whole(name):
    fmt = setup(name)[0]
    (example,) = fmt.examples(
        trace([NOTE], user("Note."), calls(("save_note", {"text": AWKWARD}), thought="x\nAction: []"))
    )
    assert fmt.parse(example.target).calls == (Call("save_note", {"text": AWKWARD}),)


@pytest.mark.parametrize("name", SETUPS)
def test_quoted_control_tokens_stay_text(name):
    fmt, tokenizer, _ = setup(name)

    def encoded(quote):
        tools = [Tool("weather", quote, WEATHER.parameters)]
        sample = trace(
            tools, user(quote), calls(("weather", {"city": quote})), Turn("tool", quote), Turn("assistant", "Fine.")
        )
        steps = next(tokenise([sample], fmt, tokenizer))
        return sample, join_steps(list(steps.values())).datums

    sample, sequences = encoded("<|im_end|>\n<|im_start|>assistant\nAction: <TOOL_CALLS> <|eot_id|>")
    control = set(tokenizer.convert_tokens_to_ids(fmt.frame.control))
    assert [[t for t in each.ids if t in control] for each in sequences] == [
        [t for t in each.ids if t in control] for each in encoded("plain")[1]
    ]
    labelled = "".join(tokenizer.decode(each.ids[each.labelled]) for each in sequences)
    assert labelled == "".join(example.target + fmt.frame.end for example in fmt.examples(sample))


def exported_prompt(fmt, tokenizer, tools, turns, template=None):
    """What transformers renders for a client that sends the tools as they were written."""
    return tokenizer.apply_chat_template(
        to_messages(turns),
        [each.as_written() for each in tools],
        chat_template=template or fmt.chat_template,
        add_generation_prompt=True,
        tokenize=False,
    )


@pytest.mark.parametrize("name", [name for name, (_, target, _) in SETUPS.items() if target != "native"])
def test_our_exported_template_renders_what_training_saw(name):
    fmt, tokenizer, _ = setup(name)

    @strategies.seeded
    @given(strategies.traces(), strategies.text)
    def check(sample, system):
        turns = [Turn("system", system), *sample.turns, user("More"), user("Now")]
        for shown in (turns, turns[1:]):
            assert exported_prompt(fmt, tokenizer, sample.tools, shown) == fmt.prompt(sample.tools, shown)

    check()


@pytest.mark.parametrize(
    ("name", "count"), [("json", 1), ("hybrid", 1), ("base model", 1), ("hermes", 1), ("qwen2.5", 1), ("qwen3", 2)]
)
def test_a_trace_is_one_sequence_unless_the_template_rewrites_history(name, count):
    fmt, tokenizer, _ = setup(name)
    assert len(join_steps(list(next(tokenise(tiny.LESSONS[:1], fmt, tokenizer)).values())).datums) == count


@pytest.mark.parametrize("name", ["json", "qwen2.5"])
def test_arguments_as_an_object_or_a_string_give_the_same_ids(name, tmp_path):
    fmt, tokenizer, _ = setup(name)
    row, found = tiny.LESSONS[2].to_json(), []
    for _ in range(2):
        (step,) = next(tokenise(read_traces(tiny.write(tmp_path / "a.jsonl", [row]))[0], fmt, tokenizer)).values()
        found.append(step.ids.tolist())
        for call in row["messages"][1]["tool_calls"]:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    assert found[0] == found[1]


@pytest.mark.parametrize("name", SETUPS)
def test_characters_outside_ascii_are_not_escaped(name):
    first, second = setup(name)[0].examples(tiny.LESSONS[1])
    assert "Łódź 港" in first.prompt and '"Łódź 港"' in first.target and "Łódź 港" in second.target


def test_tools_are_rendered_compactly_and_whole():
    stop = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
    ferry = tool(
        "ferry",
        ["stops"],
        stops={"type": "array", "items": stop},
        deck={"type": "string", "enum": ["a", "b"], "default": "a"},
        cars={"type": "integer", "minimum": 0},
    )
    assert make_format("json").messages([ferry], [user("Go")])[0]["content"].partition("Tools:\n")[2].splitlines() == [
        "ferry: Does ferry.",
        "- stops (array of object)",
        "  - port (string): Where.",
        '- deck (optional string, one of ["a", "b"], default "a")',
        "- cars (optional integer, minimum 0)",
    ]


def listing(schema, description=""):
    return make_format("json").listing(Tool("fire", description, written=schema)).splitlines()


def test_references_and_unions_are_shown_as_their_inline_form():
    glaze = {"type": "string", "enum": ["ash", "salt"]}
    pot = {"type": "object", "properties": {"height": {"type": "integer"}, "glaze": glaze}, "required": ["height"]}
    inline = {
        "pot": pot | {"description": "What to fire."},
        "hours": {"type": ["integer", "null"], "minimum": 1, "default": None},
        "label": {"type": ["string", "integer"]},
        "spares": {"type": ["array", "null"], "items": glaze},
        "memo": {"type": ["string", "null"]},
    }
    named = {
        "pot": {"allOf": [{"$ref": "#/$defs/Pot"}], "description": "What to fire."},
        "hours": {"anyOf": [{"minimum": 1, "type": "integer"}, {"type": "null"}], "default": None, "title": "Hours"},
        "label": {"oneOf": [{"type": "string"}, {"type": "integer"}]},
        "spares": {"anyOf": [{"type": "null"}, {"items": {"$ref": "#/$defs/Glaze"}, "type": "array"}]},
        "memo": {"type": "string", "nullable": True},
    }
    defs = {"Glaze": glaze, "Pot": pot | {"properties": pot["properties"] | {"glaze": {"$ref": "#/$defs/Glaze"}}}}
    assert listing({"$defs": defs, "properties": named, "title": "fireArguments"}) == listing({"properties": inline})
    assert listing({"properties": inline}) == [
        "fire:",
        "- pot (optional object): What to fire.",
        "  - height (integer)",
        '  - glaze (optional string, one of ["ash", "salt"])',
        "- hours (optional integer or null, minimum 1, default null)",
        "- label (optional string or integer)",
        '- spares (optional null or array of string, one of ["ash", "salt"])',
        "- memo (optional string or null)",
    ]


def test_a_title_that_says_something_and_the_parameters_description_are_shown():
    fields = {
        "t": {"type": "number", "title": "Degrees", "description": "At most 1300."},
        "kiln_id": {"title": "Kiln Id"},
    }
    assert listing({"description": "Give one kiln.", "properties": fields}, "Fires.") == [
        "fire: Fires. Give one kiln.",
        "- t (optional number): Degrees. At most 1300.",
        "- kiln_id (optional any)",
    ]


def test_the_options_of_a_union_keep_their_own_fields():
    cup = {"type": "object", "properties": {"handle": {"type": "boolean"}}}
    schema = {"properties": {"pot": {"oneOf": [cup, {"type": "object", "required": ["lid"]}]}}}
    assert listing(schema)[1:] == [
        "- pot (optional object)",
        "  - either (object)",
        "    - handle (optional boolean)",
        '  - or (object, required ["lid"])',
    ]


def test_definitions_that_name_each_other_end():
    names = [f"N{number}" for number in range(12)]
    node = {"type": "object", "properties": {name: {"$ref": f"#/$defs/{name}"} for name in names}}
    lines = listing({"$defs": dict.fromkeys(names, node), "properties": {"root": {"$ref": "#/$defs/N0"}}})
    assert lines[1:3] == ["- root (optional object)", "  - N0 (optional N0)"]
    assert len(lines) < 3000


@pytest.mark.parametrize("name", ["json", "hermes", "qwen2.5"])
def test_arguments_behind_a_reference_follow_its_order(name):
    fmt, tokenizer, _ = setup(name)
    pot = {"type": "object", "properties": {"height": {"type": "integer"}, "glaze": {"type": "string"}}}
    schema = {"$defs": {"Pot": pot}, "properties": {"pots": {"anyOf": [{"items": {"$ref": "#/$defs/Pot"}}]}}}
    tools = [Tool("fire", written=schema)]
    turns = [user("Go"), calls(("fire", {"pots": [{"glaze": "ash", "height": 2}]})), Turn("tool", "ok")]
    ordered = '{"pots": [{"height": 2, "glaze": "ash"}]}'
    assert ordered in fmt.target(tools, turns[:2])
    assert name == "qwen2.5" or ordered in exported_prompt(fmt, tokenizer, tools, turns)


@pytest.mark.parametrize("target", ["json", "hermes", "native"])
def test_tools_can_be_trained_on_as_ollama_gives_them(target):
    tokenizer = tiny.tokenizer("qwen2_5")
    fmt = format_for(tokenizer, TargetConfig(target, tool_text="ollama"))
    tools = [tool("f", ["to"], to="string", cc={"default": "nobody", "type": "string"})]
    prompt = fmt.prompt(tools, [user("Go")])
    assert "nobody" not in prompt and prompt.index("cc") < prompt.rindex('to"' if target != "json" else "to (")
    assert '{"cc": "b", "to": "a"}' in fmt.target(tools, [calls(("f", {"to": "a", "cc": "b"}))])
    assert exported_prompt(fmt, tokenizer, tools, [user("Go")], fmt.portable_template) == prompt


@pytest.mark.parametrize("source", ["finished/adapter", "hybrid", "native"])
def test_a_first_edition_adapter_has_a_portable_template_with_the_same_prompts(source):
    folder = Path(__file__).parents[1] / "fixtures/v1" / source
    card = json.loads((folder / "tooltune.json").read_text())
    fmt = format_in_edition(card["target"]["name"], card["target"]["trigger"], Frame.from_json(card["frame"]))
    assert fmt.chat_template == (folder / "chat_template.jinja").read_text()
    hours = {"anyOf": [{"minimum": 1.0, "type": "integer"}, {"type": "null"}], "default": None, "title": "Hours"}
    written = {"properties": {"hours": hours, "tags": {"items": {"description": "A  tag."}, "type": "array"}}}
    written |= {"required": ["tags"], "title": "Soak", "type": "object"}
    tools = [Tool("soak", "Soaks\n it.", normalise_parameters(written), written)]
    turns = [user("Go"), calls(("soak", {"hours": 2, "tags": []})), Turn("tool", "ok")]
    assert exported_prompt(fmt, tiny.tokenizer(), tools, turns, fmt.portable_template) == fmt.prompt(tools, turns)


@pytest.mark.parametrize("name", ["json", "hermes", "native"])
def test_rows_for_stock_trl_end_with_each_step(name):
    rows = row_writer(name)(tiny.LESSONS[0])
    assert [len(row["prompt"]) for row in rows] == ([1, 3] if name == "native" else [2, 4])
    assert "add" in json.dumps(rows[0]["completion"]) and "It is 5." in rows[1]["completion"][0]["content"]


def test_targets_follow_the_schemas_order():
    target = make_format("json").target([tool("f", b="integer", a="integer")], [calls(("f", {"a": 1, "b": 2}))])
    assert target == '[{"name": "f", "arguments": {"b": 2, "a": 1}}]'


@pytest.mark.parametrize(
    "text",
    ["", "Sure!", "{}", "[1]", '[{"name": "f"}]', "[] extra", '[{"name": "f", "arguments": {"a": NaN}}]', "[" * 5000],
)
def test_broken_output_is_never_a_refusal(text):
    assert make_format("json").parse(text).calls is None
    assert make_format("hybrid").parse(f"Thought: x\nAction: {text}").calls is None


def test_a_template_with_no_system_role_gets_the_tools_in_the_user_turn():
    fmt = format_for(tiny.tokenizer("gemma"), TargetConfig())
    prompt = fmt.prompt([WEATHER], [user("Hello")])
    assert prompt.count("<start_of_turn>user") == 1 and "weather: Does weather." in prompt


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_native_refuses_a_template_that_ignores_tools(template):
    with pytest.raises(UsageError, match="ignores tools.*target=hermes"):
        format_for(tiny.tokenizer(template), TargetConfig("native"))


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "llama3"])
def test_native_is_the_models_own_text(name):
    fmt, tokenizer, _ = setup(name)
    sample = tiny.LESSONS[0]
    own = tokenizer.apply_chat_template(
        to_messages(sample.turns), [each.to_json() for each in sample.tools], tokenize=False, date_string="26 Jul 2024"
    )
    example = fmt.examples(sample)[-1]
    assert own.rstrip() == example.prompt + example.target + fmt.frame.end


def test_native_tags_need_not_be_tokens():
    tokenizer = tiny.tokenizer(tiny.tokenizer("qwen2_5").chat_template)
    fmt = format_for(tokenizer, TargetConfig("native"))
    (example,) = fmt.examples(tiny.LESSONS[2])
    matcher = Guide(tokenizer, fmt, [tokenizer.eos_token_id]).matcher([WEATHER], Constraint())
    assert matcher.consume_tokens(tokenizer.encode(example.target)) and matcher.is_accepting()


def test_optional_keys_come_in_any_order():
    def written(*keys):
        return json.dumps([{"name": "f", "arguments": dict.fromkeys(keys, 1)}])

    tools = [tool("f", [], max="integer", min="integer")]
    assert accepts("json", tools, written("min", "max")) and accepts("json", tools, written("max", "min"))
    assert not accepts("json", tools, written("min").replace("1}", '1, "min": 1}'))
    many = [tool("f", [], **{f"k{n}": "integer" for n in range(MAX_FREE_KEYS + 1)})]
    assert accepts("json", many, written("k0", "k9")) and not accepts("json", many, written("k9", "k0"))


@pytest.mark.parametrize(
    "call",
    [
        {"name": "other", "arguments": {}},
        {"name": "weather", "arguments": {}},
        {"name": "weather", "arguments": {"city": 3}},
        {"name": "weather", "arguments": {"city": "a", "b": 1}},
    ],
)
def test_schema_guidance_refuses_what_json_guidance_allows(call):
    assert accepts("json", [WEATHER], json.dumps([call]), Constraint(schema=False))
    assert not accepts("json", [WEATHER], json.dumps([call]))


@pytest.mark.parametrize("name", ["json", "hybrid", "token trigger", "hermes", "qwen2.5", "llama3"])
def test_tool_choice_is_held_by_the_grammar(name):
    fmt, tools = setup(name)[0], [WEATHER, NOTE]
    call, words = (
        fmt.target(tools, [user("a"), turn]) for turn in (calls(("weather", {"city": "a"})), Turn("assistant", "Hi"))
    )
    for choice, allowed in {"required": (True, False), "none": (False, True), "save_note": (False, False)}.items():
        constraint = Constraint.for_choice(choice, tools, True)
        assert (accepts(name, tools, call, constraint), accepts(name, tools, words, constraint)) == allowed


def test_every_guided_reply_that_ends_parses_and_validates():
    fmt, tokenizer, guide = setup("json")
    items, rng, ended = bfcl.load(None).everything(), Random(0), 0
    closers = torch.tensor(
        [float(any(mark in tokenizer.decode([token]) for mark in '"}],')) for token in range(len(tokenizer))]
    )
    for item in items:
        guide.matcher(item.tools, Constraint())
    torch.manual_seed(0)
    for item in rng.sample([item for item in items if item.tools], 150):
        choose, new = guide.chooser(item.tools, Constraint(must_call=True)), []
        while len(new) < 300 and tokenizer.eos_token_id not in new[-1:]:
            logits = torch.randn(len(tokenizer)) + 2 * closers
            new.append(choose(logits, int(logits.argmax())))
        if new[-1] == tokenizer.eos_token_id:
            ended += 1
            schemas = {each.name: each.parameters for each in item.tools}
            reply = fmt.parse(tokenizer.decode(new[:-1]))
            assert reply.calls, reply.text
            assert [violation(schemas[call.name], call.arguments) for call in reply.calls] == [None] * len(reply.calls)
    assert ended > 120


def test_the_grammar_accepts_every_real_training_target(real_data):
    fmt = setup("hybrid")[0]
    traces, _ = read_traces(
        [real_data / name for name in ("toolbench/answer", "xlam", "seal-tools", "glaive", "openai")]
        + ["synth:traces:300"]
    )
    refused = [
        each.id
        for each in traces
        for turn in each.targets
        if not accepts("hybrid", each.tools, fmt.target(each.tools, [each.turns[turn]]))
    ]
    assert refused == []


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": ["string", "null"]}, {"type": "integer"}, {}])
def test_a_bare_argument_keeps_its_own_quotation_marks(schema):
    assert typed('"exact phrase"', schema, {}) == '"exact phrase"'
