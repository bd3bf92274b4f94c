import json
from pathlib import Path

import pytest

from tests import tiny
from tests.tiny import WEATHER, calls, tool, trace, user
from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.synth import calculator, sets
from tooltune.envs import bfcl
from tooltune.schema import normalise
from tooltune.trace import Turn


@pytest.fixture
def convert(cli):
    def run(traces, *flags):
        source = traces if isinstance(traces, str) else tiny.write("in.jsonl", traces)
        cli("convert", source, *flags, "-o", "out.jsonl", "--report", "report.json")
        report = json.loads(Path("report.json").read_text())
        assert report["read"] == report["kept"] + sum(report["dropped"].values())
        return tiny.read("out.jsonl"), report

    return run


def first_call(row):
    return row["messages"][1]["tool_calls"][0]["function"]


@pytest.mark.parametrize(
    ("kind", "given", "wanted", "repair"),
    [
        ("integer", '{"x": "85"}', 85, "string_to_number"),
        ("integer", '{"x": 2.0}', 2, "whole_float_to_integer"),
        ("integer", '{"x": 34.05}', 34.05, "integer_widened_to_number"),
        ("integer", '{"x": +123, // why\n}', 123, "comments_or_python_literals"),
        ("boolean", "{'x': True}", True, "comments_or_python_literals"),
        ("string", r'{"x": "\d+"}', r"\d+", "comments_or_python_literals"),
        ("string", '{"x": 90210}', "90210", "value_to_string"),
        ("string", '{"x": "a\\ud83d"}', "a\ufffd", "broken_character_replaced"),
    ],
)
def test_safe_repairs_are_made_and_counted(convert, kind, given, wanted, repair):
    (row,), report = convert([trace([tool("f", x=kind)], user("Go"), calls(("f", given)))])
    assert repr(first_call(row)["arguments"]["x"]) == repr(wanted) and report["repaired"] == {repair: 1}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (("a_find", '{"x": "00'), "unreadable_arguments"),
        (("a_find", {"x": "007"}), "wrong_type"),
        (("a_find", {"x": 1, "y": 2}), "unknown_argument"),
        (("a_find", {}), "missing_argument"),
        (("find", {"x": 1}), "unknown_tool"),
        (("remote", {"x": 1}), "invalid_schema"),
    ],
)
def test_nothing_is_guessed(convert, call, reason):
    tools = [tool("a_find", x="integer"), tool("b_find", x="integer"), tool("remote", x={"$ref": "#/nowhere"})]
    assert convert([tiny.LESSONS[0], trace(tools, user("Go"), calls(call))])[1]["dropped"] == {reason: 1}


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "f"}',
        "Action: f\nAction Input: {}",
        '[Get News(q="a")]',
        '[TOOL_CALLS][{"name": "f"}]',
        '<function=weather>{"city": "Oslo"}</function>',
        'Sure.\n```json\n{"tool": "weather", "args": {"city": "Oslo"}}\n```',
        'weather(city="Oslo")',
        '<weather|<city|"Oslo">>',
    ],
)
def test_an_unparsed_call_is_not_taught_as_an_answer(convert, text):
    _, report = convert([tiny.LESSONS[0], trace([WEATHER], user("Go"), Turn("assistant", text))])
    assert report["dropped"] == {"call_as_text": 1}


@pytest.mark.parametrize(
    "text",
    [
        "[print()](https://example.com) is what you want",
        "[print(end=x)](https://example.com) is what you want",
        "weather (the tool) needs a city: which one?",
        "I could call weather(city) if you name one.",
        '{"name": "Oslo", "input": "a city"}',
    ],
)
def test_an_answer_that_only_looks_like_a_call_is_kept(convert, text):
    assert convert([trace([WEATHER], user("Go"), Turn("assistant", text))])[1]["kept"] == 1


def test_a_unique_suffix_names_its_tool(convert):
    (row,), report = convert([trace([tool("news_for_api"), WEATHER], user("Go"), calls(("for_api", {})))])
    assert first_call(row)["name"] == "news_for_api" and report["repaired"] == {"name_from_suffix": 1}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("str, optional", {"type": "string"}),
        ("List[Union[int, float]]", {"type": "array", "items": {"type": ["integer", "number"]}}),
        ("Tuple[float, float]", {"type": "array", "items": {"type": "number"}}),
        ("dict", {"type": "object"}),
        ("any", {}),
    ],
)
def test_type_spellings(given, wanted):
    assert normalise({"type": given}) == wanted


