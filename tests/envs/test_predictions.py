"""A saved reply gets the verdict that it got when it was new."""

import json

import pytest

from tests.shop import BUY
from tooltune.envs import bfcl, predictions
from tooltune.envs.bfcl import checker
from tooltune.envs.scorers import steps
from tooltune.formats import make_format
from tooltune.trace import NO_TOOL_FITS

QUOTED = '<tool_call>\n{"name": "order", "arguments": "{\\"item\\": \\"tea\\"}"}\n</tool_call>'


def step(turn):
    return next(item for item in steps.benchmark([BUY], None).items if item.id.endswith(f"#{turn}"))


@pytest.mark.parametrize(
    "target, text, error",
    [
        ("json", "[]", "no answer"),
        ("json", '[{"name": "__answer__", "arguments": {"text": "Bought."}}]', None),
        ("hybrid", "Thought: x\nTool call: []", "no answer"),
        ("hermes", "Found none.\nTickets: []", None),
        ("hermes", NO_TOOL_FITS, "no answer"),
    ],
)
def test_a_reply_is_read_back_whole_also_from_a_row_of_the_first_releases(target, text, error):
    reply = make_format(target, "Tool call:").parse(text)
    row = predictions.to_row("id", reply)
    older = {key: row[key] for key in ("id", "calls", "text", "status")}
    assert predictions.from_row(row) == reply and steps.judge(step(5), reply).error == error
    assert predictions.from_row(older, predictions.older_rows_format(target, "Tool call:")) == reply


def test_arguments_in_a_string_are_read_also_where_they_were_stored_as_not_parsing():
    assert steps.judge(step(1), make_format("hermes", "Action:").parse(QUOTED)).strict
    older = {"calls": None, "text": QUOTED, "status": "ok"}
    assert steps.judge(step(1), predictions.from_row(older, predictions.older_rows_format("native", "Action:"))).strict


def test_only_the_official_verdict_refuses_arguments_in_a_string():
    item = bfcl.load(None).items("simple_python")[0]
    ((name, accepted),) = item.expected[0].items()
    written = json.dumps({"name": name, "arguments": json.dumps({key: each[0] for key, each in accepted.items()})})
    reply = make_format("hermes", "Action:").parse(f"<tool_call>\n{written}\n</tool_call>")
    verdict = checker.judge(item, predictions.from_row(predictions.to_row(item.id, reply)))
    assert (verdict.valid, verdict.strict) == (False, True)


def test_the_leaderboards_prompt_lists_bare_tools_with_its_type_names_and_its_note():
    item = bfcl.load(None, "leaderboard").items("simple_python")[0]
    prompt = make_format("hermes", "Action:").prompt(item.tools, item.turns)
    assert f'\n{{"name": "{item.tools[0].name}", "description"' in prompt and '{"type": "dict"' in prompt
    assert "Note that the provided function is in Python 3 syntax." in prompt
