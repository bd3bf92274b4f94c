"""Calls to Java and JavaScript functions, whose arguments are strings of source text."""

from random import Random

from tooltune.data_prep.synth.catalogue import camel, sentence
from tooltune.data_prep.synth.scenes import exchange
from tooltune.data_prep.synth.values import draw
from tooltune.trace import Call, Tool, Trace

_ACTIONS = ["flush", "resize", "register", "rebuild", "validate", "open", "schedule", "render", "merge", "close"]
_THINGS = ["tile_cache", "audio_buffer", "job_queue", "route_table", "login_form", "chart_panel", "mail_box"]
_ROLES = {
    "integer": ["retry_count", "max_depth", "port", "row_index"],
    "long": ["timeout_millis", "byte_offset"],
    "float": ["scale_factor", "opacity"],
    "boolean": ["force", "recursive", "verbose"],
    "string": ["label", "user_name", "prefix"],
    "variable": ["context", "listener", "target_node", "config"],
    "array": ["ids", "weights"],
    "list": ["tags", "column_names"],
    "map": ["options", "headers"],
}
_TYPE_NAMES = {
    "Java": {
        "boolean": "boolean",
        "string": "String",
        "array": "Array of integer",
        "list": "ArrayList of String",
        "map": "HashMap",
    },
    "JavaScript": {
        "boolean": "Boolean",
        "string": "String",
        "array": "array of integer",
        "list": "array of String",
        "map": "dict",
        "long": "Bigint",
    },
}


def _argument(kind: str, java: bool, rng: Random) -> tuple[str, str]:
    """The source text, and the user's wording."""
    number = rng.randint(0, 9000)
    word = draw("noun", rng)[0]
    other = draw("adjective", rng)[0].lower()
    numbers = ", ".join(str(rng.randint(1, 99)) for _ in range(3))
    flag = rng.choice(["true", "false"])
    variable = other + word
    return {
        "integer": (str(number), str(number)),
        "long": (f"{number}{'L' if java else 'n'}", str(number)),
        "float": (f"{number / 100}{'f' if java else ''}", str(number / 100)),
        "boolean": (flag, flag),
        "string": (word, f"'{word}'"),
        "variable": (variable, rng.choice([f"`{variable}`", f"the object '{variable}'"])),
        "array": (f"new int[]{{{numbers}}}" if java else f"[{numbers}]", numbers),
        "list": (
            f'new ArrayList<>(Arrays.asList("{word}", "{other}"))' if java else f'["{word}", "{other}"]',
            f"'{word}' and '{other}'",
        ),
        "map": (
            f'new HashMap<String, Object>() {{{{ put("{other}", {number}); }}}}'
            if java
            else f'{{"{other}": {number}}}',
            f"'{other}' mapped to {number}",
        ),
    }[kind]


def source_call(rng: Random) -> Trace:
    """A call whose arguments are Java or JavaScript source text."""
    language = rng.choice(list(_TYPE_NAMES))
    action = rng.choice(_ACTIONS)
    thing = rng.choice(_THINGS)
    java = language == "Java"
    properties = {}
    arguments = {}
    phrases = []
    for kind in rng.sample(list(_ROLES), rng.randint(1, 3)):
        role = rng.choice(_ROLES[kind])
        name = camel(role)
        said_role = role.replace("_", " ")
        type_name = _TYPE_NAMES[language].get(kind, "any" if kind == "variable" else kind)
        properties[name] = {
            "type": "string",
            "description": f"The {said_role} to use. {language} {type_name}, as source text.",
        }
        arguments[name], said = _argument(kind, java, rng)
        phrases.append(rng.choice([f"{said} as the {said_role}", f"the {said_role} set to {said}"]))
    name = f"{thing.title().replace('_', '')}.{action}" if java else camel(f"{action}_{thing}")
    what = f"{action} the {thing.replace('_', ' ')}"
    tool = Tool(
        name, f"{what.capitalize()}.", {"type": "object", "properties": properties, "required": list(properties)}
    )
    request = f"{what} with {' and '.join(phrases)}"
    return exchange([tool], rng.choice([f"How do I {request}?", sentence(request, rng)]), [Call(name, arguments)], rng)
