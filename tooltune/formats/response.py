"""Finds calls in a reply with transformers' response parser, given a family's description of them."""

import json
from functools import cache
from typing import Any

from tooltune.trace import Json


@cache
def _template(calls: str) -> Any:
    # Importing transformers takes seconds, and most commands never get here.
    from transformers.utils.chat_parsing.response_templates import load_response_template

    fields = {"calls": json.loads(calls), "words": {"content": "text", "repeats": True, "join": "\n"}}
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


def find_calls(text: str, calls: Json) -> tuple[str, list[Any]]:
    """The words outside the calls, and each call as `calls`, a field of a response template, transforms it."""
    from transformers.utils.chat_parsing import parse_response

    message = parse_response(text, _template(json.dumps({**calls, "repeats": True})), prefix="")
    return message.get("words", ""), message.get("calls", [])
