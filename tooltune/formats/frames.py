"""Learns from a tokenizer how its model frames a conversation."""

import logging
import re
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from tooltune.config import TargetConfig
from tooltune.errors import UsageError
from tooltune.formats import make_format
from tooltune.formats.amendments import with_calls_written, with_thinking
from tooltune.formats.base import EDITION, Format, Frame
from tooltune.formats.native import OTHER_TARGETS
from tooltune.formats.template import PLAIN_TEMPLATE, render

log = logging.getLogger(__name__)

_TOKEN_SHAPE = re.compile(r"<\S+>|\[\S+\]")


def format_for(tokenizer: Any, target: TargetConfig) -> Format:
    target = chosen_target(tokenizer, target)
    return make_format(target.name, target.trigger, frame_for(tokenizer, target))


def chosen_target(tokenizer: Any, target: TargetConfig) -> TargetConfig:
    """With `auto` settled."""
    if target.name != "auto":
        return target
    if obstacle := _obstacle_to_own_form(tokenizer):
        log.info("target=auto chose json. %s", obstacle)
    return replace(target, name="json" if obstacle else "native")


def frame_for(tokenizer: Any, target: TargetConfig, edition: int = EDITION, thinking: bool | None = None) -> Frame:
    """What a format needs to know of this tokenizer. A trigger written like `<NAME>` is added to it as a token.

    `thinking` holds the template's switch, and None leaves it as the template has it.
    """
    if thinking and target.name != "native":
        raise UsageError(f"target={target.name} never thinks. Use target=native, or leave model.thinking out.")
    as_token = target.name == "hybrid" and re.fullmatch(r"<\S+>", target.trigger)
    if as_token and target.trigger not in tokenizer.get_added_vocab():
        tokenizer.add_tokens([target.trigger], special_tokens=True)
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("tool_use" if target.name == "native" else "default") or template.get("default")
    tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    if template and target.name == "native":
        template = with_calls_written(template, tokens, tokenizer.get_added_vocab()) if edition > 1 else template
        template = template if thinking is None else with_thinking(template, tokens, thinking)
    control = _control_tokens(tokenizer, (template or "") + target.trigger)
    end = _end_of_turn(template, tokens, control, edition) if template else None
    if not (end or tokenizer.eos_token):
        raise UsageError("This tokenizer has no end token, so a reply could never stop. Use a causal language model.")
    return Frame(
        template=template or PLAIN_TEMPLATE,
        end=end or tokenizer.eos_token,
        control=control,
        tokens=tokens,
        system_role=not template or "probe_system" in _probe(template, tokens, "system", "user"),
        bos=tokenizer("a").input_ids[0] == tokenizer.bos_token_id,
        tool_text=target.tool_text,
        edition=edition,
    )


def has_own_form(tokenizer: Any) -> bool:
    """Whether the model's template writes calls in a form that `native` can read."""
    return not _obstacle_to_own_form(tokenizer)


def _obstacle_to_own_form(tokenizer: Any) -> str:
    """Why `native` cannot be used, if it cannot."""
    try:
        format_for(tokenizer, TargetConfig("native"))
    except UsageError as error:
        return str(error).removesuffix(OTHER_TARGETS).strip()
    return ""


def _control_tokens(tokenizer: Any, used_in: str) -> list[str]:
    """The special tokens, and other added ones that the template or the trigger uses as markers."""
    return [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if len(token.content) > 1
        and (token.special or (_TOKEN_SHAPE.fullmatch(token.content) and token.content in used_in))
    ]


def _probe(template: str, tokens: dict[str, str], *roles: str) -> str:
    messages = [{"role": role, "content": f"probe_{role}"} for role in roles]
    try:
        return render(template, messages=messages, tools=None, add_generation_prompt=False, **tokens)
    except TemplateError:
        return ""


def _end_of_turn(template: str, tokens: dict[str, str], control: list[str], edition: int) -> str | None:
    """The control token that follows an answer."""
    tail = _probe(template, tokens, "user", "assistant").partition("probe_assistant")[2].lstrip()
    if not tail and edition > 1:
        # GLM ends an answer with the token that opens the user's next turn.
        tail = _probe(template, tokens, "user", "assistant", "user").partition("probe_assistant")[2].lstrip()
    return max((token for token in control if tail.startswith(token)), key=len, default=None)
