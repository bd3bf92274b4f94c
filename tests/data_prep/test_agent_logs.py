"""Agents' own logs give their conversations, and a log without tools gives a draft of them."""

import json
from pathlib import Path

import pytest

from tests import tiny
from tests.data_prep.depot import (
    ANSWERS,
    ARGUMENTS,
    ASKS,
    FUNCTIONS,
    MESSAGES,
    QUESTION,
    RESULT,
    RETURNS,
    TOOLS,
    TURNS,
    WORDS,
    chat,
    read_file,
    says,
)
from tooltune.trace import Turn


def atif(*steps):
    return {"schema_version": "ATIF-v1.6", "agent": {"tool_definitions": TOOLS}, "steps": list(steps)}


ATIF = [
    {"source": "user", "message": QUESTION},
    {
        "source": "agent",
        "tool_calls": [{"tool_call_id": "c1", "function_name": "count", "arguments": ARGUMENTS}],
        "observation": {"results": [{"source_call_id": "c1", "content": RESULT}]},
    },
    {"source": "agent", "message": WORDS},
]
SAMPLE = {
    "id": 1,
    "epoch": 1,
    "target": "72",
    "messages": [
        {"role": "user", "content": "attachment://a", "source": "input"},
        says("", tool_calls=[{"id": "c1", "function": "count", "arguments": ARGUMENTS}]),
        RETURNS | {"function": "count"},
        says([{"type": "text", "text": WORDS, "internal": None}], source="generate"),
    ],
    "events": [{"event": "model", "tools": FUNCTIONS}],
    "attachments": {"a": QUESTION},
}
ADK = [
    {
        "author": author,
        "invocationId": "i",
        "content": {"role": role, "parts": [part]},
        "partial": part == {"text": "We"},
    }
    for author, role, part in [
        ("user", "user", {"text": QUESTION}),
        ("depot", "model", {"functionCall": {"name": "count", "args": ARGUMENTS}}),
        ("depot", "user", {"functionResponse": {"name": "count", "response": json.loads(RESULT)}}),
        ("depot", "model", {"text": "We"}),
        ("depot", "model", {"text": WORDS}),
    ]
]
PYDANTIC = [
    {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": QUESTION}]},
    {"kind": "response", "parts": [{"part_kind": "tool-call", "tool_name": "count", "args": ARGUMENTS}]},
    {"kind": "request", "parts": [{"part_kind": "tool-return", "tool_name": "count", "content": json.loads(RESULT)}]},
    {"kind": "response", "parts": [{"part_kind": "text", "content": WORDS}]},
]
RUN = {"type": "tool-count", "toolCallId": "c1", "input": ARGUMENTS, "output": json.loads(RESULT)}
STEP = {"type": "step-start"}
VERCEL_UI = [
    {"role": "user", "parts": [{"type": "text", "text": QUESTION}]},
    {"role": "assistant", "parts": [STEP, RUN, STEP, {"type": "text", "text": WORDS, "state": "done"}]},
]
VERCEL = chat(
    ASKS,
    says([{"type": "tool-call", "toolCallId": "c1", "toolName": "count", "input": ARGUMENTS}]),
    {
        "role": "tool",
        "content": [{"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": RESULT}}],
    },
    ANSWERS,
)
OLMO = [ASKS | {"functions": json.dumps(TOOLS)}, says(None, function_calls='count(item="rivet")'), RETURNS, ANSWERS]


def line(key, parent, role, block, reply=None):
    message = {"role": role, "content": [block], "id": reply}
    return {"type": role, "uuid": key, "parentUuid": parent, "sessionId": "s", "message": message}


def use(key, name="count"):
    return {"type": "tool_use", "id": key, "name": name, "input": ARGUMENTS}


def result(key, content=RESULT):
    return {"type": "tool_result", "tool_use_id": key, "content": content}


