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
from tooltune.trace import Tool, Trace
from tooltune.utils.similarity import OverlapIndex

_ABOUT_A_RECORD = "Make the request, about one record that suits it. Name it only by what it was looked up with."
_MOST_RECORDS = 5


def seeds_by_rule(setting: Setting, teacher: Teacher) -> dict[Rule, list[Trace]]:
    """The seeds that are cases of each rule, for the rules that have any."""
    usable = [seed for seed in setting.seeds.traces if can_vary(seed, setting)]
    found = {
        rule: _asking_for(setting.toolbox.tools[rule.tool], usable, setting, teacher)
        if rule.tool
        else [seed for seed in usable if _cites(rule, seed)]
        for rule in setting.rules
        if rule.tool not in setting.toolbox.read_only
    }
    return {rule: seeds for rule, seeds in found.items() if seeds}


def _asking_for(write: Tool, seeds: Sequence[Trace], setting: Setting, teacher: Teacher) -> list[Trace]:
    """Those that make it, and if there are any, those that get no further than its lookups although the user asks."""
    if not (making := [seed for seed in seeds if write.name in course_of(seed)]):
        return []
    lookups = setting.seeds.leading_to(write.name)
    stopped = [
        seed
        for seed in seeds
        if lookups.issuperset(course_of(seed)) and (course_of(seed) or not lookups) and _has_no_error(seed)
    ]
    asked = teacher.finish(wants(write.description, user_turns(seed)[0].given[-1].content) for seed in stopped)
    return making + [seed for seed, is_asked in zip(stopped, asked, strict=True) if is_asked]


def _cites(rule: Rule, seed: Trace) -> bool:
    """Whether it makes no call, and answers with two words in a row of the rule."""
    return not course_of(seed) and bool(OverlapIndex([rule.text], 2).nearest(seed.turns[-1].content, 1))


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
