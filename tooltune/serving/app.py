"""An OpenAI-compatible server for one model."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from tooltune.errors import UsageError
from tooltune.inference.worker import Done, Event, Ticket, Worker
from tooltune.serving.chat_completions import ChatBody
from tooltune.serving.protocol import ApiError, Body, ReplyWriter
from tooltune.serving.responses import ResponsesBody
from tooltune.trace import NO_TOOL_FITS, Json


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = None
    max_queue: int = 32
    max_request_bytes: int = 2**20
    no_tool_reply: str = NO_TOOL_FITS


class _Exchange:
    """One request's place in the queue, and the events that the worker sends it."""

    def __init__(self, body: Body, settings: Settings, in_hand: set["_Exchange"]) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._in_hand = in_hand
        self.ticket = Ticket(body.to_request(settings.no_tool_reply), self._emit, body.stops())
        in_hand.add(self)

    def _emit(self, event: Event) -> None:
        with suppress(RuntimeError):  # The server has shut down.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def next(self, request: Request | None = None) -> str | Done:
        """With `request`, it also watches for the client going away."""
        while True:
            if request and await request.is_disconnected():
                raise ApiError(499, "The client went away.")
            with suppress(TimeoutError):
                event = await asyncio.wait_for(self._events.get(), 0.5)
                break
        if isinstance(event, Exception):
            raise ApiError(400 if isinstance(event, UsageError) else 500, str(event))
        if isinstance(event, Done) and event.reply.calls is None and event.reply.status == "ok":
            raise ApiError(500, f"The model's reply did not parse: {event.reply.text[:200]}")
        return event

    def close(self) -> None:
        self.ticket.cancelled = True
        self._in_hand.discard(self)


class _Stream(StreamingResponse):
    """Frees the place in the queue however the response ends, even if it never starts."""

    def __init__(self, content: AsyncIterator[str], close: Callable[[], None]) -> None:
        super().__init__(content, media_type="text/event-stream")
        self._close = close

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:
            self._close()


async def _events(exchange: _Exchange, writer: ReplyWriter) -> AsyncIterator[str]:
    yield "".join(writer.opening())
    try:
        while isinstance(event := await exchange.next(), str):
            yield "".join(writer.words(event))
        yield "".join(writer.closing(event))
    except ApiError as error:
        yield "".join(writer.failure(error))


async def _read(request: Request, limit: int) -> bytes:
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        if len(raw) > limit:
            raise ApiError(413, f"The request is over the limit of {limit} bytes.", code="request_too_large")
    return bytes(raw)


def create_app(worker: Worker, settings: Settings) -> FastAPI:
    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2].strip()
        if settings.api_key and not secrets.compare_digest(given.encode(), settings.api_key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    app = FastAPI(title="tooltune", dependencies=[Depends(authorise)], openapi_url=None)
    model = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "tooltune"}
    in_hand: set[_Exchange] = set()

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_request: Request, error: ApiError | HTTPException) -> Response:
        error = error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    async def answer(request: Request, kind: type[Body]) -> Response:
        body = kind.read(await _read(request, settings.max_request_bytes))
        if len(in_hand) >= settings.max_queue:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
        writer = body.writer(settings.name, settings.no_tool_reply)
        exchange = _Exchange(body, settings, in_hand)
        try:
            worker.submit(exchange.ticket)
            event = await exchange.next(request)  # A refusal comes first, so a stream still gets its status code.
            while not body.stream and isinstance(event, str):
                event = await exchange.next(request)
        except BaseException:
            exchange.close()
            raise
        if isinstance(event, Done):
            exchange.close()
            return JSONResponse(writer.whole(event))
        return _Stream(_events(exchange, writer), exchange.close)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await answer(request, ResponsesBody)

    return app
