"""From the spans of one trace to its model calls, each with its whole conversation.

Spans around a model call show the question and the last answer, and would teach a model to answer without calling.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tooltune.credentials import Contents
from tooltune.data_prep.ledger import Record
from tooltune.data_prep.readers.bodies import LoggedBody, read_body, refuse_unread
from tooltune.data_prep.readers.logs import LoggedExchange, exchange_of, read_reply, refuse_reason, with_settings
from tooltune.data_prep.readers.spans import conventions
from tooltune.data_prep.readers.spans.span import Span, opened
from tooltune.messages.chat import Message
from tooltune.messages.faults import BadRecord, Dropped, attempt
from tooltune.messages.parts import Content, LoggedResult, read_result, read_text
from tooltune.messages.tools import read_tools
from tooltune.trace import Json, Trace

T = TypeVar("T")

# These say that one form of a request or response is of no use. Any other reason holds for its other forms too.
_OF_THE_FORM = {"malformed_record", "unknown_role", "unknown_key", "no_response", "no_content", "unknown_format"}
_WRAPS = Dropped("not_a_model_call", "it wraps other spans of model calls")


@dataclass(eq=False)
class _ModelCall:
    record: Record
    span: Span
    body: LoggedBody | Dropped
    reply: list[Message] | Dropped
    left_out: Dropped | None = None

    @property
    def fault(self) -> Dropped | None:
        return next((side for side in (self.left_out, self.body, self.reply) if isinstance(side, Dropped)), None)

    @property
    def calls(self) -> list[Any]:
        return [] if isinstance(self.reply, Dropped) else [call for each in self.reply for call in each.content.calls]


def model_calls(spans: Sequence[tuple[Record | None, Span]]) -> Iterator[tuple[Record, LoggedExchange | Dropped]]:
    """What becomes of each record. Spans that are no model's come without one, as context."""
    by_id: dict[str, Span] = {}
    owners = []
    for record, span in sorted(spans, key=lambda each: (each[0] is None, each[1].start, each[1].id)):
        if span.id and span.id in by_id:
            _merge(by_id[span.id], span)
            if record:
                yield record, Dropped("duplicate", "another record has the same span")
            continue
        by_id[span.id or f"#{len(by_id)}"] = span
        if record:
            owners.append((record, span))
    calls = sorted((_read(record, span) for record, span in owners), key=lambda call: call.span.start)
    _leave_wrappers_out(calls, by_id)
    tool_spans = sorted((span for span in by_id.values() if span.kind == "tool"), key=lambda span: span.start)
    for place, call in enumerate(calls):
        attempt(_restore_history, call, calls[:place], tool_spans)
    outcomes = [call.fault or attempt(_exchange, call, calls, by_id) for call in calls]
    traces = [outcome.trace for outcome in outcomes if isinstance(outcome, LoggedExchange)]
    for call, outcome in zip(calls, outcomes, strict=True):
        is_summary = isinstance(outcome, LoggedExchange) and any(_skips_steps(outcome.trace, other) for other in traces)
        yield call.record, _WRAPS if is_summary else outcome


def _merge(span: Span, twin: Span) -> None:
    """A span may be logged twice, once without its content, or have its events sent apart."""
    span.input, span.output = span.input or twin.input, span.output or twin.output
    span.parent, span.start = span.parent or twin.parent, span.start or twin.start
    span.attributes = twin.attributes | span.attributes
    span.settings = [*span.settings, *twin.settings]
    if new := [event for event in twin.events if event not in span.events]:
        span.events = sorted([*span.events, *new], key=lambda event: event.time)


def _read(record: Record, span: Span) -> _ModelCall:
    def body(request: Json) -> LoggedBody:
        found = read_body(with_settings(request, opened(span.output), conventions.settings_of(span)), record.repairs)
        refuse_unread(request, Trace("", (), ()), ("input", "prompt"))
        return found

    def reply(response: Any) -> list[Message]:
        messages = read_reply(response, record.repairs)
        refuse_reason(conventions.finish_reason(span), messages)
        return messages

    request = attempt(_first_readable, conventions.requests_in(span), body, "request")
    response = attempt(_first_readable, conventions.responses_in(span), reply, "response")
    failed = Dropped("no_response", f"the call failed: {span.error:.100}") if span.error else None
    return _ModelCall(record, span, request, response, failed)


def _first_readable(forms: Iterator[Any], read: Callable[[Any], T], side: str) -> T:
    first = None
    for form in forms:
        outcome = attempt(read, form)
        if not isinstance(outcome, Dropped):
            return outcome
        if outcome.reason not in _OF_THE_FORM:
            raise BadRecord(outcome.reason, outcome.detail)
        first = first or outcome
    first = first or Dropped("no_content", f"the span holds no messages of the model's {side}")
    raise BadRecord(first.reason, first.detail)


def _ancestors(span: Span, by_id: dict[str, Span]) -> Iterator[Span]:
    """Up to a tool's span: what a tool asks a model is a conversation of its own."""
    seen = {span.id}
    while (parent := by_id.get(span.parent)) and parent.id not in seen and parent.kind != "tool":
        seen.add(parent.id)
        yield (span := parent)