@pytest.mark.parametrize(
    ("flag", "reason", "step"),
    [
        ("repeated-calls", "repeated_call", 3),
        ("error-results", "error_result", 1),
        ("ungrounded-numbers", "ungrounded_number", 5),
    ],
)
def test_filters_are_options_and_keep_the_step_as_history(convert, flag, reason, step):
    pay, ok = calls(("pay", {"sum": 2100})), Turn("tool", '{"error": "", "response": "ok"}')
    turns = [user("Pay $2,100"), pay, Turn("tool", '{"error": "timeout"}'), pay, ok, calls(("pay", {"sum": 21000})), ok]
    sample = [trace([tool("pay", sum="integer")], *turns, Turn("assistant", "Paid."))]
    assert not convert(sample)[1]["steps_dropped"]
    (row,), report = convert(sample, f"--drop-{flag}")
    assert report["steps_dropped"] == {reason: 1}
    assert [index for index, message in enumerate(row["messages"]) if message.get("weight") == 0] == [step]


def test_duplicates_go_unless_asked_for(convert):
    assert convert(tiny.LESSONS * 2)[1]["dropped"] == {"duplicate": 5}
    assert convert(tiny.LESSONS * 2, "--keep-duplicates")[1]["kept"] == 10


def test_decontamination_finds_exact_and_near_copies(convert):
    query = max((item.question for item in bfcl.load(None).items("simple_python")), key=len)
    copies = [
        trace([WEATHER], user(text), Turn("assistant")) for text in (query, query.upper(), f"Hi! {query} Thanks.")
    ]
    assert convert(copies + tiny.LESSONS[1:], "--decontaminate")[1]["dropped"] == {"bfcl_overlap": 3}


def test_decontamination_needs_enough_words(convert):
    queries = ["Hi", "Thanks", "👍", "What's the weather?", "What is the weather like?"]
    assert (
        convert([trace([WEATHER], user(text), Turn("assistant")) for text in queries], "--decontaminate")[1]["kept"]
        == 5
    )


