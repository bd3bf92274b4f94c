"""One logged request and its response, from any vendor, and TRL's rows of a prompt and a completion."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from tooltune.data_prep.readers import langchain
from tooltune.data_prep.readers.bodies import (
    MESSAGE_KEYS,
    LoggedBody,
    is_list_of_objects,
    read_body,
    read_messages,
    read_system,
    refuse_unread,
)
from tooltune.data_prep.readers.settings import settings_in
from tooltune.messages.chat import Message, is_unfinished, stops_to_call
from tooltune.messages.faults import BadRecord, Dropped
from tooltune.messages.keys import first_of, holds_call, refuse_unknown, unknown_key
from tooltune.messages.literals import unpack
from tooltune.messages.turns import CallIds
from tooltune.trace import ANSWER, Json, Trace

REQUEST_KEYS = ("request", "request_body", "responses_create_params", "inputs")
RESPONSE_KEYS = ("response", "response_body", "outputs", "output", "completion")
# A response whose fields stand beside the request's.
_RESPONSE_FIELDS = ("choices", "candidates")
_OPTION_KEYS = (*_RESPONSE_FIELDS, "generations")
_REPLY_KEYS = ("output", "message", "messages")
# Batch jobs and Bedrock's invocation logs wrap each side once more.
_WRAPPERS = ("body", "inputBodyJson", "outputBodyJson")
_KNOWN_IN_OPTION = {
    *("message", "content", "text", "type", "index", "logprobs", "generation_info", "provider_specific_fields"),
    *("finish_reason", "finishReason", "native_finish_reason", "stop_reason", "token_ids", "content_filter_results"),
    *("safetyRatings", "safety_ratings", "citationMetadata", "citation_metadata", "finishMessage", "finish_message"),
    *("logprobsResult", "avgLogprobs", "logprobs_result", "groundingMetadata", "grounding_metadata"),
}


@dataclass(frozen=True)
class LoggedExchange:
    """`own` are the steps that the response holds. Earlier steps are history, which other requests may own.

    `ids` are the log's ids of the calls, by the place of their turn. `refused` says why `own` must not be trained on.
    """

    trace: Trace
    own: tuple[int, ...]
    ids: dict[int, CallIds] = field(default_factory=dict)
    choice: str | None = None
    refused: Dropped | None = None


def sides(row: Json) -> tuple[Json, Any]:
    """The request and the response of a row, each out of its wrappers."""
    request = _unwrapped(first_of(row, *REQUEST_KEYS) or row.get("input"))
    if not isinstance(request, dict):
        request = row
    if row.keys() & set(_RESPONSE_FIELDS):
        return request, {key: row[key] for key in _RESPONSE_FIELDS if key in row}
    return request, _unwrapped(first_of(row, *RESPONSE_KEYS))


def _unwrapped(side: Any) -> Any:
    if isinstance(side, str) and re.match(r"""\s*(\[\s*)?\{\s*["']""", side):
        side = unpack(side, set(), "malformed_record")
    if isinstance(side, dict) and (inner := first_of(side, *_WRAPPERS)):
        return _unwrapped(inner)
    return side


def is_log(row: Json) -> bool:
    """A row of whole messages may have an `output` of some other meaning, which is no response."""
    request, response = sides(row)
    if not request.keys() & set(MESSAGE_KEYS):
        return False
    if request is not row:
        return True
    if "messages" in row and isinstance(response, str):
        return not _ends_with_reply(row["messages"])
    if "messages" in row or "contents" in row:
        return isinstance(response, dict | list) and bool(response)
    return is_list_of_objects(response) or (isinstance(response, dict) and "output" in response)


def _ends_with_reply(messages: Any) -> bool:
    last = unpack(messages, set(), "malformed_record")[-1]
    return last.get("role") not in ("user", "tool") and last.get("type") not in ("human", "tool")


def read_log(row: Json, repairs: set[str]) -> LoggedExchange:
    """A row that holds both a request and its response."""
    request, response = sides(row)
    exchange = read_exchange(request, response, repairs)
    read = (*REQUEST_KEYS, *RESPONSE_KEYS, *_RESPONSE_FIELDS, "input")
    refuse_unread(row, exchange.trace, (*read, "prompt"))
    if request is not row:
        refuse_unread(request, exchange.trace, ("input",))
    return exchange


def read_prompt_completion(row: Json, repairs: set[str]) -> LoggedExchange:
    """TRL trains on the completion alone."""
    exchange = read_log(row, repairs)
    turns = exchange.trace.turns
    if any(turn.role == "system" and (ANSWER in turn.content or "</tools>" in turn.content) for turn in turns):
        raise BadRecord(
            "call_as_text", "the row is already rendered, as by `convert --target`; give the traces instead"
        )
    history = set(exchange.trace.targets) - set(exchange.own)
    masked = [replace(turn, weight=0) if index in history else turn for index, turn in enumerate(turns)]
    return replace(exchange, trace=replace(exchange.trace, turns=tuple(masked)))


def read_exchange(request: Json, response: Any, repairs: set[str]) -> LoggedExchange:
    """The request's conversation, continued by the response."""
    body = read_body(with_settings(request, response, {}), repairs)
    reply = read_reply(response, repairs)
    is_row = "prompt" in request
    if (
        isinstance(response, str)
        and not is_row
        and body.messages[-1].role == "assistant"
        and body.messages[-1:] != reply
    ):
        raise BadRecord("not_a_model_call", "a text follows the model's own turn, as a router's does")
    return exchange_of(body, reply, repairs, may_be_empty=is_row)


def with_settings(request: Json, response: Any, apart: Json) -> Json:
    """The request, with what it lacks of the settings that stand `apart`, or that a Responses body repeats."""
    is_body = isinstance(response, dict) and "output" in response
    found = apart | settings_in(response) if is_body else apart
    if not found:
        return request
    config = request["config"] if isinstance(request.get("config"), dict) else {}
    own = settings_in(request, config) | ({"instructions": True} if read_system(request) else {})
    return request | {key: value for key, value in found.items() if key not in own}


def exchange_of(
    body: LoggedBody, reply: list[Message], repairs: set[str], may_be_empty: bool = False
) -> LoggedExchange:
    history = body.messages
    if reply[: len(history)] == history:  # A graph's output is its whole state.
        reply = reply[len(history) :]
    elif history[-len(reply) :] == reply:  # The logger held the list to which the reply was then added.
        history = history[: -len(reply)]
    if not may_be_empty and not any(message.content.calls or any(message.content.words) for message in reply):
        raise BadRecord("empty_answer", "the response has neither words nor calls")
    start = len(replace(body, messages=history).trace(set()).turns)
    trace, ids = replace(body, messages=[*history, *reply]).trace_with_ids(repairs)
    start = min(start, len(trace.turns) - 1)
    return LoggedExchange(trace, tuple(index for index in trace.targets if index >= start), ids, body.choice)


def read_reply(response: Any, repairs: set[str]) -> list[Message]:
    """The messages of a response in any vendor's shape."""
    messages = _reply(response, repairs)
    if isinstance(response, dict):
        refuse_reason(_reason_in(response), messages)
    return messages


def refuse_reason(reason: Any, reply: list[Message]) -> None:
    """Raises if the reason why the model stopped says that this reply is not all that it wrote."""
    if is_unfinished(reason):
        raise BadRecord("cut_off_reply", f"the reply ended with {reason}")
    if stops_to_call(reason) and not any(message.content.calls for message in reply):
        raise BadRecord("lost_call", f"the reply ended with {reason}, and no call is logged")


def _reply(response: Any, repairs: set[str]) -> list[Message]:
    if not response:
        raise BadRecord("no_response", "the request has no response")
    if isinstance(response, str):
        return read_messages([{"role": "assistant", "content": response}], "messages", repairs)
    if isinstance(response, list):
        for message in response:
            _refuse_unfinished(message)
        return read_messages(response, "output", repairs)
    if response.get("error"):
        raise BadRecord("no_response", f"the request failed: {response['error']!s:.100}")
    _refuse_unfinished(response)
    if "role" in response or langchain.is_langchain(response):
        return read_messages([response], "messages", repairs)
    if isinstance(response.get("content"), dict) and "parts" in response["content"]:  # Google's ADK.
        return _reply({"role": "assistant", **response["content"]}, repairs)
    _refuse_stray_call(response)
    if options := first_of(response, *_OPTION_KEYS):
        return _first_option(options, repairs)
    if inner := first_of(response, *_REPLY_KEYS):
        return read_reply(inner, repairs)
    raise BadRecord("no_response", f"the response holds no message; its keys are {', '.join(list(response)[:8])}")


def _first_option(options: Any, repairs: set[str]) -> list[Message]:
    options = unpack(options, repairs, "malformed_record")
    if isinstance(options[0], list):  # LangChain lists the generations of each prompt of a batch.
        options = options[0]
    if len(options) > 1:
        repairs.add("other_choices_removed")
    option = options[0]
    _refuse_unfinished(option)
    refuse_unknown(option, _KNOWN_IN_OPTION, "a choice")
    message = first_of(option, "message", "content")
    if not isinstance(message, dict):
        raise BadRecord("no_response", "the response holds no whole message")
    reply = read_reply(message if langchain.is_langchain(message) else {"role": "assistant", **message}, repairs)
    refuse_reason(_reason_in(option), reply)
    return reply


def _refuse_stray_call(response: Json) -> None:
    """Around its message, a response holds counts, ids and settings, of which each vendor has its own."""
    for key, value in response.items():
        if key not in (*_OPTION_KEYS, *_REPLY_KEYS, "tools", "metadata") and holds_call(value):
            raise unknown_key(key, "the response")


def _reason_in(part: Json) -> Any:
    reason = first_of(part, "finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
    if reason is None and (part.get("object") == "response" or part.get("type") in ("message", "function_call")):
        reason = part.get("status")
    if reason is None and langchain.is_langchain(part):
        reason = langchain.stop_reason(part)
    return reason or (part.get("generation_info") or {}).get("finish_reason")


def _refuse_unfinished(part: Json) -> None:
    """A reply that was cut short or blocked would teach the model to stop there."""
    if is_unfinished(reason := _reason_in(part)):
        refuse_reason(reason, [])
