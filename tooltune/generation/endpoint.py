"""Replies from any OpenAI-compatible endpoint."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import httpx

from tooltune.config import EndpointConfig, TargetConfig
from tooltune.errors import UsageError, first_line
from tooltune.files import dumps
from tooltune.formats import ArrayFormat, make_format
from tooltune.formats.base import DECODER, to_call
from tooltune.generation.request import Request
from tooltune.trace import Json, Reply, to_messages

_WORTH_RETRYING = {408, 409, 425, 429, 500, 502, 503, 504}


class EndpointGenerator:
    def __init__(self, config: EndpointConfig, target: TargetConfig, model: str, max_new_tokens: int) -> None:
        self._config, self._model, self._limit = config, model, max_new_tokens
        self._url = str(config.url).rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = os.environ.get(config.api_key_env, "").strip()
        fmt = None if config.native_tools or target.name == "native" else make_format(target.name, target.trigger)
        self._fmt = fmt if isinstance(fmt, ArrayFormat) else None
        self._reached = False

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=self._config.concurrency)
        with httpx.Client(headers=headers, timeout=self._config.timeout, limits=limits) as client:
            pool = ThreadPoolExecutor(self._config.concurrency)
            try:
                places = {pool.submit(self._ask, client, request): index for index, request in enumerate(requests)}
                for done in as_completed(places):
                    yield places[done], done.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _ask(self, client: httpx.Client, request: Request) -> Reply:
        tools = request.shown + request.tools
        names = _wire_names([tool.name for tool in tools])
        body: Json = {"model": self._model, "temperature": 0, "max_tokens": self._limit}
        body |= {"messages": self._fmt.messages(tools, request.turns)} if self._fmt else _native_body(request, names)
        try:
            choice = self._post(client, body)["choices"][0]
            text = self._without_key(choice["message"].get("content") or "")
            reply = self._fmt.parse(text) if self._fmt else _native_reply(text, choice["message"], names)
        except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            return Reply(self._without_key(f"{type(error).__name__}: {first_line(error)}"), None, status="failed")
        return replace(reply, status="cut_off") if choice.get("finish_reason") == "length" else reply

    def _post(self, client: httpx.Client, body: Json) -> Json:
        attempt = 0
        while True:
            last, pause = attempt >= self._config.retries, 0.5 * 2**attempt
            try:
                response = client.post(self._url, json=body)
            except httpx.TransportError as error:
                if last and isinstance(error, httpx.ConnectError) and not self._reached:
                    raise UsageError(
                        f"Nothing answers at {self._url}. Start the server, or correct eval.endpoint.url."
                    ) from error
                if last:
                    raise
            else:
                self._reached = True
                if last or response.status_code not in _WORTH_RETRYING:
                    return self._content(response)
                asked = response.headers.get("retry-after", "")
                pause = float(asked) if asked.isdigit() else pause
            time.sleep(min(pause, 60))
            attempt += 1

    def _content(self, response: httpx.Response) -> Json:
        if response.is_success:
            return response.json()
        said = f"HTTP {response.status_code}: {self._without_key(response.text)[:200]}"
        if response.status_code in (401, 403):
            raise UsageError(f"{self._url} refused the key ({said}). Put a valid one in {self._config.api_key_env}.")
        if response.status_code == 404:
            raise UsageError(f"{self._url} answered {said}. Check eval.endpoint.url and eval.endpoint.model.")
        raise ValueError(said)

    def _without_key(self, text: str) -> str:
        text = text.encode(errors="replace").decode()
        # A short key is a placeholder such as "x", and replacing it would damage replies.
        return text.replace(self._key, "***") if len(self._key) >= 8 else text


def _wire_names(names: Sequence[str]) -> dict[str, str]:
    """OpenAI's API allows no dots in a name, and BFCL has many."""
    wire: dict[str, str] = {}
    for number, name in enumerate(names):
        safe = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[-64:]
        wire[name] = f"{safe[-56:]}_{number}" if safe != name and safe in (*names, *wire.values()) else safe
    return wire


def _native_body(request: Request, names: dict[str, str]) -> Json:
    messages = to_messages(request.turns)
    for message in messages:
        for key in ("reasoning_content", "weight", "name"):
            message.pop(key, None)
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"].values()
            call["function"] = {"name": names.get(name, name), "arguments": dumps(arguments)}
    tools = [replace(tool, name=names[tool.name]).to_json() for tool in request.shown + request.tools]
    return {"messages": messages} | ({"tools": tools} if tools else {})


def _native_reply(text: str, message: Json, names: dict[str, str]) -> Reply:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    shown, real = text + (dumps(functions) if functions else ""), {wire: name for name, wire in names.items()}
    try:
        calls = []
        for function in functions:
            given = function.get("arguments") or {}
            arguments = DECODER.decode(given) if isinstance(given, str) else given
            calls.append(to_call({"name": real.get(function["name"], function["name"]), "arguments": arguments}))
    except (ValueError, RecursionError):
        return Reply(shown, None)
    return Reply(shown, tuple(calls), text)
