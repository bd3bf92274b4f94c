"""Replies from any OpenAI-compatible endpoint. The `openai` client makes the requests and the retries."""

import logging
import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import openai

from tooltune.config import EndpointConfig, TargetConfig
from tooltune.errors import UsageError, first_line
from tooltune.formats import ArrayFormat
from tooltune.formats.base import DECODER, Frame, to_call
from tooltune.inference.ollama_context import was_cut
from tooltune.inference.request import Policy, Request
from tooltune.inference.shots import with_every_result
from tooltune.legacy.formats import format_in_edition
from tooltune.messages import to_api_messages
from tooltune.trace import Json, Reply
from tooltune.utils.files import dumps

log = logging.getLogger(__name__)

# Some hosted models refuse these options. Each is sent until the endpoint objects to it, since other servers need it.
# Where an error names several, as Claude's does for temperature with top_p, the first here goes.
_REFUSABLE = {
    "max_tokens": "max_completion_tokens is sent instead. Its reasoning counts against that limit",
    "top_p": "its own is used",
    "temperature": "it samples at its own, and scores may vary from run to run",
    "seed": "a request that is repeated may get another reply",
    "response_format": "only the prompt asks for JSON",
}

# A reply that ends so is not the model's choice to say nothing. The last two are vLLM's and DeepSeek's.
_BROKEN_OFF = ("content_filter", "error", "abort", "insufficient_system_resource")

# Azure's and OpenAI's codes for a prompt that they will not answer.
_FILTER_CODES = ("content_filter", "content_policy_violation", "invalid_prompt")

_SILENT_SECONDS = 45.0

# What Gemini takes in place of the signature of a call that it did not just make.
_NO_SIGNATURE = "skip_thought_signature_validator"

# How OpenAI, vLLM and llama.cpp word it.
_PAST_THE_CONTEXT = re.compile(r"context[ _](length|size|window)", re.IGNORECASE)