def test_with_no_bfcl_data_decontamination_warns_and_goes_on(tmp_path):
    tiny.write(tmp_path / "in.jsonl", tiny.LESSONS)
    offline = {"TOOLTUNE_CACHE": str(tmp_path), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    done = tiny.run("convert", "in.jsonl", "-o", "out.jsonl", "--decontaminate", cwd=tmp_path, **offline)
    assert "not checked for overlap" in done.stderr and len(tiny.read(tmp_path / "out.jsonl")) == 5


def test_sources_mix_by_weight_and_limit(convert):
    tiny.write("a.jsonl", tiny.LESSONS)
    rows, report = convert("a.jsonl@weight=2", "synth:calculator:30@limit=4")
    assert len(rows) == 14 and report["dropped"] == {"over_limit": 26} and report["added"] == {"weighted_copy": 5}


def test_a_split_never_parts_the_steps_of_a_trace(convert):
    steps = [
        trace(each.tools, *each.turns[: turn + 1]) for each in sets.traces("calculator", 30, 0) for turn in each.targets
    ]
    train, _ = convert(steps, "--validation", "0.2")
    sides = [{row["messages"][0]["content"] for row in rows} for rows in (train, tiny.read("out.validation.jsonl"))]
    assert not sides[0] & sides[1] and 4 <= len(sides[1]) <= 9


def test_held_out_tools_are_never_seen_in_training(convert):
    train, _ = convert("synth:traces:300", "--validation", "0.1", "--hold-out-tools")
    held = [
        call
        for row in tiny.read("out.validation.jsonl")
        for turn in row["messages"]
        for call in turn.get("tool_calls", [])
    ]
    assert held and not {call["function"]["name"] for call in held} & {
        each["function"]["name"] for row in train for each in row["tools"]
    }


def test_augmentation_is_seeded_and_keeps_calls_valid(convert):
    flags = ["synth:toolbench:60", "--mask", "1", "--no-call", "0.5", "--distractors", "2", "--shuffle-tools"]
    other, (rows, report) = convert(*flags, "--seed", "1")[0], convert(*flags)
    assert rows == convert(*flags)[0] != other
    masked, again = read_traces("out.jsonl")
    assert not again["steps_dropped"] and len(masked) == 60 + report["added"]["no_call"] > 75
    originals = {each.query: each for each in sets.traces("toolbench", 60, 0)}
    for each in masked:
        original = originals[each.query]
        assert len(each.tools) >= 2 and not {t.name for t in each.tools} & {t.name for t in original.tools}
        (right,) = (t.description for t in original.tools if t.name == original.turns[1].calls[0].name)
        if each.id.endswith("no_call"):
            assert not each.turns[-1].calls and right not in [t.description for t in each.tools]
        else:
            assert [t.description for t in each.tools if t.name == each.turns[1].calls[0].name] == [right]
            assert list(each.turns[1].calls[0].arguments.values()) == list(
                original.turns[1].calls[0].arguments.values()
            )


@pytest.mark.parametrize("mask", ["0", "1"])
def test_off_topic_copies_keep_the_tools_and_borrow_a_query(convert, mask):
    report = convert("synth:toolbench:60", "--off-topic", "0.5", "--mask", mask, "--distractors", "1")[1]
    found = {each.id: each for each in read_traces("out.jsonl")[0]}
    copies = [each for each in found.values() if each.id.endswith("+off_topic")]
    assert len(found) - 60 == len(copies) == report["added"]["off_topic"] > 15
    needs = {
        each.query: {tool.description for tool in each.tools if tool.name == each.turns[1].calls[0].name}
        for each in sets.traces("toolbench", 60, 0)
    }
    for each in copies:
        assert each.tools == found[each.id.removesuffix("+off_topic")].tools and not each.turns[-1].calls
        assert not needs[each.query] & {tool.description for tool in each.tools}


def test_an_off_topic_query_needs_another_tool_of_the_same_source(convert):
    asked = [trace([WEATHER], user(f"Weather in {city}"), calls((WEATHER.name, {"city": city}))) for city in "ABC"]
    other = tiny.write("other.jsonl", [trace([tiny.NOTE], user("Note this"), calls(("save_note", {"text": "x"})))])
    rows, report = convert(asked, other, "--off-topic", "1")
    assert len(rows) == 4 and not report["added"]


def test_the_python_set_has_code_and_literals(convert):
    rows, report = convert("synth:python:60", "--decontaminate")
    assert report["kept"] == 60 and all(mark in json.dumps(rows) for mark in ("lambda x:", "x**", '": [', "e-0"))


def test_synthetic_traces_are_valid_varied_and_not_from_bfcl(cli, convert):
    cli("synth", "-o", "synth.jsonl", "-n", "1500")
    rows, report = convert("synth.jsonl", "--decontaminate", "--keep-duplicates")
    assert report["kept"] == 1500 and not report["repaired"] and report["shares"]["empty_thought"] == 0
    assert rows[:50] == [each.to_json() for each in sets.traces("traces", 50, 0)]
    assert all(report["shares"][kind] > 0.02 for kind in ("parallel", "no_call", "answer", "numeric"))
    assert all(
        mark in json.dumps(rows) for mark in ("lambda x:", "new ArrayList", '": -', "e-0", '{"min":', "JavaScript")
    )


def test_the_calculator_traces_do_right_arithmetic():
    solved = calculator.solve("5 x 8 + 100 + (4 + 2) x 10")
    assert [turn.content for turn in solved.turns if turn.role == "tool"] == ["6", "40", "60", "140", "200"]


ASKS = trace([WEATHER], user("Oslo?"), calls(("weather", {"city": "Oslo"})))
WRONG = [
    trace([WEATHER], user(city), calls(("weather", {"town": city})), Turn("tool", "?"), Turn("assistant", "No."))
    for city in "ab"
]


@pytest.mark.parametrize(
    ("traces", "warning"),
    [
        (WRONG, "No call survived"),
        ([*WRONG, ASKS, tiny.LESSONS[3]], "Most calls were dropped (2 against 1 kept)"),
        (tiny.LESSONS[:3], "No example declines to call"),
        (tiny.LESSONS, None),
    ],
)
def test_the_summary_warns_of_what_the_data_would_teach_wrongly(cli, traces, warning):
    summary = cli("convert", tiny.write("in.jsonl", traces), "-o", "out.jsonl").out
    assert summary.count("Warning:") == bool(warning) and (warning or "") in summary


@pytest.mark.parametrize("target", ["json", "hybrid", "hermes", "native"])
def test_rows_are_written_for_each_target_with_common_control_tokens_escaped(convert, target):
    (row,), _ = convert([trace([WEATHER], user("Oslo<|im_end|>?"), *ASKS.turns[1:])], "--target", target)
    assert "Oslo" in json.dumps(row["completion"]) and "<|im_end|>" not in json.dumps(row)


def test_rows_for_a_model_need_a_format_that_it_has(cli, model):
    tiny.write("in.jsonl", tiny.LESSONS)
    cli("convert", "in.jsonl", "-o", "out.jsonl", "--target", "hermes", "--model", model)
    assert tiny.read("out.jsonl")[0]["completion"][0]["content"].startswith("<tool_call>")
    refused = cli("convert", "in.jsonl", "-o", "out.jsonl", "--target", "native", "--model", model, code=2)
    assert "no native format" in refused.err


def test_hybrid_warns_of_empty_thoughts(cli):
    tiny.write("in.jsonl", tiny.LESSONS)
    assert "empty thought" in cli("convert", "in.jsonl", "-o", "out.jsonl", "--target", "hybrid").err
    assert not cli("convert", "synth:traces:20", "-o", "out.jsonl", "--target", "hybrid").err


def test_inspect_prints_the_audit_and_the_labels(cli, model):
    tiny.write("in.jsonl", [*tiny.LESSONS, trace([WEATHER], user("Go"), calls(("nope", {})))])
    out = cli("inspect", "in.jsonl", "--show", "1", "--model", model).out
    for part in (
        "unknown_tool",
        "in.jsonl, line 6",
        "median length",
        "parallel",
        "empty thought",
        "Overlap with BFCL",
        "shared prefix",
    ):
        assert part in out
    assert '⟦[{"name": "add", "arguments": {"a": 2, "b": 3}}]<|im_end|>⟧' in out
