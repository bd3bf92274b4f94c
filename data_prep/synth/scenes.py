"""The kinds of synthetic conversation."""

from collections.abc import Callable, Sequence
from random import Random

from tooltune.data_prep.synth.catalogue import Entry, Variant, entries, sentence
from tooltune.data_prep.synth.values import draw
from tooltune.trace import Call, Tool, Trace, Turn
from tooltune.utils.files import dumps

Scene = Callable[[Random], Trace]


def _variant(rng: Random) -> Variant:
    return Variant(rng.choice(entries()), rng)


def _others(rng: Random, used: Sequence[Entry], count: int) -> list[Tool]:
    """Tools that do not fit. Some come from the same domain, which makes the choice a real one."""
    rest = [entry for entry in entries() if entry not in used]
    near = [entry for entry in rest if entry.domain == used[0].domain and rng.random() < 0.6]
    chosen = near + rng.sample([entry for entry in rest if entry not in near], count)
    return [Variant(entry, rng).tool for entry in chosen[:count]]


def thought(calls: Sequence[Call], rng: Random) -> str:
    names = " and ".join(dict.fromkeys(call.name for call in calls))
    if len(calls) > 1:
        return rng.choice(
            ["The request has {n} parts, so I make {n} calls to {t}.", "This takes {n} calls, using {t}."]
        ).format(n=len(calls), t=names)
    given = ", ".join(calls[0].arguments) or "no arguments"
    forms = ["{t} fits this. The user gave {g}.", "I should call {t} with {g}.", "This is a job for {t}, passing {g}."]
    return rng.choice(forms).format(t=names, g=given)


def exchange(tools: Sequence[Tool], query: str, calls: Sequence[Call], rng: Random) -> Trace:
    """One query and its calls, with the tools in random order."""
    reply = Turn("assistant", calls=tuple(calls), thought=thought(calls, rng))
    return Trace("", tuple(rng.sample(tools, len(tools))), (Turn("user", query), reply))


def one_call(rng: Random, distractors: int = 0, among: Sequence[Entry] = ()) -> Trace:
    variant = Variant(rng.choice(among or entries()), rng)
    values = variant.values()
    tools = [variant.tool, *_others(rng, [variant.entry], distractors)]
    return exchange(tools, sentence(variant.request(values), rng), [variant.call(values)], rng)


def choice(rng: Random) -> Trace:
    """One call, among tools that do not fit."""
    return one_call(rng, rng.choice([1, 1, 2, 3]))


def _taking(*kinds: str) -> list[Entry]:
    return [entry for entry in entries() if any(each.kind.partition(":")[0] in kinds for each in entry.parameters)]


def python_code(rng: Random) -> Trace:
    return one_call(rng, among=_taking("expr", "lambda", "predicate"))


def python_literal(rng: Random) -> Trace:
    return one_call(rng, among=_taking("sci", "pair", "list", "object"))


def joined(requests: Sequence[str], rng: Random) -> str:
    sentences = [sentence(request, rng) for request in requests]
    links = rng.choices(["Also, ", "Then ", "And ", "After that, ", "Next, ", ""], k=len(sentences))
    rest = [
        link + (text[0].lower() + text[1:] if link and text[1] not in " '" else text)
        for link, text in zip(links, sentences, strict=True)
    ]
    return " ".join(text if text[-1] in ".?" else text + "." for text in [sentences[0], *rest[1:]])


def repeated(variant: Variant, count: int, rng: Random) -> tuple[list[str], list[Call]]:
    """One tool used several times: with one value that changes, or with all of them new."""
    first = variant.values()
    scalars = [key for key, (value, _) in first.items() if type(value) in (str, int, float)]
    if scalars and rng.random() < 0.5:
        key = rng.choice(scalars)
        options = list(dict([first[key], *(draw(variant.parameters[key].kind, rng) for _ in range(count - 1))]).items())
        *start, last = (said for _, said in options)
        listed = f"{', '.join(start)} and {last}" if start else last
        if "'{}'" not in (phrases := str(variant.parameters[key].phrases)) and '"{}"' not in phrases and start:
            suffix = rng.choice(["", "", ", one by one", ", each separately"])
            return [variant.request(first | {key: ("", listed)}) + suffix], [
                variant.call(first | {key: each}) for each in options
            ]
    sets = [first, *({key: draw(variant.parameters[key].kind, rng) for key in first} for _ in range(count - 1))]
    sets = list({repr(variant.call(values)): values for values in sets}.values())
    calls = [variant.call(values) for values in sets]
    if rng.random() < 0.5 and all(sets):
        link = rng.choice([", and also ", ", then ", "; and again ", ", and another "])
        return [link.join([variant.request(first), *map(variant.details, sets[1:])])], calls
    return [variant.request(values) for values in sets], calls


def parallel(rng: Random) -> Trace:
    """Several calls to one tool."""
    variant = _variant(rng)
    requests, calls = repeated(variant, rng.choice([2, 2, 2, 3, 3, 4]), rng)
    return exchange([variant.tool], joined(requests, rng), calls, rng)


def several_tools(rng: Random) -> Trace:
    """Calls to different tools in one step."""
    used = rng.sample(entries(), rng.choice([2, 2, 3]))
    variants = [Variant(entry, rng) for entry in used]
    parts = [repeated(variant, rng.choice([1, 1, 1, 2]), rng) for variant in variants]
    tools = [variant.tool for variant in variants] + _others(rng, used, rng.choice([0, 0, 1]))
    query = joined([request for requests, _ in parts for request in requests], rng)
    return exchange(tools, query, [call for _, calls in parts for call in calls], rng)


def no_fit(rng: Random) -> Trace:
    """A request that none of the tools can serve."""
    variant = _variant(rng)
    tools = _others(rng, [variant.entry], rng.choice([1, 1, 1, 2]))
    why = rng.choice(["None of the tools does what is asked.", "The tools are for something else, so I make no call."])
    return Trace(
        "",
        tuple(tools),
        (Turn("user", sentence(variant.request(variant.values()), rng)), Turn("assistant", thought=why)),
    )


def chain(rng: Random) -> Trace:
    """A second call that needs the first one's result."""
    first = Variant(rng.choice([entry for entry in entries() if entry.result]), rng)
    field = first.entry.result
    second = Variant(next(entry for entry in entries() if entry.parameters[0].kind == f"ref:{field}"), rng)
    values = first.values()
    later = second.values()
    link, *rest = later
    then = second.request({key: later[key] for key in rest})
    if then.startswith("the "):
        then = f"get {then}"
    query = f"{sentence(first.request(values), rng).rstrip('.')}. With the result, {then}."
    status = rng.choice(["confirmed", "pending", "on its way", "done"])
    turns = (
        Turn("user", query.replace("?.", "?")),
        Turn("assistant", calls=(first.call(values),), thought=f"First I need the {field} from {first.tool.name}."),
        Turn("tool", dumps({field: later[link][0]})),
        Turn("assistant", calls=(second.call(later),), thought=f"Now I pass that {field} to {second.tool.name}."),
        Turn("tool", dumps({"status": status})),
        Turn(
            "assistant", f"The status for {later[link][0]} is: {status}.", thought="Both steps are done, so I answer."
        ),
    )
    return Trace("", tuple(rng.sample([first.tool, second.tool], 2)), turns)