class EndpointPolicy:
    """Sends the format's prompt as plain messages, or with `native_tools` sends `tools` and reads `tool_calls`."""

    collective = False
    # What a message tells the user to correct.
    url_setting = "eval.endpoint.url"
    model_setting = "eval.endpoint.model"

    def __init__(self, config: EndpointConfig, target: TargetConfig, model: str, edition: int) -> None:
        self._config = config
        self._model = model
        self._edition = edition
        self._base_url = str(config.url).rstrip("/").removesuffix("/chat/completions")
        self._key = os.environ.get(config.api_key_env, "").strip()
        self._fmt = None if config.native_tools else _plain_format(target, edition)
        self._has_answered = False
        self._patience = _SILENT_SECONDS
        self._refused: frozenset[str] = frozenset()
        self._refusal_lock = threading.Lock()

    @contextmanager
    def open(self) -> Iterator[Policy]:
        """There is nothing to load, so the policy is its own source."""
        yield self

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            places = {pool.submit(self._ask, self._client, request): index for index, request in enumerate(requests)}
            while places:
                finished, _ = wait(places, self._patience, FIRST_COMPLETED)
                if not finished:
                    log.warning("%s has sent no reply for %d seconds. Still waiting.", self._base_url, self._patience)
                    self._patience *= 2  # A server on a CPU may be slow every time.
                for done in finished:
                    yield places.pop(done), done.result()
        finally:
            pool.shutdown(cancel_futures=True)

    @cached_property
    def _client(self) -> openai.OpenAI:
        """One serves every request, since a new one reads the certificates and connects again."""
        return openai.OpenAI(
            base_url=self._base_url,
            api_key=self._key or "none",  # Given no key, the client would send OPENAI_API_KEY to any server.
            timeout=self._config.timeout,
            max_retries=self._config.retries,
        )

    def _ask(self, client: openai.OpenAI, request: Request) -> Reply:
        names = _wire_names([tool.name for tool in request.listed_tools])
        if self._fmt:
            conversation = {"messages": self._fmt.messages(request.listed_tools, request.turns)}
        else:
            conversation = _native_conversation(request, names, self._edition)
            _sign_calls(conversation["messages"], request, _NO_SIGNATURE if "gemini" in self._model.lower() else "")
        try:
            completion = self._complete(client, conversation, request)
            if was_cut(completion, conversation, self._base_url, self._key):
                return Reply("Ollama cut the prompt to fit its context.", None, status="failed", too_long=True)
            choice = completion["choices"][0]
            text = self._without_key(choice["message"].get("content") or "")
            reply = self._fmt.parse(text) if self._fmt else _native_reply(text, choice["message"], names)
            usage = completion.get("usage") or {}
            reply = replace(
                reply, prompt_tokens=usage.get("prompt_tokens", 0), new_tokens=usage.get("completion_tokens", 0)
            )
        except openai.APIError as error:
            if _is_moderation(error):
                return Reply(self._describe(error), None, status="failed", filtered=True)
            self._stop_if_misconfigured(error)
            too_long = isinstance(error, openai.BadRequestError) and bool(_PAST_THE_CONTEXT.search(error.response.text))
            return Reply(self._describe(error), None, status="failed", too_long=too_long)
        except (ValueError, LookupError, TypeError, AttributeError) as error:  # The body is no chat completion.
            return Reply(self._describe(error), None, status="failed")
        reason = choice.get("finish_reason")
        if reason in _BROKEN_OFF or choice.get("error"):
            said = f"The endpoint broke off its reply (finish_reason {reason})."
            return Reply(said, None, status="failed", filtered=reason == "content_filter")
        return replace(reply, status="cut_off") if reason == "length" else reply

    def _complete(self, client: openai.OpenAI, conversation: Json, request: Request) -> Json:
        """The completion as plain JSON. A request is sent again without each option that an error names.

        An error may name an option only because it quotes the request. So one is left out for good only if that helped.
        """
        headers = {} if self._key else {"Authorization": openai.omit}
        given = self._config.options
        further = {key: value for key, value in given.items() if value is not None}
        refused: set[str] = set()
        while True:
            options = _options(request, self._refused | refused, given)
            self._before_request()
            try:
                response = client.chat.completions.with_raw_response.create(
                    model=self._model, extra_headers=headers, extra_body=further, **conversation, **options
                )
            except openai.APIStatusError as error:
                self._has_answered = True
                if (option := _refused_option(error, options)) is None:
                    raise
                refused.add(option)
            else:
                self._has_answered = True
                for option in sorted(refused):
                    self._leave_out(option)
                return response.http_response.json()

    def _before_request(self) -> None:
        """For a subclass that keeps to a rate."""

    def _leave_out(self, option: str) -> None:
        with self._refusal_lock:
            if option not in self._refused:
                log.warning("%s refuses %s, so %s.", self._model, option, _REFUSABLE[option])
            self._refused |= {option}

    def _stop_if_misconfigured(self, error: openai.APIError) -> None:
        """Such a failure would meet every request, so it is the user's to mend and no item's score."""
        url = f"{self._base_url}/chat/completions"
        said = self._describe(error)
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            raise UsageError(f"{url} refused the key ({said}). Put a valid one in {self._config.api_key_env}.")
        if isinstance(error, openai.NotFoundError):
            raise UsageError(f"{url} answered {said}. Check {self.url_setting} and {self.model_setting}.")
        unreachable = isinstance(error, openai.APIConnectionError) and not isinstance(error, openai.APITimeoutError)
        if unreachable and not self._has_answered:
            raise UsageError(f"Nothing answers at {url}. Start the server, or correct {self.url_setting}.")

    def _describe(self, error: Exception) -> str:
        if isinstance(error, openai.APIStatusError):
            body = " ".join(self._without_key(error.response.text).split())
            return f"HTTP {error.status_code}: {body[:200]}"
        return self._without_key(f"{type(error).__name__}: {first_line(error)}")

    def _without_key(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # Half a surrogate pair could not be saved.
        # A short key is a placeholder such as "x", and replacing it would damage replies.
        return text.replace(self._key, "***") if len(self._key) >= 8 else text


def _plain_format(target: TargetConfig, edition: int) -> ArrayFormat | None:
    """The format, if it can write a conversation as plain messages. The others need the model's own template."""
    if target.name not in ("json", "hybrid"):
        return None
    fmt = format_in_edition(target.name, target.trigger, Frame(edition=edition))
    assert isinstance(fmt, ArrayFormat)
    return fmt


def _options(request: Request, refused: frozenset[str], given: Json) -> Json:
    """tooltune's own fields of a request, less those that were refused or that the user has `given`."""
    sampling = request.sampling
    limit = "max_completion_tokens" if "max_tokens" in refused or "max_completion_tokens" in given else "max_tokens"
    options: Json = {"temperature": sampling.temperature, limit: sampling.max_new_tokens}
    if sampling.top_p < 1:
        options["top_p"] = sampling.top_p
    if sampling.seed is not None:
        options["seed"] = sampling.seed
    if request.constraint and request.constraint.answer:
        schema = {"name": "answer", "schema": request.constraint.answer}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {name: value for name, value in options.items() if name not in refused and name not in given}


def _refused_option(error: openai.APIStatusError, sent: Json) -> str | None:
    """The option that the error names. A limit may just be too high, so it counts only if its other name is offered."""
    if error.status_code not in (400, 422) or _is_moderation(error) or _PAST_THE_CONTEXT.search(error.response.text):
        return None
    named = set(re.findall(r"\w+", error.response.text.lower()))
    if "max_completion_tokens" not in named:
        named.discard("max_tokens")
    return next((option for option in _REFUSABLE if option in sent and option in named), None)


def _is_moderation(error: openai.APIError) -> bool:
    """Whether this one prompt was refused. OpenRouter says so with a 403 that lists its reasons."""
    metadata = error.body.get("metadata") if isinstance(error.body, dict) else None
    return error.code in _FILTER_CODES or (isinstance(metadata, dict) and "reasons" in metadata)


def _wire_names(names: Sequence[str]) -> dict[str, str]:
    """For each tool, the name that is sent. OpenAI's API allows no dots in a name, and BFCL has many."""
    wire: dict[str, str] = {}
    for number, name in enumerate(names):
        safe = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[-64:]
        is_taken = safe != name and safe in (*names, *wire.values())
        wire[name] = f"{safe[-56:]}_{number}" if is_taken else safe
    return wire


def _native_conversation(request: Request, names: dict[str, str], edition: int) -> Json:
    messages = to_api_messages(with_every_result(request.turns))
    for message in messages:
        for key in ("reasoning_content", "name"):
            message.pop(key, None)
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["name"] = names.get(function["name"], function["name"])
    renamed = [replace(tool, name=names[tool.name]) for tool in request.listed_tools]
    tools = [tool.to_json() if edition == 1 else tool.as_written() for tool in renamed]
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _sign_calls(messages: list[Json], request: Request, default: str) -> None:
    """Gemini 3 refuses a step whose first call has no thought signature."""
    steps = [turn.calls for turn in request.turns if turn.calls]
    for calls, sent in zip(steps, filter(None, (message.get("tool_calls") for message in messages)), strict=True):
        if signature := calls[0].signature or default:
            sent[0]["extra_content"] = {"google": {"thought_signature": signature}}


def _native_reply(text: str, message: Json, names: dict[str, str]) -> Reply:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    whole_text = text + dumps(functions) if functions else text
    real_names = {wire: name for name, wire in names.items()}
    calls = []
    try:
        for function in functions:
            given = function.get("arguments") or {}
            arguments = DECODER.decode(given) if isinstance(given, str) else given
            name = real_names.get(function["name"], function["name"])
            calls.append(to_call({"name": name, "arguments": arguments}))
    except (ValueError, RecursionError):
        return Reply(whole_text, None)
    if calls and (google := (message["tool_calls"][0].get("extra_content") or {}).get("google")):
        calls[0] = replace(calls[0], signature=google.get("thought_signature", ""))
    return Reply(whole_text, tuple(calls), text)
