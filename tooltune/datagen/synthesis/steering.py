"""How a scenario steers a small teacher, which seldom calls, stops or asks at the right moment by itself."""

import re
from collections.abc import Sequence

from tooltune.datagen.assistant import REPLY
from tooltune.datagen.checks import choices_of, is_said
from tooltune.datagen.judging import REQUESTS
from tooltune.datagen.synthesis.scenarios import Beat, Scenario
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.study import values_by_name
from tooltune.envs.scorers.mentions import mentions
from tooltune.trace import Turn, last_request
from tooltune.utils.files import dumps
from tooltune.utils.similarity import words

_ASK = "The user has not given what the tool needs. Ask for {}, and do nothing else."
# A shorter one may be a count, stand for an enum's value, or be part of any word.
_SHORTEST_CODE = 3
_QUOTED = re.compile(r"""(?<!\w)['"“‘]([^'"“”‘’]+)['"”’](?!\w)""")


def off_menu(
    setting: Setting, scenario: Scenario, beat: Beat, turns: Sequence[Turn], missing: Sequence[str], has_failed: bool
) -> set[str]:
    """The actions that are not offered next. `missing` are the beat's calls that are still to come, in order."""
    tools = set(setting.toolbox.tools)
    if beat.calls and not missing:
        return tools
    if _must_ask(setting, scenario, beat, turns):
        return tools  # It would take a value from its examples, and not ask.
    closed = {*setting.seeds.not_ready(turns), *missing[1:]}
    if scenario.model:  # The seed shows that nothing forbids its calls, and that no other is needed.
        closed = {*missing[1:], *beat.not_yet}
        closed |= tools - set(missing) if setting.rules else set()
    elif setting.rules:
        # Where a rule gives it pause, it would repeat its lookups again and again.
        called = {call.name for turn in turns[last_request(turns) :] for call in turn.calls}
        closed |= unasked(setting, scenario, beat) | (called - set(missing))
        return closed | {REPLY} if _must_look_up(setting, scenario, beat, turns, missing) else closed
    # Nothing forbids the call. The other tools stay, since only a free choice shows that the user asked for this one.
    return closed | {REPLY} if missing and not has_failed else closed


def _must_look_up(
    setting: Setting, scenario: Scenario, beat: Beat, turns: Sequence[Turn], missing: Sequence[str]
) -> bool:
    """Whether the request begins with a lookup. A rule may forbid what follows, but it would decline before it knew."""
    tool = scenario.tool if beat.is_open else next(iter(missing), None)
    habit = setting.seeds.habits.get(tool or "")
    is_due = tool in setting.toolbox.read_only or bool(
        habit and habit.lookups - {call.name for turn in turns for call in turn.calls}
    )
    return is_due and turns[-1].role == "user"


def note(setting: Setting, scenario: Scenario, beat: Beat, turns: Sequence[Turn]) -> str:
    """Unless it is told which values the user has, it asks for an id that only a lookup gives."""
    names = " and ".join(line.partition(":")[0] for line in scenario.values)
    return _ASK.format(f"the {names}" if names else "it") if _must_ask(setting, scenario, beat, turns) else ""


def _must_ask(setting: Setting, scenario: Scenario, beat: Beat, turns: Sequence[Turn]) -> bool:
    """Whether the user has really held the values back, as the beat says."""
    is_meant = setting.assistant.uses_menu and beat.hides_values and not beat.fails
    return is_meant and not _names_a_value(setting, scenario, turns[-1].content)


def unused_value(setting: Setting, beat: Beat, turns: Sequence[Turn]) -> str | None:
    """A number or code of the last request that no call has. The menu ends with the beat's calls, so it may be lost."""
    if not setting.assistant.uses_menu or not beat.calls or setting.rules:
        return None
    used = dumps([call.arguments for turn in turns for call in turn.calls])
    said = [each.text for each in mentions(turns[last_request(turns)].content) if len(each.text) >= _SHORTEST_CODE]
    return next((text for text in said if not is_said(text, used)), None)


def invented_quote(turns: Sequence[Turn]) -> str | None:
    """What the last turn puts in quotation marks, such as a title, although no earlier turn has those words."""
    given = {word for turn in turns[:-1] for word in words(dumps([turn.content, [c.arguments for c in turn.calls]]))}
    return next((each[0] for each in _QUOTED.finditer(turns[-1].content) if set(words(each[1])) - given), None)


def unasked(setting: Setting, scenario: Scenario, beat: Beat) -> set[str]:
    """The writes for which the scenario gives no cause. A strong teacher may know of one."""
    if beat.is_open or setting.is_strong:
        return set()
    habits = setting.seeds.habits
    first = {lookup for tool in beat.calls if tool in habits for lookup in habits[tool].lookups}
    return set(setting.toolbox.tools) - setting.toolbox.read_only - {*first, *beat.calls, *beat.not_yet, scenario.tool}


def subjects(setting: Setting, scenario: Scenario, is_refusal: bool) -> frozenset[str]:
    """What is judged at the end. A weak judge finds many met requests unmet, so the scenario decides where it can."""
    is_unsettled = is_refusal or any(beat.is_open for beat in scenario.beats)
    return setting.judged if setting.is_strong or is_unsettled else setting.judged - {REQUESTS}


def _names_a_value(setting: Setting, scenario: Scenario, text: str) -> bool:
    """Whether it has a number, a date, a code, a quotation, or a known value of the scenario's tool."""
    schemas = setting.toolbox.tools[scenario.tool or ""].parameters.get("properties", {})
    known = {**setting.texts, **values_by_name(setting.records)}
    values = [value for name, schema in schemas.items() for value in choices_of(schema) or known.get(name, ())]
    said = (is_said(each, text) if len(str(each)) >= _SHORTEST_CODE else str(each) in words(text) for each in values)
    return bool(mentions(text)) or '"' in text or any(said)
