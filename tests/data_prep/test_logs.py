"""The vendors' logs are read whole, or refused by name."""

import json
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings

from tests import strategies, tiny, vendors
from tests.data_prep import test_readers
from tests.tiny import WEATHER, calls, tool, trace, user
from tooltune.data_prep.ledger import Ledger
from tooltune.data_prep.pipeline import read_traces
from tooltune.data_prep.reading import SourceReader
from tooltune.data_prep.sources import resolve
from tooltune.data_prep.synth import sets
from tooltune.messages import BadRecord, chat_turns, request_tools, responses_turns
from tooltune.trace import Call, Turn

OSLO = calls(("weather", {"city": "Oslo"}))
ROME = calls(("weather", {"city": "Rome"}))
SUN = Turn("tool", "sun")
ANSWER = Turn("assistant", "Sun.")
TRIP = trace([WEATHER], user("Oslo, then Rome?"), OSLO, SUN, ROME, Turn("tool", "rain"), Turn("assistant", "Mixed."))
ASKED = {"role": "user", "content": "Oslo?"}


@pytest.fixture
def read(tmp_path):
    """Gives the traces and the report. A sound row comes first, so that dropping all the others is no error."""

    def run(*rows):
        traces, report = read_traces(tiny.write(tmp_path / "in.jsonl", [tiny.LESSONS[0], *rows]))
        assert report["read"] == report["kept"] + sum(report["dropped"].values())
        return traces[1:], report

    return run


def chat(*messages, **keys):
    return {"tools": [WEATHER.to_json()], "messages": list(messages), **keys}


def asking(*cities, **keys):
    made = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "tool_calls": made, **keys}


def needs_its_sdk(write):
    if write is vendors.gemini_sdk:
        pytest.importorskip("google.genai", reason="google-genai is not installed")


@pytest.mark.parametrize("write", vendors.WRITERS)
def test_each_vendors_log_gives_back_the_trace_with_each_step_trained_once(write, read):
    needs_its_sdk(write)

    @settings(strategies.seeded, max_examples=15)
    @given(strategies.conversations())
    def check(sample):
        (found,), report = read(*write(sample))
        assert repr(found.turns) == repr(sample.turns) and found.tools == sample.tools
        assert not report["dropped"] and not report["steps_dropped"]

    check()


HIDDEN = {"name": "weather", "arguments": {"city": "Atlantis"}}
HIDING_PLACES = [
    HIDDEN,
    [HIDDEN],
    json.dumps(HIDDEN),
    [{"type": "function", "function": HIDDEN}],
    {"weather": {"city": "Atlantis"}},
    'weather(city="Atlantis")',
]


def with_hidden_call(value, rng, places):
    """Appends to `places` a way to hide a call in each message, part and list of parts, also inside JSON strings."""
    if isinstance(value, dict) and value.keys() & {"role", "from", "text", "call_id", "toolUseId", "additional_kwargs"}:
        key = rng.choice(["toolCalls", "steps", "x", "invocations", "payload"])
        places.append(lambda: value.update({key: rng.choice(HIDING_PLACES)}))
        for parts in (value.get("content"), value.get("parts")):
            if isinstance(parts, list):
                part = rng.choice([{"type": "invoke", **HIDDEN}, {"invoke": HIDDEN}, HIDDEN])
                places.append(lambda parts=parts, part=part: parts.append(part))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        with_hidden_call(item, rng, places)


def opened(value):
    """The same value with the JSON in its strings parsed, where a reader takes both."""
    if isinstance(value, dict):
        keys = ("request", "response", "gen_ai.input.messages", "gen_ai.output.messages")
        return {k: json.loads(v) if k in keys and isinstance(v, str) else opened(v) for k, v in value.items()}
    return value


