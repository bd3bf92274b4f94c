"""What a few real traces show: how users write, which values they know, and what the assistant always does first."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tooltune.datagen.checks import BROKEN_RULE, ENOUGH_EXAMPLES, Fault, copied_arguments, is_given, is_said
from tooltune.envs.reference import recorded_calls
from tooltune.errors import UsageError
from tooltune.tools.results import fields, is_error
from tooltune.trace import Call, Json, Tool, Trace, Turn, last_request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Action:
    """A call with its result."""

    call: Call
    result: str
    failed: bool = False


@dataclass(frozen=True)
class Habit:
    """What comes before a call: the tools that were called about one of its values, and the arguments whose value was
    agreed: the assistant told it and the user replied, or the user gave it in reply to the assistant."""

    lookups: frozenset[str]
    told: frozenset[str]

    @classmethod
    def before(cls, call: Call, history: Sequence[Turn]) -> "Habit":
        values = [value for _, value in fields(call.arguments)]
        lookups = {
            each.call.name
            for each in recorded_calls(Trace("", (), tuple(history)))
            for value in values
            if value in each.call.arguments.values() or (each.result and is_said(value, each.result.content))
        }
        last_reply = last_request(history)
        words = [turn for turn in history[:last_reply] if turn.role == "assistant"]
        words += [history[last_reply]] if words else []
        told = {name for name, value in call.arguments.items() if is_given(value, words)}
        return cls(frozenset(lookups - {call.name}), frozenset(told))


class Seeds:
    """There may be none."""

    def __init__(self, traces: Sequence[Trace], tools: Sequence[Tool]) -> None:
        offered = {tool.name for tool in tools}
        called = {call.name for trace in traces for turn in trace.turns for call in turn.calls}
        if called and not called & offered:
            raise UsageError(f"The seeds call none of these tools, but {min(called)}. Give seeds that use them.")
        self.traces = [
            replace(trace, tools=tuple(tools))
            for trace in traces
            if all(call.name in offered for turn in trace.turns for call in turn.calls)
        ]
        if left_out := len(traces) - len(self.traces):
            unknown = ", ".join(sorted(called - offered))
            log.warning("%d seeds are not used, since they call tools that are not offered: %s.", left_out, unknown)
        systems = Counter(turn.content for trace in traces for turn in trace.system)
        self.system = next((text for text, _ in systems.most_common(1)), "")
        turns = [turn for trace in self.traces for turn in trace.turns]
        self.messages = list(dict.fromkeys(turn.content for turn in turns if turn.role == "user"))
        replies = [turn for turn in turns if turn.role in ("assistant", "tool")]
        # A job such as routing: every reply is a call, and none gets a result.
        self.only_calls = bool(replies) and all(turn.calls for turn in replies)
        self.only_calls &= len(replies) >= ENOUGH_EXAMPLES
        self.copied = copied_arguments(self.traces)

    def calls(self, tool: str | None = None) -> Iterator[tuple[Call, tuple[Turn, ...]]]:
        """Each call, or each of one tool, with the turns before it."""
        for trace in self.traces:
            for each in recorded_calls(trace):
                if tool in (None, each.call.name):
                    yield each.call, trace.turns[: each.step]

    @cached_property
    def actions(self) -> list[Action]:
        return [action for trace in self.traces for action in actions_in(trace)]

    @cached_property
    def said(self) -> dict[str, list[Json]]:
        """For each call of a tool, the arguments that its user had to say, to it and to the calls that led to it."""
        found: dict[str, list[Json]] = {}
        for call, history in self.calls():
            lookups = Habit.before(call, history).lookups
            calls = [*(each for turn in history for each in turn.calls if each.name in lookups), call]
            arguments = {name: value for each in calls for name, value in each.arguments.items()}
            said = {name: value for name, value in arguments.items() if not was_looked_up(value, history)}
            found.setdefault(call.name, []).append(said)
        return found

    def leading_to(self, tool: str) -> set[str]:
        """The tools that come before a call of this one in some seed, and are about one of its values."""
        return {name for call, history in self.calls(tool) for name in Habit.before(call, history).lookups}

    def requests_for(self, tool: str) -> list[str]:
        """The first messages of the seeds whose last call is of this tool, and succeeds."""
        found = []
        for trace in self.traces:
            last = list(recorded_calls(trace))[-1:]
            # After an earlier request with calls, the first message is about something else.
            is_one_request = not any(turn.calls for turn in trace.turns[: last_request(trace.turns)])
            if is_one_request and any(each.call.name == tool and not has_failed(each.result) for each in last):
                found += [turn.content for turn in trace.turns if turn.role == "user"][:1]
        return list(dict.fromkeys(found))

    @cached_property
    def habits(self) -> dict[str, Habit]:
        """What every call of a tool has before it, for the tools that are called often enough to tell."""
        seen: dict[str, list[Habit]] = {}
        for call, history in self.calls():
            seen.setdefault(call.name, []).append(Habit.before(call, history))
        return {
            tool: Habit(
                frozenset.intersection(*(each.lookups for each in habits)),
                frozenset.intersection(*(each.told for each in habits)),
            )
            for tool, habits in seen.items()
            if len(habits) >= ENOUGH_EXAMPLES
        }

    def not_ready(self, history: Sequence[Turn]) -> list[str]:
        """The tools whose habit any call would break here, whatever its values."""
        called = {call.name for turn in history for call in turn.calls}
        spoke = any(turn.role == "assistant" and turn.has_words for turn in history)
        return [tool for tool, habit in self.habits.items() if habit.lookups - called or (habit.told and not spoke)]

    def broken_habit(self, call: Call, history: Sequence[Turn]) -> Fault | None:
        if (habit := self.habits.get(call.name)) is None:
            return None
        kept = Habit.before(call, history)
        for tool in sorted(habit.lookups - kept.lookups):
            return Fault(BROKEN_RULE, f"call {tool} and read its result before {call.name}", len(history))
        for name in sorted((habit.told & call.arguments.keys()) - kept.told):
            return Fault(
                BROKEN_RULE, f"tell the user the {name}, and wait for a reply, before {call.name}", len(history)
            )
        return None


def actions_in(trace: Trace) -> list[Action]:
    recorded = recorded_calls(trace)
    return [Action(each.call, each.result.content, has_failed(each.result)) for each in recorded if each.result]


def has_failed(result: Turn | None) -> bool:
    return result is not None and is_error(result.content, result.failed)


def was_looked_up(value: object, history: Sequence[Turn]) -> bool:
    """Whether a result had the value before any user did."""
    sources = (turn.role for turn in history if turn.role in ("user", "tool") and is_said(value, turn.content))
    return next(sources, "user") == "tool"
