"""Random traces, with the text most likely to break a format."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tooltune.trace import Call, Tool, Trace, Turn

seeded = settings(
    derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

_PIECES = [
    "<|im_start|>",
    "<|im_end|>",
    "<|eot_id|>",
    "\nAction:",
    "</tool_call>",
    "<tool_call>",
    "<TOOL_CALLS>",
    '"',
    "\\",
    "}]",
    "\n",
]
text = st.lists(
    st.sampled_from([*_PIECES, "Łódź 港", "😀", "\u2028", "\ufdd0", "007"]) | st.text(max_size=4), max_size=4
).map("".join)
_names = st.from_regex(r"[a-z]{1,4}(\.[a-z]{1,3})?", fullmatch=True) | st.sampled_from(["items", "type", "get", "name"])
_scalars = {
    "string": text,
    "integer": st.integers(-(2**53), 2**53),
    "number": st.floats(allow_nan=False, allow_infinity=False),
    "boolean": st.booleans(),
}


@st.composite
def typed(draw, depth=0, kind=None):
    """A schema and a value that fits it. Keys come in another order than the schema's."""
    kind = kind or draw(st.sampled_from([*_scalars, *(["array", "object"] if depth < 2 else [])]))
    if kind == "array":
        schema, value = draw(typed(depth + 1))
        return {"type": "array", "items": schema}, [value] * draw(st.integers(0, 2))
    if kind != "object":
        return {"type": kind}, draw(_scalars[kind])
    fields = draw(st.dictionaries(_names, typed(depth + 1), max_size=3))
    given = [name for name in fields if draw(st.booleans())]
    schema = {"type": "object", "properties": {name: schema for name, (schema, _) in fields.items()}}
    return schema | ({"required": given[:1]} if given else {}), {name: fields[name][1] for name in reversed(given)}


@st.composite
def traces(draw, most_calls=2):
    made = draw(st.dictionaries(_names, typed(kind="object"), min_size=1, max_size=2))
    turns = [Turn("user", "Q" + draw(text))]
    for _ in range(draw(st.integers(1, 2))):
        names = draw(st.lists(st.sampled_from(list(made)), min_size=1, max_size=most_calls))
        turns.append(Turn("assistant", calls=tuple(Call(name, made[name][1]) for name in names), thought=draw(text)))
        turns += [Turn("tool", draw(text)) for _ in names]
    turns += draw(st.sampled_from([[], [Turn("assistant")], [Turn("assistant", "Done " + draw(text) + ".")]]))
    return Trace("t", tuple(Tool(name, "Does it.", schema) for name, (schema, _) in made.items()), tuple(turns))


@st.composite
def conversations(draw):
    """What an agent's log holds: perhaps a system prompt, several user turns, words beside calls, and answers."""
    made = draw(st.dictionaries(_names, typed(kind="object"), min_size=1, max_size=2))
    said = text.map(lambda words: f"Well, {words}.")
    turns = [Turn("system", draw(said))] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 2))):
        turns.append(Turn("user", draw(said)))
        for _ in range(draw(st.integers(1, 2))):
            names = draw(st.lists(st.sampled_from(list(made)), min_size=1, max_size=3))
            calls = tuple(Call(name, made[name][1]) for name in names)
            turns.append(Turn("assistant", draw(st.just("") | said), calls, draw(st.just("") | said)))
            turns += [Turn("tool", f"{number}: {draw(text)}") for number in range(len(calls))]
        turns.append(Turn("assistant", draw(said), thought=draw(st.just("") | said)))
    return Trace("t", tuple(Tool(name, "Does it.", schema) for name, (schema, _) in made.items()), tuple(turns))