OLDER_WRITERS = [test_readers.as_sharegpt, test_readers.as_hermes, test_readers.as_toolace, test_readers.as_legacy]
HIDING_WRITERS = {
    **{write.__name__: write for write in vendors.WRITERS if write is not vendors.opentelemetry_otlp},
    **{write.__name__: lambda sample, write=write: [write(sample)] for write in OLDER_WRITERS},
    "toolbench": lambda sample: list(sets.toolbench_rows(sample)),
}


@pytest.mark.parametrize("name", HIDING_WRITERS)
def test_a_record_is_never_kept_without_a_call_that_stands_under_an_unknown_key_or_part(name, tmp_path):
    needs_its_sdk(HIDING_WRITERS[name])
    rng = Random(name)
    sample = replace(TRIP, turns=(TRIP.turns[0], replace(OSLO, content="Looking."), *TRIP.turns[2:]))
    whole = [row for row in HIDING_WRITERS[name](sample) if not row.get("request", {}) or "previous" not in str(row)]
    originals = whole or HIDING_WRITERS[name](sample)[-1:]
    rows = []
    for _ in range(60):
        row = opened(json.loads(json.dumps(rng.choice(originals))))
        places = [lambda row=row: row.update(steps=[HIDDEN])] if name[:4] not in ("open", "lang") else []
        with_hidden_call(row, rng, places)
        rng.choice(places)()
        rows.append(row)
    ledger = Ledger()
    drafts = list(SourceReader(ledger, False).read(resolve(tiny.write(tmp_path / "in.jsonl", rows))[0]))
    assert all("Atlantis" in repr([turn.calls for turn in draft.trace.turns]) for draft in drafts)
    assert ledger.dropped.keys() <= {"unknown_key", "unknown_part", "invalid_call", "duplicate"} and ledger.dropped


def test_notes_that_can_hold_nothing_do_not_cost_a_record(read):
    notes = {"latency": 0.3, "sent": "2031-04-09 10:00", "traceId": "a1", "counts": {"in": 3}, "x": None}
    (found,), _ = read(chat(ASKED, asking("Oslo", metadata={"by": "a person"}, **notes), category="Daily life"))
    assert found.turns[1] == OSLO


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (chat(ASKED, asking("Oslo", masked=True)), "unknown_key"),
        (chat({**ASKED, "context": "It is the ninth of April."}, asking("Oslo")), "unknown_key"),
        (chat(ASKED, asking("Oslo"), sys_prompt="It is April."), "unknown_key"),
        (chat(ASKED, asking("Oslo"), label=False), "marked_invalid"),
        (chat(ASKED, asking("Oslo", loss_weight=0.5)), "malformed_record"),
        (chat({**ASKED, "tool_calls": asking("Oslo")["tool_calls"]}, asking("Rome")), "invalid_call"),
        (chat({"role": "user", "content": [{"type": "image", "source": {}}]}, asking("Oslo")), "not_text"),
        (chat(ASKED, {"role": "assistant", "content": "<think>Oslo is in"}), "cut_off_reply"),
        (chat(ASKED, asking("Oslo"), tools=[{"name": "weather", "params": {"city": {}}}]), "invalid_tools"),
        ({"input": [ASKED], "output": [{"type": "web_search_call", "action": {}}]}, "unknown_part"),
        ({"request": {"input": "Hi", "previous_response_id": "gone"}, "response": "Hello."}, "missing_history"),
        ({"request": chat(ASKED), "response": {"error": {"message": "overloaded"}}}, "no_response"),
        (chat(ASKED, choices=[{"finish_reason": "length", "message": {"content": "It is"}}]), "cut_off_reply"),
        (chat(ASKED, choices=[{"finish_reason": "stop", "message": {"content": None}}]), "empty_answer"),
        ({"name": "agent", "attributes": {"gen_ai.operation.name": "invoke_agent"}}, "not_a_model_call"),
        ({"run_type": "chain", "inputs": chat(ASKED), "outputs": {"output": "Sun."}}, "not_a_model_call"),
    ],
)
def test_what_cannot_be_read_whole_is_dropped_by_name(read, row, reason):
    assert read(row)[1]["dropped"] == {reason: 1}


