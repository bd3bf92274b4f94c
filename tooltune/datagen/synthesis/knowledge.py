"""What is found out about the tools before any conversation is planned."""

import logging
from dataclasses import dataclass
from random import Random

from tooltune.datagen.synthesis.links import evident_links, proposed_link
from tooltune.datagen.synthesis.seeds import Link, Seeds
from tooltune.datagen.synthesis.teacher import Teacher
from tooltune.datagen.synthesis.text import fields
from tooltune.datagen.synthesis.toolbox import Action, Toolbox
from tooltune.datagen.synthesis.values import Values
from tooltune.datagen.synthesis.wordings import Wordings
from tooltune.errors import RunError
from tooltune.trace import Call

log = logging.getLogger(__name__)

_SAMPLES = 3


@dataclass(frozen=True)
class Knowledge:
    """`usable` are the tools for which a call could be made."""

    toolbox: Toolbox
    seeds: Seeds
    values: Values
    wordings: Wordings
    links: list[Link]
    usable: list[str]

    def is_lookup(self, link: Link) -> bool:
        """Whether the source only finds the one id of a thing, so that a user would not think to ask for it."""
        samples = self.values.worked[link.source] or self.toolbox.examples[link.source]
        gives_one = all(sum(key == link.key for key, _ in fields(each.result)) == 1 for each in samples)
        has_input = any(each.is_required for each in self.toolbox.arguments[link.source])
        only_reads = link.source in self.toolbox.read_only or link.source.startswith(("find", "get", "look", "search"))
        return gives_one and has_input and only_reads

    def may_depend(self, first: str, second: str) -> bool:
        """Whether two tools may change the same thing, so that their order matters."""
        if {first, second} & self.toolbox.read_only:
            return False
        arguments = self.toolbox.arguments
        is_linked = any({link.source, link.target} == {first, second} for link in self.links)
        return is_linked or any(one.is_like(other) for one in arguments[first] for other in arguments[second])


def study_tools(toolbox: Toolbox, seeds: Seeds, teacher: Teacher, seed: int, is_strong: bool) -> Knowledge:
    """A strong teacher is also asked which tools feed which, and for requests that nearly fit."""
    for action in seeds.actions:
        if action.result and not action.failed:
            toolbox.examples[action.call.name].append(action)
    log.info("Finding values for the arguments.")
    values = Values(toolbox, seeds)
    values.gather(teacher, seed)
    usable = _usable_tools(toolbox, values, teacher)
    log.info("Finding words for the tools.")
    wordings = Wordings(toolbox, seeds)
    wordings.gather(teacher, seed, is_strong)
    samples = _samples(usable, toolbox, values, teacher, Random(seed))
    links = [*seeds.links, *evident_links(samples, toolbox, values)]
    if is_strong:
        fed = {(link.target, link.argument) for link in links}
        unfed = [each for tool in usable for each in toolbox.arguments[tool] if (tool, each.name) not in fed]
        jobs = (proposed_link(each, samples, toolbox) for each in unfed if each.is_identifier)
        links += filter(None, teacher.finish(jobs))
    links = [link for link in dict.fromkeys(links) if link.source in usable and link.target in usable]
    return Knowledge(toolbox, seeds, values, wordings, links, usable)


def _usable_tools(toolbox: Toolbox, values: Values, teacher: Teacher) -> list[str]:
    faults = {}
    for tool, arguments in toolbox.arguments.items():
        if lacking := [each.name for each in arguments if each.is_required and not values.good[each]]:
            faults[tool] = f"no value was found for its argument {lacking[0]}"
        if tool in toolbox.read_only and not values.worked[tool] and (tool in values.errors or not lacking):
            said = values.errors.get(tool) or next(iter(toolbox.breakdowns), "")
            faults[tool] = f"every call to it failed ({' '.join(said.split())[:120]})"
    if len(faults) == len(toolbox.tools):
        tool, fault = next(iter(faults.items()))
        raise RunError(
            f"No call could be planned. For {tool}, {fault}. Give --seeds with calls that work{teacher.advice()}."
        )
    for tool, fault in faults.items():
        log.warning("%s is left out, since %s. Give --seeds with a call to it that works.", tool, fault)
    return [tool for tool in toolbox.tools if tool not in faults]


def _samples(usable: list[str], toolbox: Toolbox, values: Values, teacher: Teacher, rng: Random) -> list[Action]:
    """Some results of each tool, in which to look for what others need."""
    samples = []
    jobs = []
    for tool in usable:
        if known := values.worked[tool] or toolbox.examples[tool]:
            samples += known[:_SAMPLES]
        else:
            arguments = {each.name: values.good[each][0] for each in toolbox.arguments[tool] if each.is_required}
            jobs.append(toolbox.answer(Call(tool, arguments), Random(rng.random())))
    return samples + [action for action in teacher.finish(jobs) if action and not action.failed]
