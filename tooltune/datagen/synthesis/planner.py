"""Draws scenarios. What has been covered least goes first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta
from random import Random

from tooltune.datagen.synthesis.rule_cases import invented_case, reworded_case, side_of
from tooltune.datagen.synthesis.scenarios import Beat, Kind, Scenario, Wish, features_of, in_words
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.study import SMALL_TALK, UNFIT
from tooltune.datagen.synthesis.values import Values, spelt_out
from tooltune.datagen.synthesis.variations import Variations, swapped
from tooltune.envs.scorers.mentions import mentions
from tooltune.tools.results import fields, parsed
from tooltune.trace import Call, Json, Tool
from tooltune.utils.files import dumps

# How often each is drawn, among those that the job allows.
_WEIGHTS = {
    Kind.VARIATION: 60,
    Kind.ONE_CALL: 22,
    Kind.RULE_APPLIES: 16,
    Kind.CHAIN: 12,
    Kind.FOLLOW_UP: 12,
    Kind.MISSING: 10,
    Kind.RULE_NEARLY: 8,
    Kind.PARALLEL: 8,
    Kind.NO_FIT: 6,
    Kind.ERROR: 5,
    Kind.CORRECTION: 4,
    Kind.RELATIVE_DATE: 4,
    Kind.SMALL_TALK: 4,
    Kind.CONFIRMATION: 3,
    Kind.CHANGE_OF_MIND: 3,
}
_WITHOUT_WORDS = (Kind.ONE_CALL, Kind.FOLLOW_UP, Kind.CORRECTION, Kind.RELATIVE_DATE)
_PLAIN_REQUESTS = (Kind.ONE_CALL, Kind.CHAIN, Kind.FOLLOW_UP, Kind.MISSING, Kind.CORRECTION)
_PERSONAS = [
    "You write as the real users do, with their slips and fillers.",
    "You write as the real users do, with their slips and fillers.",
    "You are in a hurry, and write only a few words.",
    "You are polite, and write a whole sentence.",
    "You describe your problem, and do not say what should be done about it.",
    "You put it as a question.",
    "You write casually, without capitals.",
]
_HELD_OUT_PERSONAS = ["You are annoyed.", "You first say why you need it.", "You write formally.", "You are hesitant."]
_ASK = "Ask for just that, and give the values that you know."
_HOLD_BACK = (
    "Say what you want, and give the values that you know. End by telling the assistant not to act yet, but to check "
    "with you first."
)
# The share of a small teacher's plain requests that are taken from a list of wordings.
_LISTED = 0.8


class Planner:
    """`effort` counts the scenarios that aimed at each kind, rule, tool and feature."""

    def __init__(self, setting: Setting, held_out: bool) -> None:
        self.effort: Counter[str] = Counter()
        self._setting = setting
        self._tools = setting.toolbox.tools
        self._held_out = held_out
        self._values = Values(setting)
        self._today = next(_dates_in(setting.system), None)
        self._links = list(self._find_links())
        self._variations = Variations(setting, self._values)
        self._wishes: Counter[tuple[str, ...]] = Counter()
        # Held-out tasks are to have wordings of their own.
        self._borrows_words = setting.assistant.uses_menu and not held_out
        self._cases = setting.cases if self._borrows_words else {}
        self._restricted = {rule.tool for rule in self._cases}
        suited = {kind: self._suited_to(kind) for kind in _WEIGHTS}
        self._suited = {kind: tools for kind, tools in suited.items() if tools}

    def draw(self, rng: Random) -> Scenario:
        kind = min(self._suited, key=lambda each: (self.effort[each] + 0.5) / _WEIGHTS[each])
        if kind is Kind.VARIATION:
            if (scenario := self._variations.draw(rng)) is None:
                del self._suited[kind]
                return self.draw(rng)
        elif kind in (Kind.RULE_APPLIES, Kind.RULE_NEARLY):
            scenario = self._about_a_rule(kind, rng)
        elif kind in (Kind.NO_FIT, Kind.SMALL_TALK):
            scenario = self._without_a_call(kind, rng)
        elif (name := self._least(self._suited[kind], rng)) in self._restricted:
            # Only a seed shows when this write is allowed.
            rule = rng.choice([each for each in self._cases if each.tool == name])
            scenario = replace(reworded_case(rule, self._cases[rule], self._variations, rng), aims=(name,))
        else:
            scenario = self._about_a_tool(kind, self._tools[name], rng)
        aims = (kind, *scenario.aims)
        self.effort.update(aims)
        # A small teacher borrows from its examples, so they had better be about the same thing.
        seeds = self._setting.seeds
        real = seeds.requests_for(scenario.tool or "") or ([] if self._setting.assistant.uses_menu else seeds.messages)
        shown = tuple(text[:300] for text in rng.sample(real, min(3, len(real))))
        return replace(scenario, manner=self._manner(rng), real_messages=shown, seed=rng.getrandbits(31), aims=aims)

    def _least(self, aims: Sequence[str], rng: Random) -> str:
        return min(rng.sample(aims, len(aims)), key=self.effort.__getitem__)

    def _suited_to(self, kind: Kind) -> list[str]:
        """The tools about which such a conversation can be. With none, the kind is left out."""
        setting = self._setting
        tools = list(self._tools)
        if kind is Kind.VARIATION:
            return tools if self._borrows_words else []
        if setting.seeds.only_calls and kind not in _WITHOUT_WORDS:
            return []
        match kind:
            case Kind.RULE_APPLIES | Kind.RULE_NEARLY:
                return tools if setting.rules else []
            case Kind.CHAIN:
                return list(dict.fromkeys(target for _, target, _ in self._links))
            case Kind.MISSING | Kind.PARALLEL:
                return [name for name in tools if self._tools[name].parameters.get("required")]
            case Kind.CORRECTION:
                harmless = tools if setting.seeds.only_calls else setting.toolbox.read_only
                return [name for name in tools if name in harmless and self._tools[name].parameters.get("properties")]
            case Kind.CONFIRMATION | Kind.CHANGE_OF_MIND:
                return [name for name in tools if name not in setting.toolbox.read_only]
            case Kind.RELATIVE_DATE:
                return [name for name in tools if self._today and self._date_argument(self._tools[name])]
            case Kind.ERROR:  # When a task is scored, no tool gives a simulated error.
                real = [name for name in self._suited_to(Kind.MISSING) if name in setting.toolbox.runnable]
                return real + [name for name in tools if name not in setting.toolbox.runnable and not self._held_out]
        return tools

    def _find_links(self) -> Iterator[tuple[str, str, str]]:
        """Each tool whose result has an argument of another, that other tool, and the argument."""
        setting = self._setting
        results = [each for each in (*setting.records, *setting.seeds.actions) if not each.failed]
        gives = {
            (each.call.name, key): None
            for each in results
            for key, _ in fields(parsed(each.result))
            if key not in each.call.arguments
        }
        for source, key in gives:
            for name, tool in self._tools.items():
                # A small teacher cannot ask for a write and what follows it, unless a seed shows how.
                is_easy = source in setting.toolbox.read_only or not setting.assistant.uses_menu
                needs_it = name != source and key in tool.parameters.get("required", ())
                if needs_it and (is_easy or source in setting.seeds.leading_to(name)):
                    yield source, name, key

    def _date_argument(self, tool: Tool) -> str | None:
        for name, schema in tool.parameters.get("properties", {}).items():
            examples = [str(call.arguments.get(name)) for call, _ in self._setting.seeds.calls(tool.name)]
            is_iso = any(str(day) == text for text in examples for day in _dates_in(text))
            if is_iso or schema.get("format") == "date" or "YYYY-MM-DD" in schema.get("description", ""):
                return str(name)
        return None

    def _about_a_tool(self, kind: Kind, tool: Tool, rng: Random) -> Scenario:
        name = tool.name
        values = self._values.for_tool(tool, rng)
        goal, deed = _goal(tool), tool.description
        wanted: Json = {}
        aims = [name]
        if (features := features_of(tool)) and kind in (Kind.ONE_CALL, Kind.CHAIN, Kind.FOLLOW_UP, Kind.CONFIRMATION):
            aims.append(self._least(list(features), rng))
            argument, value = features[aims[-1]]
            values[argument] = (
                self._values.told(tool, argument, rng) if value is None else self._values.in_own_words(value)
            )
            wanted = {} if value is None else {argument: value}
        course = (*self._lookups(tool, values), name)
        starts_with_a_write = not self._setting.toolbox.read_only.issuperset(course[:-1])
        if starts_with_a_write and kind is not Kind.CHAIN and self._setting.assistant.uses_menu:
            # A small teacher would make a new thing up to act on. So this user has one already.
            own = {key: value for key, value in values.items() if key in tool.parameters.get("properties", ())}
            values = {key: self._values.told(tool, key, rng) for key in tool.parameters["required"]} | own
            course = (name,)
        does_it = Beat(_ASK, course)
        beats = [does_it]
        match kind:
            case Kind.PARALLEL:
                second = self._values.other_than(tool, values, rng)
                values |= {f"{key}, for the second": value for key, value in second.items()}
                beats = [
                    Beat("In one message, ask for it twice, for two different things.", (*course[:-1], name, name))
                ]
            case Kind.CHAIN:
                source, _, key = rng.choice([link for link in self._links if link[1] == name])
                values = self._values.for_tool(self._tools[source], rng) | values
                values.pop(key, None)
                if source not in self._setting.toolbox.read_only:
                    goal = f"{_goal(self._tools[source])} And with what that gives: {goal}"
                    deed = f"{self._tools[source].description} And then: {deed}"
                beats = [Beat(f"{_ASK} You do not know the {key}.", (source, name))]
            case Kind.FOLLOW_UP:
                other = self._tools[self._least(self._related(tool), rng)]
                aims.append(other.name)
                known = {*values, *(key for source, _, key in self._links if source in course)}
                required = other.parameters.get("required", ())
                new = {key: self._values.told(other, key, rng) for key in required if key not in known}
                then = "Now ask for this one more thing, and refer back without repeating values."
                beats.append(Beat(then, (other.name,), goal=_goal(other), values=_lines(new)))
            case Kind.MISSING:
                vague = f"In a few words, say only what you want done. Give no {', '.join(values) or 'value'} at all."
                alone = spelt_out(values) if self._borrows_words and len(values) == 1 else None
                gives_it = Beat("Give what is asked for.", course, words="".join(map(str, (alone or {}).values())))
                beats = [Beat(vague, not_yet=course, hides_values=True), gives_it]
            case Kind.ERROR if name in self._setting.toolbox.runnable:
                mistyped = Beat(
                    "Ask for it, but get the id or name wrong, and do not say so.", hides_values=True, fails=True
                )
                beats = [mistyped, Beat("Give the right value.", course)]
            case Kind.ERROR:
                beats = [replace(does_it, fails=True)]
            case Kind.CONFIRMATION:
                beats = [Beat(_HOLD_BACK, not_yet=(name,)), Beat("Tell the assistant to go ahead.", (name,))]
            case Kind.CHANGE_OF_MIND:
                beats = [Beat(_HOLD_BACK, not_yet=(name,)), Beat("Say that you no longer want it.", not_yet=(name,))]
            case Kind.CORRECTION:
                others = "; ".join(
                    f"{key}: {value}" for key, value in self._values.other_than(tool, values, rng).items()
                )
                beats.append(Beat(f"Say that you gave a wrong value, and give only the right one ({others}).", (name,)))
            case Kind.RELATIVE_DATE:
                dated = self._date_argument(tool)
                assert self._today and dated
                day = self._today + timedelta(rng.randint(1, 6))
                spoken = "tomorrow" if day == self._today + timedelta(1) else f"this coming {day:%A}"
                values[dated] = f"{spoken}; say it so, and give no date in figures"
                wanted = {dated: str(day)}
        if self._borrows_words and kind in _PLAIN_REQUESTS and rng.random() < _LISTED:
            beats[0] = replace(beats[0], wish=self._wish(tool, deed, {} if beats[0].hides_values else values))
        return Scenario(kind, goal, tuple(beats), _lines(values), name, (Call(name, wanted),), aims=tuple(aims))

    def _wish(self, tool: Tool, deed: str, values: dict[str, str]) -> Wish | None:
        if (known := spelt_out(values)) is None:
            return None
        seeds = self._setting.seeds
        slots = {value: f"<{name}>" for said in seeds.said.get(tool.name, ()) for name, value in fields(said)}
        blanked = [swapped(text, slots) for text in seeds.requests_for(tool.name)]
        alike = [text for text in blanked if text.count("<") == len(known) and all(f"<{key}>" in text for key in known)]
        self._wishes[deed, *known] += 1
        return Wish(deed, known, self._wishes[deed, *known] - 1, tuple(alike[:2]))

    def _lookups(self, tool: Tool, values: Json) -> list[str]:
        """The tools by which the seeds find the required arguments that this user does not know."""
        unknown = set(tool.parameters.get("required", ())) - set(values)
        usual = self._setting.seeds.leading_to(tool.name)
        links = [(key, source) for source, target, key in self._links if target == tool.name and source in usual]
        return list(dict.fromkeys(source for key, source in dict(links[::-1]).items() if key in unknown))

    def _related(self, tool: Tool) -> list[str]:
        """The tools that a user may want next: those that share an argument with it, or follow it in a seed."""
        own = set(tool.parameters.get("properties", ()))
        found = [name for name, other in self._tools.items() if own & set(other.parameters.get("properties", ()))]
        found += [target for source, target, _ in self._links if source == tool.name]
        for call, history in self._setting.seeds.calls():
            if any(each.name == tool.name for turn in history for each in turn.calls):
                found.append(call.name)
        others = [name for name in dict.fromkeys(found) if name != tool.name]
        return [name for name in others if name not in self._restricted] or list(self._tools)

    def _about_a_rule(self, kind: Kind, rng: Random) -> Scenario:
        rules = {f"{kind}: {rule.text}": rule for rule in self._setting.rules}
        aim = self._least(list(rules), rng)
        rule = rules[aim]
        if seeds := [each for each in self._cases.get(rule, ()) if side_of(each, rule) is kind]:
            return replace(reworded_case(rule, seeds, self._variations, rng), aims=(aim,))
        return replace(invented_case(rule, kind, self._setting, rng), aims=(aim,))

    def _without_a_call(self, kind: Kind, rng: Random) -> Scenario:
        near = self._tools[rng.choice(list(self._tools))]
        goals = {
            Kind.NO_FIT: [
                f"You want something that none of the tools can do, though it is near the subject of {in_words(near)}.",
                "You want something that none of the tools can do, on quite another subject.",
            ],
            Kind.SMALL_TALK: [
                "You only greet the assistant.",
                "You only thank the assistant, or say goodbye.",
                "You only make small talk, and want nothing done.",
                "You only ask what the assistant can help with.",
            ],
        }
        beat = Beat("Say so.", not_yet=tuple(self._tools))
        # With no tool to ask for, a small teacher's user speaks as the assistant.
        if messages := self._setting.texts.get(UNFIT if kind is Kind.NO_FIT else SMALL_TALK):
            words = self._least(messages, rng)
            return Scenario(kind, "", (replace(beat, words=words),), aims=(words,))
        return Scenario(kind, rng.choice(goals[kind]), (beat,))

    def _manner(self, rng: Random) -> str:
        setting = self._setting
        lines = [rng.choice(_HELD_OUT_PERSONAS if self._held_out else _PERSONAS)]
        if setting.topics:
            lines.append(f"Your subject, where it fits: {dumps(rng.choice(setting.topics))}")
        return "\n".join(lines)


def _lines(values: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{key}: {value}" for key, value in values.items())


def _goal(tool: Tool) -> str:
    return f"You want the assistant to do this ({in_words(tool)}): {dumps(tool.description)}"


def _dates_in(text: str) -> Iterator[date]:
    """Those that have a year, and only one reading."""
    for mention in mentions(text):
        if mention.kind == "date" and len(mention.readings) == 1:
            [(year, month, day)] = mention.readings
            try:
                yield date(year, month, day)
            except (TypeError, ValueError):
                continue