@pytest.mark.parametrize("mask", [{"loss": False}, {"weight": 0}, {"loss_weight": 0.0}, {"train": False}])
def test_a_masked_call_is_history(read, mask):
    (found,), _ = read(chat(ASKED, asking("Rome", **mask), {"role": "tool", "content": "sun"}, asking("Oslo")))
    assert found.targets == [3]


def test_words_before_a_call_and_calls_that_are_answered_together_are_one_turn(read):
    results = [{"role": "tool", "content": city, "tool_call_id": city} for city in ("Rome", "Oslo")]
    (found,), report = read(
        chat(ASKED, {"role": "assistant", "content": "Wait."}, asking("Oslo"), asking("Rome"), *results)
    )
    turn = Turn("assistant", "Wait.", OSLO.calls + ROME.calls)
    assert found.turns[1:] == (turn, Turn("tool", "Oslo"), Turn("tool", "Rome"))
    assert report["repaired"] == {"split_turn_joined": 1}


def test_results_pair_by_id_else_by_name_else_by_order(read):
    made = [{"id": name, "function": {"name": name}} for name in "abc"]
    results = [{"content": "for b", "tool_call_id": "other"}, {"content": "for c", "name": "c"}]
    results.append({"content": "for a", "tool_call_id": "a", "name": "b"})
    row = chat(ASKED, {"role": "assistant", "tool_calls": made}, *({"role": "tool", **each} for each in results))
    (found,), _ = read(row | {"tools": [tool(name).to_json() for name in "abc"]})
    assert [turn.content for turn in found.turns[2:]] == ["for a", "for b", "for c"]


@pytest.mark.parametrize("answered", [["Rome"], ["Oslo", "Oslo"]])
def test_a_result_is_never_given_to_another_call(read, answered):
    results = [{"role": "tool", "content": "sun", "tool_call_id": city} for city in answered]
    assert read(chat(ASKED, asking("Oslo", "Rome"), *results))[1]["dropped"] == {"missing_result": 1}


def test_masked_words_do_not_take_the_call_after_them_out_of_training(read):
    words = {"role": "assistant", "content": "Hm.", "loss": False}
    (found,), _ = read(chat(ASKED, words, asking("Oslo"), {"role": "tool", "content": "sun"}))
    assert [found.turns[index] for index in found.targets] == [OSLO]


@pytest.mark.parametrize(
    "content", ["<think>Easy.</think>Sun.", "<think>\nEasy.\n</think>\n\nSun.", "Easy.\n</think>\nSun."]
)
def test_a_think_block_in_the_words_is_the_thought(read, content):
    (found,), _ = read(chat(ASKED, {"role": "assistant", "content": content}))
    assert found.turns[1] == Turn("assistant", "Sun.", thought="Easy.")


@pytest.mark.parametrize("write", [test_readers.as_hermes, test_readers.as_toolace])
def test_results_that_name_their_tool_in_their_text_are_paired_by_it(read, write):
    results = [{"name": name, "results": f"for {name}"} for name in "ba"]
    texts = [json.dumps(results)] if write is test_readers.as_toolace else map(json.dumps, results)
    sample = trace(
        [tool("a"), tool("b")], user("Go"), calls(("a", {}), ("b", {})), *(Turn("tool", each) for each in texts)
    )
    (found,), _ = read(write(sample))
    assert "for a" in found.turns[2].content and "for b" in found.turns[3].content


def test_a_greeting_is_history_and_a_system_prompt_beside_the_messages_is_read(read):
    (found,), _ = read(chat({"role": "assistant", "content": "Hello!"}, ASKED, asking("Oslo"), system="It is April."))
    assert found.turns == (Turn("system", "It is April."), Turn("assistant", "Hello!", weight=0), user("Oslo?"), OSLO)


