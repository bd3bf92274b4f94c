"""The checks of one assistant step that need no model: its schema, where its values come from, and its truth."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tooltune.envs.scorers.answers import untruth
from tooltune.envs.scorers.mentions import mentions
from tooltune.envs.scorers.values import Given, agree
from tooltune.schema import violation
from tooltune.tools.executor import no_such_tool
from tooltune.tools.results import fields
from tooltune.trace import Call, Reply, Tool, Trace, Turn
from tooltune.utils.files import dumps
from tooltune.utils.similarity import UNSPACED

NOT_A_MESSAGE = "not_a_message"
REFUSED_PROMPT = "refused_prompt"
INVALID_CALL = "invalid_call"
UNGROUNDED = "ungrounded_argument"
UNTRUE_ANSWER = "untrue_answer"
BROKEN_RULE = "broken_rule"
JUDGED_WRONG = "judged_wrong"

# Fewer examples than this show no habit.
ENOUGH_EXAMPLES = 3


@dataclass(frozen=True)
class Fault:
    """Why a conversation or a step is not kept. `turn` is the assistant's reply to blame, if there is one."""

    reason: str
    detail: str
    turn: int | None = None


def reply_fault(reply: Reply, turn: int) -> Fault | None:
    """Whether the teacher's reply is no step at all."""
    if reply.status == "failed":
        return Fault(REFUSED_PROMPT, reply.text)
    if reply.status == "cut_off":
        return Fault(NOT_A_MESSAGE, "the reply was too long, and was cut off", turn)
    if reply.calls is None or not (reply.calls or reply.has_words):
        return Fault(NOT_A_MESSAGE, "the reply was neither words nor a well-formed call", turn)
    return None


def as_step(reply: Reply) -> Turn:
    """Words beside a call are left out, since they may claim what has not happened yet."""
    return Turn("assistant", calls=reply.calls) if reply.calls else Turn("assistant", reply.content.strip())


def step_fault(
    tools: Sequence[Tool], turns: Sequence[Turn], copied: Collection[str] = (), also_given: str = ""
) -> Fault | None:
    """What is wrong with the last turn. `copied` names the arguments whose text is always given word for word."""
    *history, step = turns
    sources = [Turn("system", also_given), *history]
    offered = {tool.name: tool for tool in tools}
    for call in step.calls:
        if call.name not in offered:
            return Fault(INVALID_CALL, no_such_tool(call.name, offered), len(history))
        if broken := violation(offered[call.name].parameters, call.arguments):
            return Fault(INVALID_CALL, f"{call.name}: {broken[1]}", len(history))
        for name, value in _ungrounded(call, sources, tools, copied):
            detail = f"the conversation does not give {dumps(value)} for {name}; look it up, or ask the user"
            return Fault(UNGROUNDED, detail, len(history))
    if step.calls:
        return None
    if found := untruth(step.content, sources, tools, reference=""):
        return Fault(UNTRUE_ANSWER, found.why, len(history))
    return None


def _ungrounded(
    call: Call, history: Sequence[Turn], tools: Sequence[Tool], copied: Collection[str]
) -> Iterator[tuple[str, Any]]:
    given = Given(history, tools, "")
    for name, value in fields(call.arguments):
        if value is None or isinstance(value, bool):
            continue
        if any(given.problems(str(value))) or (name in copied and not is_given(value, history)):
            yield name, value


def is_said(value: Any, text: str) -> bool:
    """Whether the text has the value, with its numbers, dates and codes in any spelling."""
    if wanted := mentions(str(value)):
        found = mentions(text)
        return all(any(agree(one, other) for other in found) for one in wanted)
    return str(value).casefold() in text.casefold()


def users_words(turns: Iterable[Turn]) -> str:
    """All that the user said, with Chinese and Japanese characters set apart as words."""
    return UNSPACED.sub(r" \g<0> ", " ".join(turn.content for turn in turns if turn.role == "user"))


def is_given(value: Any, turns: Iterable[Turn]) -> bool:
    return any(is_said(value, turn.content) for turn in turns)


def copied_arguments(traces: Iterable[Trace], share: float = 1) -> frozenset[str]:
    """The arguments without an enum whose text is taken word for word from the conversation, in this share of calls."""
    uses: Counter[str] = Counter()
    copies: Counter[str] = Counter()
    enums = set()
    for trace in traces:
        for tool in trace.tools:
            enums |= {name for name, schema in tool.parameters.get("properties", {}).items() if choices_of(schema)}
        for place, turn in enumerate(trace.turns):
            for name, value in fields([call.arguments for call in turn.calls]):
                uses[name] += 1
                copies[name] += isinstance(value, str) and not mentions(value) and is_given(value, trace.turns[:place])
    return frozenset(name for name in uses if copies[name] >= max(ENOUGH_EXAMPLES, share * uses[name])) - enums


def choices_for(tool: Tool, name: str) -> list[Any]:
    return choices_of(tool.parameters.get("properties", {}).get(name))


def choices_of(schema: Any) -> list[Any]:
    """The values of an enum, also of one in an array or a union."""
    if not isinstance(schema, dict):
        return []
    inner = [schema.get("items"), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    own = [value for value in schema.get("enum", ()) if value is not None]
    return own + [value for each in inner for value in choices_of(each)]
