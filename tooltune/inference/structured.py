"""Answers that must be JSON of a given schema.

Formats wrap an answer in words in different ways, and json and hybrid hold it in a string, where no grammar can check
it. So the model first chooses between calling and answering as it was trained to. If it answers, it is asked again,
for JSON alone.
"""

from dataclasses import replace

from tooltune.formats.grammar import Constraint
from tooltune.inference.request import Request
from tooltune.trace import Turn
from tooltune.utils.files import dumps


def wants_json(request: Request) -> bool:
    return request.constraint is not None and request.constraint.answer is not None


def may_call(request: Request) -> bool:
    return bool(request.tools) and (request.constraint is None or request.constraint.may_call)


def for_json_alone(request: Request) -> Request:
    """The request with calls ruled out, and with the schema told to the model at the end of the system prompt."""
    assert request.constraint is not None
    schema = request.constraint.answer
    instruction = f"Reply with nothing but JSON that satisfies this schema: {dumps(schema)}"
    first, *rest = request.turns
    if first.role == "system":
        turns = (replace(first, content=f"{first.content}\n\n{instruction}"), *rest)
    else:
        turns = (Turn("system", instruction), *request.turns)
    return replace(request, turns=turns, constraint=Constraint(may_call=False, answer=schema))