def test_a_result_marked_as_an_error_is_one_for_the_filter(cli):
    (row,) = vendors.anthropic(TRIP)
    row["messages"][2]["content"][0]["is_error"] = True
    tiny.write("in.jsonl", [row])
    assert "1 error_result" in cli("convert", "in.jsonl", "-o", "out.jsonl", "--drop-error-results").out


def test_a_step_whose_request_is_not_logged_is_trained_once_and_a_repeated_request_is_a_duplicate(read):
    other = replace(TRIP, turns=(*TRIP.turns[:-1], ANSWER))
    last, other_last = (vendors.openai_pairs(each)[0] for each in (TRIP, other))
    traces, report = read(last, other_last, last)
    assert [each.targets for each in traces] == [[1, 3, 5], [5]] and report["dropped"] == {"duplicate": 1}


def test_a_step_is_trained_once_though_the_system_prompt_changes_between_requests(read):
    rows = vendors.openai_pairs(TRIP)
    for minute, row in enumerate(rows):
        row["request"]["system"] = f"It is 10:0{minute}."
    traces, _ = read(*rows)
    assert [each.targets for each in traces] == [[6], [4], [2]]


def test_the_prompt_of_a_trl_row_is_not_trained(read):
    (found,), _ = read(vendors.prompt_completion(TRIP)[-1])
    assert found.targets == [5]


def test_rendered_rows_are_not_taken_for_conversations(cli):
    tiny.write("in.jsonl", tiny.LESSONS)
    for target in ("json", "hybrid", "hermes"):
        cli("convert", "in.jsonl", "-o", "rows.jsonl", "--target", target)
        assert "already rendered" in cli("convert", "rows.jsonl", "-o", "again.jsonl", code=2).err


def test_geminis_own_schema_dialect_is_translated(read):
    city = {"type": "STRING", "nullable": True, "max_length": "9"}
    declared = {"name": "weather", "parameters": {"type": "OBJECT", "properties": {"min_items": city}}}
    parts = [{"function_call": {"name": "weather", "args": {"min_items": None}}}]
    contents = [{"parts": [{"text": "Go"}]}, {"role": "model", "parts": parts}]
    (found,), _ = read({"contents": contents, "tools": [{"function_declarations": [declared]}, {"google_search": {}}]})
    assert found.tools[0].schema["properties"] == {"min_items": {"type": "string", "nullable": True, "maxLength": 9}}


def test_a_request_is_not_tidied_and_may_carry_notes_but_no_unread_call():
    words = {"role": "assistant", "content": "<think>a</think>b", "note": "from my own client"}
    assert chat_turns([ASKED, words, asking("Oslo")])[1:] == (Turn("assistant", "<think>a</think>b"), OSLO)
    with pytest.raises(BadRecord, match="toolCalls"):
        chat_turns([ASKED, {"role": "assistant", "toolCalls": [HIDDEN]}])


def test_a_responses_request_joins_the_items_of_a_turn():
    (row,) = vendors.responses(trace([WEATHER], user("Go"), replace(OSLO, content="Wait."), SUN, ANSWER))
    turn = Turn("assistant", "Wait.", (Call("weather", {"city": "Oslo"}),))
    assert responses_turns(row["input"], "Be brief.") == (Turn("system", "Be brief."), user("Go"), turn, SUN)
    assert request_tools(row["tools"]) == (WEATHER,)


def test_a_request_takes_mcp_tools_and_refuses_hosted_ones():
    listed = {"name": "weather", "description": WEATHER.description, "inputSchema": WEATHER.parameters}
    assert request_tools([listed]) == (WEATHER,)
    with pytest.raises(BadRecord, match="type function"):
        request_tools([{"type": "web_search"}])


def test_hermes_tags_are_read_in_chat_messages_too(read):
    turns = test_readers.as_hermes(TRIP)["conversations"]
    (found,), _ = read({"messages": [{"role": turn["from"], "content": turn["value"]} for turn in turns]})
    assert found == replace(TRIP, id=found.id)
