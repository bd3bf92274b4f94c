"""One thread that owns the model. Requests that wait together are decoded as one batch."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tooltune.errors import RunError, UsageError, first_line
from tooltune.generation.decoding import Row
from tooltune.generation.guided import Chooser
from tooltune.generation.inference import for_inference
from tooltune.generation.local import LocalGenerator
from tooltune.generation.models import LoadedModel
from tooltune.generation.request import Request
from tooltune.trace import Reply

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.02
_IDLE_SECONDS = 30


@dataclass(frozen=True)
class Done:
    reply: Reply
    prompt_tokens: int
    new_tokens: int


# "" once the request is accepted, then new words, then one Done. An exception may end it at any point.
Event = str | Done | Exception


@dataclass(eq=False)
class Ticket:
    request: Request
    emit: Callable[[Event], object]
    limit: int | None = None
    sample: Chooser | None = None
    stops: tuple[str, ...] = ()
    cancelled: bool = False
    said: str = ""


class Worker:
    def __init__(self, loaded: LoadedModel, max_new_tokens: int = 1024, batch_size: int = 32) -> None:
        self._generator, self._batch_size = LocalGenerator(loaded, max_new_tokens, batch_size), batch_size
        self._waiting: queue.SimpleQueue[Ticket] = queue.SimpleQueue()
        self._lock, self._running = threading.Lock(), False

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            self._waiting.put(ticket)
            if not self._running:
                self._running = True
                threading.Thread(target=self._work, daemon=True).start()

    def ask(self, request: Request, stops: tuple[str, ...] = ()) -> Done:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.submit(ticket := Ticket(request, events.put, stops=stops))
        try:
            while isinstance(event := events.get(), str):
                pass
        finally:
            ticket.cancelled = True
        if isinstance(event, Exception):
            raise event
        return event

    def _work(self) -> None:
        """Ends when idle, so that a model that is no longer used can be freed."""
        while True:
            with for_inference(self._generator.loaded.model):
                while tickets := self._take():
                    self._serve(tickets)
            with self._lock:
                if self._waiting.empty():
                    self._running = False
                    return

    def _take(self) -> list[Ticket]:
        tickets: list[Ticket] = []
        with suppress(queue.Empty):
            while len(tickets) < self._batch_size:
                tickets.append(self._waiting.get(timeout=_GATHER_SECONDS if tickets else _IDLE_SECONDS))
        return tickets

    def _serve(self, tickets: list[Ticket]) -> None:
        open_rows: dict[Row, Ticket] = {}
        for ticket in (ticket for ticket in tickets if not ticket.cancelled):
            try:
                open_rows[self._generator.row(ticket.request, ticket.limit, ticket.sample)] = ticket
            except Exception as error:  # One odd request must not end the thread.
                ticket.emit(error if isinstance(error, UsageError) else UsageError(first_line(error)))
            else:
                ticket.emit("")
        try:
            for row in self._generator.run(list(open_rows)):
                self._progress(row, open_rows[row])
                if row.status:
                    del open_rows[row]
        except Exception as error:
            log.exception("Generation failed.")
            for ticket in open_rows.values():
                ticket.emit(RunError(f"Generation failed: {first_line(error)}"))

    def _progress(self, row: Row, ticket: Ticket) -> None:
        if row.status == "failed":
            ticket.emit(RunError(row.error))
            return
        loaded = self._generator.loaded
        reply = self._generator.reply(row) if row.status else None
        # A character of several bytes may be only half written.
        words = (
            reply.content
            if reply and reply.calls is not None
            else loaded.fmt.words_so_far(loaded.decode(row.new).rstrip("\ufffd"))
        )
        if found := [words.index(stop) for stop in ticket.stops if stop in words]:
            words, reply = words[: min(found)], Reply(loaded.decode(row.new), ())
        if reply or ticket.cancelled:
            row.status = row.status or "ok"
        held = 0 if reply else max(map(len, ticket.stops), default=1) - 1
        if len(sure := words[: max(0, len(words) - held)]) > len(ticket.said):
            ticket.emit(sure[len(ticket.said) :])
            ticket.said = sure
        if reply:
            ticket.emit(Done(replace(reply, content=words), len(row.prompt), len(row.new) + (reply.status == "ok")))