CLAUDE = [
    {"type": "file-history-snapshot", "snapshot": {}},
    line("a", None, "user", {"type": "text", "text": QUESTION}),
    line("b", "a", "assistant", use("c1"), "m1"),
    line("c", "b", "user", result("c1")),
    {"type": "system", "uuid": "d", "parentUuid": "c", "sessionId": "s"},
    line("e", "d", "assistant", {"type": "text", "text": WORDS}, "m2"),
]
ITEMS = [
    {"type": "message", **ASKS},
    {"type": "function_call", "call_id": "c1", "name": "count", "arguments": json.dumps(ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    {"type": "message", **ANSWERS},
]
CODEX = [
    {"type": "session_meta", "payload": {"id": "s"}},
    {"type": "event_msg", "payload": {"type": "user_message", "message": QUESTION}},
    *({"type": "response_item", "payload": item} for item in ITEMS),
]
LOGS = {
    "atif": atif(*ATIF),
    "inspect": {"status": "success", "eval": {}, "samples": [SAMPLE]},
    "adk session": {"id": "s", "events": ADK},
    "adk events": ADK,
    "pydantic ai": PYDANTIC,
    "vercel": VERCEL,
    "vercel ui": VERCEL_UI,
    "olmo": {"messages": OLMO},
    "claude code": CLAUDE,
    "codex": CODEX,
    "messages": MESSAGES,
    "responses items": ITEMS,
}


@pytest.mark.parametrize("name", LOGS)
def test_each_log_gives_its_conversation_as_a_document_and_as_lines(read, name):
    log = LOGS[name]
    for traces, report in (read(log, listed=True, whole=True), read(log, log, listed=True)):
        assert [each.turns for each in traces] == [TURNS] and report["dropped"].keys() <= {"duplicate"}
    if isinstance(log, list):
        assert read(*log, listed=True)[0][0].turns == TURNS


def test_a_long_inspect_log_is_streamed_and_its_failed_samples_are_left_out(read):
    samples = [
        SAMPLE | {"attachments": {"a": f"Bin {n}?"}, "scores": {"s": {"value": "CI"[n % 2]}}} for n in range(120)
    ]
    traces, report = read(LOGS["inspect"] | {"samples": samples}, whole=True)
    assert len(traces) == 60 and report["dropped"] == {"marked_invalid": 60}


def test_an_atif_step_that_no_model_wrote_or_that_acts_in_words_is_history(read):
    in_words = {"source": "agent", "message": "ls", "observation": {"results": [{"content": "Not valid."}]}}
    (found,), _ = read(atif(ATIF[0], in_words, ATIF[1] | {"llm_call_count": 0}, ATIF[2]))
    assert [found.turns[place] for place in found.targets] == [TURNS[3]]


def test_claude_codes_parallel_calls_are_one_step_and_a_rewound_branch_is_trained_once(read):
    lines = [
        *CLAUDE[:4],
        line("f", "b", "assistant", use("c2", "price"), "m1"),
        line("g", "f", "user", result("c2", "3")),
    ]
    lines += [line(key, "g", "assistant", {"type": "text", "text": key}, key) for key in ("one", "two")]
    (first, second), _ = read(*lines, listed=True)
    assert [call.name for call in first.turns[1].calls] == ["count", "price"] and first.turns[3] == Turn("tool", "3")
    assert (first.targets, second.targets) == ([1, 4], [4])


def test_a_table_of_messages_is_parted_by_its_conversation_column(read):
    rows = [message | {"conversation_id": key} for message in MESSAGES for key in "ab"]
    assert read(*rows, listed=True)[1]["dropped"] == {"duplicate": 1}


def test_what_follows_a_broken_line_of_a_log_is_not_taken_for_a_conversation(tmp_path):
    lines = [json.dumps(each) for each in (ASKS, says("Which bin?"), ASKS, ASKS | {"content": "B"}, says("Fine."))]
    lines[2] = lines[2][:-3]
    (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
    assert read_file(tmp_path / "in.jsonl")[1]["dropped"] == {"invalid_json": 1, "missing_history": 1}


def test_inspect_drafts_the_tools_of_a_log_that_has_none(cli):
    tiny.write("log.jsonl", CLAUDE)
    assert "--draft-tools" in cli("convert", "log.jsonl", "-o", "out.jsonl", code=2).err
    assert '"name": "count"' in cli("inspect", "log.jsonl", code=2).out
    cli("inspect", "log.jsonl", "--draft-tools", "tools.json")
    (drafted,) = json.loads(Path("tools.json").read_text())
    assert drafted["function"]["parameters"]["properties"] == {"item": {"type": "string"}}
    assert "kept 1" in cli("convert", "log.jsonl", "-o", "out.jsonl", "--tools", "tools.json").out
    assert "exists" in cli("inspect", "log.jsonl", "--draft-tools", "tools.json", code=2).err


def test_atif_steps_after_a_handoff_are_not_trained_on_a_context_that_the_model_no_longer_had(read):
    summary = {"results": [{"subagent_trajectory_ref": [{"trajectory_path": "summary.json"}]}]}
    (found,), report = read(
        atif(*ATIF[:2], {"source": "system", "message": "Summed up.", "observation": summary}, ATIF[2])
    )
    assert [found.turns[place] for place in found.targets] == [TURNS[1]] and report["repaired"]["step_not_trained"]


def test_an_atif_agent_that_acts_only_in_words_is_refused_for_that(read):
    in_words = {"source": "agent", "message": "ls", "observation": {"results": [{"content": "bolts.txt"}]}}
    assert read(atif(*ATIF), atif(ATIF[0], in_words))[1]["dropped"] == {"call_as_text": 1}
