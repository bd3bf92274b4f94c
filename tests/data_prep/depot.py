"""One short synthetic conversation about a depot, in the pieces that logs are made of."""

import json

from tests import tiny
from tooltune.config import DataConfig
from tooltune.data_prep.audit import StepCounts, data_report
from tooltune.data_prep.ledger import Ledger
from tooltune.data_prep.pipeline import prepare
from tooltune.data_prep.sources import resolve
from tooltune.trace import Call, Turn

QUESTION = "How many rivets do we have?"
RESULT = '{"units": 72}'
WORDS = "We have 72 rivets."
ARGUMENTS = {"item": "rivet"}
TOOLS = [tiny.tool(name, item="string").to_json() for name in ("count", "price")]
FUNCTIONS = [tool["function"] for tool in TOOLS]


def call(name="count", key="c1", **arguments):
    return {"id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments or ARGUMENTS)}}


def says(words, **keys):
    return {"role": "assistant", "content": words, **keys}


ASKS = {"role": "user", "content": QUESTION}
CALLS = says(None, tool_calls=[call()])
RETURNS = {"role": "tool", "tool_call_id": "c1", "content": RESULT}
ANSWERS = says(WORDS)
MESSAGES = [ASKS, CALLS, RETURNS, ANSWERS]
# Each model call's messages and reply.
STEPS = [([ASKS], CALLS), ([ASKS, CALLS, RETURNS], ANSWERS)]
TURNS = (
    Turn("user", QUESTION),
    Turn("assistant", calls=(Call("count", ARGUMENTS),)),
    Turn("tool", RESULT),
    Turn("assistant", WORDS),
)


def chat(*messages, **keys):
    return {"tools": TOOLS, "messages": list(messages), **keys}


def completion(reply, reason=None):
    reason = reason or ("tool_calls" if reply.get("tool_calls") else "stop")
    return {"object": "chat.completion", "choices": [{"index": 0, "finish_reason": reason, "message": reply}]}


def logged(messages, reply, reason=None, **settings):
    return {"request": chat(*messages, **settings), "response": completion(reply, reason)}


def read_file(path, tools=None):
    """The traces and the report, also where nothing is kept."""
    ledger = Ledger()
    traces = [ledger.keep(draft) for draft in prepare(resolve(path), DataConfig(tools=tools), ledger)[0]]
    report = data_report(ledger, StepCounts(traces))
    assert report["read"] == report["kept"] + sum(report["dropped"].values())
    return traces, report


def targets(traces):
    """Each step that is trained on, with its prompt, in an order that does not depend on the input's."""
    return sorted(repr((each.tools, each.turns[: place + 1])) for each in traces for place in each.targets)
