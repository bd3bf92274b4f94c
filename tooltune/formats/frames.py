"""Learns from a tokenizer how its model frames a conversation."""

import re
from typing import Any

from jinja2 import TemplateError

from tooltune.config import TargetConfig
from tooltune.errors import UsageError
from tooltune.formats import make_format
from tooltune.formats.base import Format, Frame
from tooltune.formats.template import PLAIN_TEMPLATE, compiled

_TOKEN_SHAPE = re.compile(r"<\S+>|\[\S+\]")


def format_for(tokenizer: Any, target: TargetConfig) -> Format:
    """The format for this tokenizer. A trigger written like `<NAME>` is added to it as a token."""
    as_token = target.name == "hybrid" and re.fullmatch(r"<\S+>", target.trigger)
    if as_token and target.trigger not in tokenizer.get_added_vocab():
        tokenizer.add_tokens([target.trigger], special_tokens=True)
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("tool_use" if target.name == "native" else "default") or template.get("default")
    tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    control = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if len(token.content) > 1
        and (
            token.special
            or (_TOKEN_SHAPE.fullmatch(token.content) and token.content in (template or "") + target.trigger)
        )
    ]
    end = _end_of_turn(template, tokens, control) if template else None
    if not (end or tokenizer.eos_token):
        raise UsageError("This tokenizer has no end token, so a reply could never stop. Use a causal language model.")
    frame = Frame(
        template=template or PLAIN_TEMPLATE,
        end=end or tokenizer.eos_token,
        control=control,
        tokens=tokens,
        system_role=not template or "probe_system" in _probe(template, tokens, "system", "user"),
        bos=tokenizer("a").input_ids[0] == tokenizer.bos_token_id,
    )
    return make_format(target.name, target.trigger, frame)


def _probe(template: str, tokens: dict[str, str], *roles: str) -> str:
    messages = [{"role": role, "content": f"probe_{role}"} for role in roles]
    try:
        return compiled(template).render(messages=messages, tools=None, add_generation_prompt=False, **tokens)
    except (TemplateError, TypeError):
        return ""


def _end_of_turn(template: str, tokens: dict[str, str], control: list[str]) -> str | None:
    tail = _probe(template, tokens, "user", "assistant").partition("probe_assistant")[2].lstrip()
    return max((token for token in control if tail.startswith(token)), key=len, default=None)
