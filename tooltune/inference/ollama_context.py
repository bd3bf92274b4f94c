"""Notices that Ollama has cut a prompt to fit its context, of which its reply says nothing."""

import logging
from collections.abc import Callable
from functools import cache

import httpx

from tooltune.trace import Json
from tooltune.utils.files import dumps

log = logging.getLogger(__name__)

# More than a chat template adds to a request's own text.
_TEMPLATE_TOKENS = 1024


def was_cut(completion: Json, conversation: Json, base_url: str, key: str) -> bool:
    """Whether this is Ollama's reply to less than the whole conversation. It is False where that cannot be told."""
    if completion.get("system_fingerprint") != "fp_ollama":
        return False
    model = completion["model"]
    headers = {"Authorization": f"Bearer {key}"} if key else {}

    def ask(path: str, body: Json | None = None) -> Json:
        url = base_url.removesuffix("/v1") + path
        return httpx.request("POST" if body else "GET", url, json=body, headers=headers, timeout=60).json()

    try:
        loaded = {each["name"]: each["context_length"] for each in ask("/api/ps")["models"]}
        context = loaded.get(model) or loaded[f"{model}:latest"]
        if len(dumps(conversation).encode()) + _TEMPLATE_TOKENS < context:  # No token is shorter than a byte.
            return False
        is_cut = completion["usage"]["prompt_tokens"] >= context or _lost_a_message(ask, model, conversation)
    except (httpx.HTTPError, ValueError, LookupError):  # A proxy may offer only OpenAI's routes.
        return False
    if is_cut:
        _warn_once(model, context)
    return is_cut


def _lost_a_message(ask: Callable[[str, Json], Json], model: str, conversation: Json) -> bool:
    """Ollama drops the oldest messages first. If the oldest is gone, the prompt is the same without it."""
    messages = conversation["messages"]
    oldest = next(place for place, message in enumerate(messages) if message["role"] != "system")
    if oldest == len(messages) - 1:
        return False

    def prompt(messages: list[Json]) -> str:
        body = conversation | {"model": model, "messages": messages, "max_tokens": 1, "_debug_render_only": True}
        return ask("/v1/chat/completions", body)["_debug_info"]["rendered_template"]

    return prompt(messages) == prompt(messages[:oldest] + messages[oldest + 1 :])


@cache
def _warn_once(model: str, context: int) -> None:
    log.warning(
        "Ollama cuts prompts to the %d tokens of %s's context. Those items count as too long. "
        "Raise num_ctx in its Modelfile, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH.",
        context,
        model,
    )
