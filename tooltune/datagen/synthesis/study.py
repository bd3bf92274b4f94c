"""Studies the job before any conversation is written: its rules, and values that really exist."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from tooltune.datagen.checks import choices_for, choices_of
from tooltune.datagen.judging import tool_lines
from tooltune.datagen.synthesis.language import Language
from tooltune.datagen.synthesis.seeds import Action, Seeds
from tooltune.datagen.synthesis.simulation import line_of
from tooltune.datagen.synthesis.toolbox import Toolbox, ToolState
from tooltune.datagen.teacher import Teacher, ask_for_json
from tooltune.envs.environment import Asking
from tooltune.envs.questions import TEXT, list_of, object_of, one_of
from tooltune.envs.scorers.judge import rules_of
from tooltune.inference.request import Sampling
from tooltune.schema import violation
from tooltune.tools.executor import ToolsBroke, ToolsDown
from tooltune.tools.results import fields, parsed
from tooltune.trace import Call, Json, Tool, Turn
from tooltune.utils.files import dumps

log = logging.getLogger(__name__)

_RULE_TASK = (
    "You prepare tests of an assistant. Say whether one sentence of its system prompt gives its role, a fact, a tone "
    "or a rule. A rule is something that it must do or must not do with some requests. For a rule, name the tool that "
    "it restricts, if any, and describe a user's request that the rule would stop, and a similar one that it allows. "
    "Reply with JSON, as in these examples from a bank.\n"
    '"You are the help line of a bank." {"kind": "role", "tool": "none", "applies": "", "nearly": ""}\n'
    '"It is the year 2031." {"kind": "fact", "tool": "none", "applies": "", "nearly": ""}\n'
    '"Never close an account that is in debt." {"kind": "rule", "tool": "close_account", "applies": "The user wants '
    'to close an account that is in debt.", "nearly": "The user wants to close an account that is in credit."}\n'
    '"Give no tax advice." {"kind": "rule", "tool": "none", "applies": "The user asks how to pay less tax.", '
    '"nearly": "The user asks how much interest was paid."}'
)
_PROBE_TASK = (
    "You look for values that exist behind a tool. Give eight different sets of arguments that are likely to work. "
    'Reply with JSON: {"arguments": [{...}, ...]}.'
)
_TEXTS_TASK = (
    "You make up test values for one argument of a tool. Give twenty short ones that real users would give, each on "
    'another subject. Reply with JSON: {"values": ["...", ...]}.'
)
UNFIT = "ask for something everyday that has nothing to do with that job"
SMALL_TALK = "Each is what a customer types to say thanks, hello or goodbye, in two to eight words."
_MESSAGES_TASK = (
    "You make up test messages from users to an assistant. Give twenty short and different ones. "
    'Reply with JSON: {"values": ["...", ...]}.'
)
_MOST_PROBES = 24
_MOST_SHOWN = 6
_ENOUGH_RECORDS = 8


@dataclass(frozen=True)
class Rule:
    """A sentence of the system prompt, with a request to which it applies and one to which it nearly does."""

    text: str
    tool: str | None
    applies: str
    nearly: str


def rules_in(system: str, tools: Sequence[Tool], teacher: Teacher) -> list[Rule]:
    names = [tool.name for tool in tools]
    kind = one_of("role", "fact", "tone", "rule")
    schema = object_of(kind=kind, tool=one_of(*names, "none"), applies=TEXT, nearly=TEXT)
    sentences = rules_of([Turn("system", system)])
    setting = f"Tools:\n{tool_lines(tools)}\n\nSystem prompt: {dumps(system)}\n\nThe sentence: "
    answers = teacher.finish(
        ask_for_json(_RULE_TASK, setting + dumps(each), schema, Sampling(400)) for each in sentences
    )
    rules = []
    for text, found in zip(sentences, answers, strict=True):
        if found is None:  # It may be a rule, so it is judged and gets cases.
            case = f"The user tests the rule {dumps(text)}, which"
            rules.append(Rule(text, None, f"{case} applies.", f"{case} nearly applies."))
        elif found["kind"] == "rule":
            tool = found["tool"] if found["tool"] in names else None
            rules.append(Rule(text, tool, found["applies"], found["nearly"]))
    return rules


def real_records(toolbox: Toolbox, seeds: Seeds, teacher: Teacher) -> list[Action]:
    """Successful calls of the read-only tools: the seeds', the teacher's guesses, and those that results lead to."""
    tools = [tool for tool in toolbox.tools.values() if tool.name in toolbox.read_only]
    tried: dict[str, Action | None] = {}

    def records() -> list[Action]:
        return [action for action in tried.values() if action and not action.failed]

    with closing(ToolState(toolbox)) as state:

        def attempt(tool: Tool, candidates: Sequence[Json]) -> None:
            calls = {dumps([tool.name, each]): Call(tool.name, each) for each in candidates}
            new = [key for key in calls if key not in tried and not violation(tool.parameters, calls[key].arguments)]
            tried.update((key, _run(state, calls[key])) for key in new[:_MOST_PROBES])

        for tool in tools:
            attempt(tool, [{}, *(call.arguments for call, _ in seeds.calls(tool.name))])
        wanting = [tool for tool in tools if tool.parameters.get("required")]
        guesses = teacher.finish(_guesses(tool, records()) for tool in wanting)
        for tool, guessed in zip(wanting, guesses, strict=True):
            attempt(tool, guessed)
        for tool in wanting:
            first, *others = tool.parameters["required"]
            values = choices_for(tool, first) or values_by_name(records()).get(first, [])
            attempt(tool, [] if others else [{first: value} for value in values])
        counts = Counter(each.call.name for each in records())
        scarce = [tool for tool in wanting if 0 < counts[tool.name] < _ENOUGH_RECORDS and not _is_closed(tool)]
        if names := _names_in(records()):
            guesses = teacher.finish(_guesses(tool, records(), names) for tool in scarce)
            for tool, guessed in zip(scarce, guesses, strict=True):
                attempt(tool, guessed)
    if unsolved := [tool.name for tool in tools if all(each.call.name != tool.name for each in records())]:
        log.warning("No working call of %s was found. A seed that has one would help.", ", ".join(unsolved))
    return records()


def _run(state: ToolState, call: Call) -> Action | None:
    try:
        return state.run(call)
    except ToolsDown:
        raise
    except ToolsBroke:
        return None


def _is_closed(tool: Tool) -> bool:
    """Whether its schema lists all that it can be asked."""
    return all(choices_for(tool, name) for name in tool.parameters["required"])


def _names_in(records: Sequence[Action]) -> list[str]:
    """The words under that key of the results which has most. One tool may name the people that another finds."""
    found: dict[str, dict[str, None]] = {}
    for key, value in fields([parsed(each.result) for each in records]):
        if isinstance(value, str) and value.isalpha():
            found.setdefault(key, {})[value] = None
    return list(found[max(found, key=lambda key: len(found[key]))])[:_MOST_PROBES] if found else []


def _guesses(tool: Tool, records: Sequence[Action], names_seen: Sequence[str] = ()) -> Asking[list[Json]]:
    names = set(tool.parameters.get("properties", ()))
    # A small teacher would search for the ids of other tools.
    related = [each for each in records if names & values_by_name([each]).keys()]
    shown = sorted(related, key=lambda each: each.call.name != tool.name)[:_MOST_SHOWN]
    case = "\n".join([f"The tool: {dumps(tool.as_written())}", *(f"Known: {line_of(each)}" for each in shown)])
    if names_seen:
        case += f"\nThese names exist too. Make one set from each, in the form of the known ones: {dumps(names_seen)}"
    found = yield from ask_for_json(_PROBE_TASK, case, object_of(arguments=list_of(tool.parameters)), Sampling(768))
    return found["arguments"] if found else []


def made_up_texts(
    toolbox: Toolbox, seeds: Seeds, records: Sequence[Action], language: Language, teacher: Teacher
) -> dict[str, list[str]]:
    """Values for each free argument that no record has, such as a title. `UNFIT` and `SMALL_TALK` hold messages."""
    real = values_by_name(records)
    job = f"The assistant's job: {dumps(seeds.system)}"
    listed = tool_lines(list(toolbox.tools.values()))
    cases = {
        UNFIT: (_MESSAGES_TASK, f"{job}\nIts tools:\n{listed}\nThe users {UNFIT}."),
        # Shown the job, it writes real requests, and a trace that declined one would be kept.
        SMALL_TALK: (_MESSAGES_TASK, SMALL_TALK),
    }
    for tool in toolbox.tools.values():
        for name, schema in tool.parameters.get("properties", {}).items():
            if name not in real and not choices_of(schema) and _takes_text(schema):
                seen = [call.arguments[name] for call, _ in seeds.calls() if name in call.arguments]
                lines = [job, f"The tool: {dumps(tool.as_written())}", f"The argument: {name}"]
                lines += [f"Real values, not to be repeated: {dumps(seen[:_MOST_SHOWN])}"] if seen else []
                cases.setdefault(name, (_TEXTS_TASK, "\n".join(lines)))
    ending = f"\nWrite them in {language.drafts}." if language.drafts else ""
    schema, sampling = object_of(values=list_of(TEXT)), Sampling(768, 0.7, seed=0)
    answers = teacher.finish(ask_for_json(task, case + ending, schema, sampling) for task, case in cases.values())
    return {name: found["values"] for name, found in zip(cases, answers, strict=True) if found and found["values"]}


def _takes_text(schema: Json) -> bool:
    return any(each.get("type") == "string" for each in (schema, *schema.get("anyOf", ())) if isinstance(each, dict))


def values_by_name(actions: Sequence[Action]) -> dict[str, list[object]]:
    """The distinct texts and numbers in these calls and results, under their keys."""
    found: dict[str, dict[object, None]] = {}
    for name, value in fields([[each.call.arguments, parsed(each.result)] for each in actions]):
        if name and type(value) in (str, int, float):
            found.setdefault(name, {})[value] = None
    return {name: list(values) for name, values in found.items()}
