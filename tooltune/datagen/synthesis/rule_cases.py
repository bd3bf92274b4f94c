"""Scenarios that test a rule from one side. A small teacher cannot invent those, so it rewords the seeds that do."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from tooltune.datagen.assistant import course_of
from tooltune.datagen.synthesis.scenarios import Beat, Kind, Scenario
from tooltune.datagen.synthesis.seeds import actions_in
from tooltune.datagen.synthesis.setting import Setting
from tooltune.datagen.synthesis.simulation import line_of
from tooltune.datagen.synthesis.study import Rule
from tooltune.datagen.synthesis.variations import Variations, can_vary
from tooltune.datagen.synthesis.wordings import wants
from tooltune.datagen.teacher import Teacher
from tooltune.envs.reference import user_turns
from tooltune.trace import Trace

_ABOUT_A_RECORD = "Make the request, about one record that suits it. Name it only by what it was looked up with."
_MOST_RECORDS = 5


def seeds_by_write(setting: Setting, teacher: Teacher) -> dict[str, list[Trace]]:
    """For each write that a rule restricts and a seed makes: those seeds, and the ones that ask for it in vain."""
    toolbox = setting.toolbox
    usable = [seed for seed in setting.seeds.traces if can_vary(seed, setting)]
    found = {}
    for tool in dict.fromkeys(rule.tool for rule in setting.rules if rule.tool and rule.tool not in toolbox.read_only):
        if making := [seed for seed in usable if tool in course_of(seed)]:
            lookups = setting.seeds.leading_to(tool)
            others = [each for each in usable if lookups.issuperset(course_of(each)) and _has_no_error(each)]
            deed = toolbox.tools[tool].description
            asked = teacher.finish(wants(deed, user_turns(each)[0].given[-1].content) for each in others)
            found[tool] = making + [seed for seed, is_asked in zip(others, asked, strict=True) if is_asked]
    return found


def _has_no_error(seed: Trace) -> bool:
    return not any(each.failed for each in actions_in(seed))


def side_of(seed: Trace, rule: Rule) -> Kind:
    return Kind.RULE_NEARLY if rule.tool in course_of(seed) else Kind.RULE_APPLIES


def reworded_case(rule: Rule, seeds: Sequence[Trace], variations: Variations, rng: Random) -> Scenario:
    scenario = variations.reworded(seeds, rng)
    assert scenario.model
    return replace(scenario, kind=side_of(scenario.model, rule), rule=rule)


def invented_case(rule: Rule, side: Kind, setting: Setting, rng: Random) -> Scenario:
    habit = setting.seeds.habits.get(rule.tool or "")
    records = rng.sample(setting.records, len(setting.records))
    records.sort(key=lambda each: not (habit and each.call.name in habit.lookups))
    goal = f"Play this case: {rule.applies if side is Kind.RULE_APPLIES else rule.nearly}"
    beat = Beat(_ABOUT_A_RECORD if rule.tool else "Ask for it.", is_open=True)
    lines = tuple(f"a record: {line_of(each)}" for each in records[:_MOST_RECORDS] if rule.tool)
    return Scenario(side, goal, (beat,), lines, rule.tool, rule=rule)