def _leave_wrappers_out(calls: list[_ModelCall], by_id: dict[str, Span]) -> None:
    """Two instrumentations may log one call, one inside the other. The outer one counts if only it can be read."""
    inside: dict[str, list[_ModelCall]] = {}
    for call in calls:
        for ancestor in _ancestors(call.span, by_id):
            inside.setdefault(ancestor.id, []).append(call)
    for call in sorted(calls, key=lambda each: len(inside.get(each.span.id, ()))):
        inner = inside.get(call.span.id, [])
        is_one_call = sum(each.span.id not in inside for each in inner) == 1
        unread = all(each.fault and each.fault.reason in (*_OF_THE_FORM, "duplicate") for each in inner)
        if is_one_call and not call.fault and (unread or (call.calls and not any(each.calls for each in inner))):
            for each in inner:
                each.left_out = Dropped("duplicate", "the span around it has the same call")
        elif inner and not (is_one_call and unread):  # Where neither can be read, each keeps its own reason.
            call.left_out = _WRAPS


def _restore_history(call: _ModelCall, earlier: list[_ModelCall], tool_spans: list[Span]) -> None:
    """Some frameworks log only what is new in a request, or lose the calls in its history, or log none of it."""
    if call.left_out or isinstance(call.reply, Dropped):
        return
    sound = [each for each in reversed(earlier) if not each.fault]
    if isinstance(call.body, LoggedBody):
        new = _unanswering(call.body.messages)
        new = _without_earlier_results(new, next((each for each in sound if each.calls), None))
        ids = {result.call_id for message in new for result in message.content.results} - {None, ""}
        fitting = (each for each in sound if new and ids <= {logged.id for logged in each.calls} and each.calls)
        previous = next((each for each in fitting if ids or _asked(each.body) == _asked(call.body)), None)
    elif call.body.reason == "no_content" and call.span.start and call.span.parent:
        previous = next((each for each in sound if each.span.parent == call.span.parent), None)
        between = [span for span in tool_spans if previous and previous.span.start <= span.start <= call.span.start]
        new = [_result_of(span, previous) for span in between if previous and span.parent == call.span.parent]
        if previous and not new and not call.calls:  # The user may have spoken between two answers.
            return
    else:
        return
    if previous and isinstance(previous.body, LoggedBody) and isinstance(previous.reply, list):
        call.record.repairs.add("history_restored")
        call.body = replace(previous.body, messages=[*previous.body.messages, *previous.reply, *new])
        if not new:  # The two spans are pieces of one reply.
            call.body, call.reply = previous.body, [replace(each, piece=True) for each in previous.reply + call.reply]
            previous.left_out = Dropped("duplicate", "a later span has the rest of the same reply")


def _unanswering(messages: list[Message]) -> list[Message]:
    """The results at the end of a request, if no call stands before them."""
    start = len(messages)
    while start and messages[start - 1].content.results:
        start -= 1
    return [] if start and messages[start - 1].content.calls else messages[start:]


def _without_earlier_results(results: list[Message], previous: _ModelCall | None) -> list[Message]:
    """Where a request has lost the calls of several rounds, the results of all those rounds stand together."""
    if previous is None or not isinstance(previous.body, LoggedBody) or len(results) <= len(previous.calls):
        return results
    earlier = results[: -len(previous.calls)]
    known = [message for message in previous.body.messages if message.content.results]
    return results[len(earlier) :] if known[-len(earlier) :] == earlier else results


def _asked(body: LoggedBody | Dropped) -> list[list[str]]:
    messages = body.messages if isinstance(body, LoggedBody) else []
    return [message.content.words for message in messages if message.role == "user" and not message.content.results]


def _result_of(span: Span, previous: _ModelCall) -> Message:
    """A tool's span as the result of the call with its name and its arguments."""
    given, output = opened(span.input), opened(span.output)
    (logged,) = [
        each
        for each in previous.calls
        if each.call.name == span.name and given in (each.call.arguments, {"input": each.call.arguments})
    ]
    if isinstance(output, dict) and output.keys() == {"content"}:
        output = output["content"]
    return Message("tool", Content(results=[LoggedResult(read_result(output), logged.id, span.name, bool(span.error))]))


def _exchange(call: _ModelCall, calls: list[_ModelCall], by_id: dict[str, Span]) -> LoggedExchange:
    body, reply = call.body, call.reply
    assert isinstance(body, LoggedBody) and isinstance(reply, list)
    above = list(_ancestors(call.span, by_id))
    if above and not body.system and not any(message.role == "system" for message in body.messages):
        body = replace(body, system=_instructions(above[0], body))
    # Only a conversation with calls is given tools. A router or a summariser in the same trace had none.
    called = {logged.call.name for message in (*body.messages, *reply) for logged in message.content.calls}
    if called and not body.tools:
        offers = [read_tools(conventions.settings_of(span).get("tools"), set()) for span in above]
        offers += [each.body.tools for each in calls if isinstance(each.body, LoggedBody)]
        if tools := next((tools for tools in offers if called <= {tool.name for tool in tools}), None):
            call.record.repairs.add("tools_from_another_span")
            body = replace(body, tools=tools)
    return exchange_of(body, reply, call.record.repairs)


def _instructions(parent: Span, body: LoggedBody) -> str:
    """Those of the agent's span, if it was asked the same."""
    given = opened(parent.input)
    asked = "\n".join(next(iter(_asked(body)), ()))
    if not asked or asked not in Contents(given).text:
        return ""
    own = given.get("system") if isinstance(given, dict) else None
    return read_text(conventions.settings_of(parent).get("instructions") or own or "")


def _skips_steps(trace: Trace, other: Trace) -> bool:
    """Whether the trace gives the other's last answer straight after the same question, with no call between."""
    last = trace.turns[-1]
    if last.calls or len(trace.turns) < 2 or trace.turns[-2].role != "user" or other.turns[-1].content != last.content:
        return False
    return (
        other.turns[-2].role == "tool" and trace.turns[-2] == [turn for turn in other.turns if turn.role == "user"][-1]
    )
