"""The teacher in the assistant's part: what it is told, and the two ways of asking it for a step."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from tooltune.datagen.teacher import ask
from tooltune.envs.environment import Asking
from tooltune.envs.questions import TEXT, json_in, json_request, object_of, one_of, transcript
from tooltune.inference.request import Request, Sampling
from tooltune.trace import Call, Json, Reply, Tool, Trace, Turn
from tooltune.utils.files import dumps

_WITH_WORDS = (
    "Use the tools to do what the user asks, within the instructions above. Look up what a tool can tell you, and do "
    "not ask the user for it. Never guess a value: if one is missing, ask for it. Say only what the results show, in "
    "one or two short sentences, in the user's language."
)
_ONLY_CALLS = "Reply to every message with a tool call, and never with words. Give only the values that the user gave."
_EXAMPLES = "These logs of other conversations show how it is done. Their values do not hold in this one."
_NOTE = "(A note from your reviewer, to act on: {})"
_MENU_TASK = (
    "You choose an assistant's next action. Its system prompt: {system}\n\nIts tools:\n{tools}\n\n"
    'An action is JSON: {{"action": "a tool", "arguments": {{...}}}}, or {{"action": "reply to user", "text": "..."}}. '
    "Nothing happens unless a tool is called. Reply only when the request is done, is forbidden or has failed, or "
    "when only the user can tell what is missing."
)
# No tool's name has a space.
REPLY = "reply to user"
_SAMPLING = Sampling(768)
_EXAMPLE_CHARACTERS = 3500


@dataclass(frozen=True)
class Assistant:
    """With `uses_menu`, it picks each action from a list, in JSON. Left to write freely, a small model seldom calls."""

    examples: Sequence[Trace] = ()
    only_calls: bool = False
    uses_menu: bool = False

    def step(
        self, tools: Sequence[Tool], turns: Sequence[Turn], note: str = "", off_menu: Collection[str] = ()
    ) -> Asking[Reply]:
        """Neither the guidance nor the `note`, which follows the last turn, is part of a conversation that is kept."""
        if self.uses_menu:
            return self._from_menu(tools, turns, note, off_menu)
        seen = [replace(turn, thought="") for turn in turns]
        guidance = self._guidance([transcript(each.turns[len(each.system) :]) for each in self.examples])
        if seen[0].role == "system":
            seen[0] = Turn("system", f"{seen[0].content}\n\n{guidance}")
        else:
            seen.insert(0, Turn("system", guidance))
        if note:
            seen[-1] = replace(seen[-1], content=f"{seen[-1].content}\n\n{_NOTE.format(note)}")
        return ask(Request(tuple(tools), tuple(seen), sampling=_SAMPLING, may_continue=True))

    def _guidance(self, examples: list[str]) -> str:
        manner = _ONLY_CALLS if self.only_calls else _WITH_WORDS
        return "\n\n".join([manner, _EXAMPLES, *examples] if examples else [manner])

    def _from_menu(
        self, tools: Sequence[Tool], turns: Sequence[Turn], note: str, off_menu: Collection[str]
    ) -> Asking[Reply]:
        system = "\n".join(turn.content for turn in turns if turn.role == "system")
        listed = "\n".join(dumps(tool.as_written()["function"]) for tool in tools)
        task = _MENU_TASK.format(system=dumps(system), tools=listed)
        guidance = self._guidance([_as_actions(each.turns) for each in self.examples])
        names = [tool.name for tool in tools if tool.name not in off_menu]
        names += [] if names and (self.only_calls or REPLY in off_menu) else [REPLY]
        schema = object_of(action=one_of(*names), arguments={"type": "object"}, text=TEXT)
        schema["required"] = ["action"]
        question = f"Give the next action, as JSON. It is one of: {', '.join(names)}."
        case = "\n\n".join([_as_actions(turns), *([_NOTE.format(note)] if note else []), question])
        reply = yield from ask(json_request(f"{task}\n\n{guidance}", case, schema, _SAMPLING))
        return _read_action(reply, json_in(reply, schema))


def _read_action(reply: Reply, found: Json | None) -> Reply:
    if found is None:
        return replace(reply, calls=None)
    if found["action"] == REPLY:
        return replace(reply, calls=(), content=found.get("text", ""))
    return replace(reply, calls=(Call(found["action"], found.get("arguments", {})),), content="")


def _as_actions(turns: Sequence[Turn]) -> str:
    """Each turn is one line, so that none can pass for another."""
    lines = []
    for turn in turns:
        if turn.role == "assistant":
            actions = [{"action": call.name, "arguments": call.arguments} for call in turn.calls]
            lines += [f"Assistant: {dumps(each)}" for each in actions or [{"action": REPLY, "text": turn.content}]]
        elif turn.role == "user":
            lines.append(f"User: {dumps(turn.content)}")
        elif turn.role == "tool":
            lines.append(f"Result: {' '.join(turn.content.split())}")
    return "\n".join(lines)


def course_of(trace: Trace) -> tuple[str, ...]:
    """The tools that it calls, in order."""
    return tuple(call.name for turn in trace.turns for call in turn.calls)


def examples_among(traces: Sequence[Trace]) -> list[Trace]:
    """Those that differ in their course, shortest first. Half at most, so that the teacher can be tried on the rest."""
    by_course: dict[object, Trace] = {}
    for trace in sorted(traces, key=_size):
        by_course.setdefault(course_of(trace), trace)
    return within_room(by_course.values())[: (len(traces) + 1) // 2]


def within_room(examples: Iterable[Trace]) -> list[Trace]:
    """Those that fit in a prompt together, in their order."""
    chosen: list[Trace] = []
    for trace in examples:
        if sum(map(_size, [*chosen, trace])) <= _EXAMPLE_CHARACTERS:
            chosen.append(trace)
    return chosen


def _size(trace: Trace) -> int:
    return len(transcript(trace.turns[len(trace.system) :]))
