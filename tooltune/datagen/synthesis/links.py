"""Which tools feed which."""

from collections.abc import Iterator, Sequence

from tooltune.datagen.synthesis import prompts
from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.seeds import Link
from tooltune.datagen.synthesis.teacher import Asking, ask_for_value
from tooltune.datagen.synthesis.text import fields, spoken
from tooltune.datagen.synthesis.toolbox import Action, Toolbox
from tooltune.datagen.synthesis.values import Values

_MOST_OPTIONS = 30


def evident_links(samples: Sequence[Action], toolbox: Toolbox, values: Values) -> list[Link]:
    """Where a field has an argument's name, or holds the very values that a picky tool turned out to take."""
    found = []
    for link, argument, value in _possible(samples, toolbox):
        key = spoken(link.key)
        is_named = key == argument.label or (key == "id" and argument.noun in spoken(link.source).split())
        is_proven = values.is_picky(argument) and value in values.good[argument]
        if (is_named and (argument.is_identifier or values.is_picky(argument))) or is_proven:
            found.append(link)
    return list(dict.fromkeys(found))


def proposed_link(argument: Argument, samples: Sequence[Action], toolbox: Toolbox) -> Asking[Link | None]:
    """The teacher's choice of a field that gives this argument."""
    links = [link for link, target, _ in _possible(samples, toolbox) if target == argument]
    options = {f"{link.source}.{link.key}": link for link in links[:_MOST_OPTIONS]}
    if not options:
        return None
    chosen = yield from ask_for_value(prompts.for_link(toolbox.tools[argument.tool], argument, list(options)))
    return options.get(chosen)


def _possible(samples: Sequence[Action], toolbox: Toolbox) -> Iterator[tuple[Link, Argument, object]]:
    """Each field that is new in its result, with each argument of another tool that would take its value."""
    arguments = [each for listed in toolbox.arguments.values() for each in listed if not each.choices]
    for sample in samples:
        source = sample.call.name
        takes = {each.name for each in toolbox.arguments[source]}
        first_values = dict(reversed(fields(sample.result)))
        for key, value in first_values.items():
            if not key or value in sample.call.arguments.values():
                continue
            for argument in arguments:
                if argument.name not in takes and argument.accepts(value):
                    yield Link(source, key, argument.tool, argument.name), argument, value
