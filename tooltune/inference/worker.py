"""One thread that owns the model. Requests join those that are already being decoded."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tooltune.errors import RunError, UsageError, first_line
from tooltune.formats.grammar import Constraint
from tooltune.inference import structured
from tooltune.inference.batch import Row
from tooltune.inference.decoding import RunningRows
from tooltune.inference.local import LocalPolicy
from tooltune.inference.model_setup import for_inference
from tooltune.inference.models import LoadedModel
from tooltune.inference.request import Request
from tooltune.trace import Reply

log = logging.getLogger(__name__)

_MOST_ROWS = 32
# Requests that are sent together arrive a little apart, and their common prefix runs once only if they start together.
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
    """A request, and where its events go. `stops` are the caller's texts at which the words end."""

    request: Request
    emit: Callable[[Event], object]
    stops: tuple[str, ...] = ()
    cancelled: bool = False
    has_chosen_to_answer: bool = False
    said: str = ""


class Worker:
    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self._policy = LocalPolicy(loaded)
        self._waiting: queue.SimpleQueue[Ticket] = queue.SimpleQueue()
        self._open: dict[Row, Ticket] = {}
        self._lock = threading.Lock()
        self._running = False

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            self._waiting.put(ticket)
            if not self._running:
                self._running = True
                threading.Thread(target=self._work, daemon=True).start()

    def ask(self, request: Request, stops: tuple[str, ...] = ()) -> Done:
        """Submits a request and waits for its whole reply."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        ticket = Ticket(request, events.put, stops)
        self.submit(ticket)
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
            try:
                with for_inference(self.loaded.model):
                    self._serve()
            except Exception as error:  # Whatever it was, nobody may be left waiting.
                log.exception("Generation failed.")
                for ticket in [*self._open.values(), *self._arrivals(patience=0)]:
                    ticket.emit(RunError(f"Generation failed: {first_line(error)}"))
                self._open.clear()
            with self._lock:
                if self._waiting.empty():
                    self._running = False
                    return

    def _serve(self) -> None:
        rows = RunningRows(self.loaded.model, self.loaded.stops, _MOST_ROWS)
        while True:
            tickets = self._arrivals(patience=0 if self._open else _IDLE_SECONDS)
            if not tickets and not self._open:
                return
            for ticket in tickets:
                if row := self._accept(ticket):
                    rows.add(row)
            for row in rows.step():
                ticket = self._open[row]
                if structured.wants_json(ticket.request) and structured.may_call(ticket.request):
                    self._report_choice(row, ticket)
                else:
                    self._report(row, ticket)
                if row.status:
                    del self._open[row]

    def _arrivals(self, patience: float) -> list[Ticket]:
        tickets: list[Ticket] = []
        with suppress(queue.Empty):
            while len(tickets) < _MOST_ROWS:
                tickets.append(self._waiting.get(timeout=min(patience, _GATHER_SECONDS) if tickets else patience))
        return tickets

    def _accept(self, ticket: Ticket) -> Row | None:
        if ticket.cancelled:
            return None
        try:
            row = self._row(ticket)
        except Exception as error:  # One odd request must not end the others.
            ticket.emit(error if isinstance(error, UsageError) else UsageError(first_line(error)))
            return None
        self._open[row] = ticket
        if not ticket.has_chosen_to_answer:  # Otherwise this is its second row, and it was accepted with the first.
            ticket.emit("")
        return row

    def _row(self, ticket: Ticket) -> Row:
        if structured.wants_json(ticket.request):
            json_alone = structured.for_json_alone(ticket.request)
            row = self._policy.row(json_alone)  # Also if it is not needed yet, so that a bad schema is refused now.
            if ticket.has_chosen_to_answer or not structured.may_call(ticket.request):
                ticket.request = json_alone
                return row
        request = ticket.request
        leaves_all_free = request.constraint and replace(request.constraint, answer=None) == Constraint()
        if leaves_all_free and not self.loaded.fmt.has_grammar:
            request = replace(request, constraint=None)
        row = self._policy.row(request)
        row.enough = self._policy.reached_stop_text
        return row

    def _report_choice(self, row: Row, ticket: Ticket) -> None:
        """Where the answer must be JSON, calls are passed on, but words only lead to a second request."""
        if ticket.cancelled:
            row.status = "ok"
        if row.status is None:
            return
        reply = self._policy.reply(row, ticket.request)
        if reply.status == "failed":
            ticket.emit(RunError(row.error))
        elif reply.status == "ok" and not reply.calls:
            ticket.has_chosen_to_answer = True
            self._waiting.put(ticket)
        else:
            ticket.emit(_done(replace(reply, content=""), row))

    def _report(self, row: Row, ticket: Ticket) -> None:
        """Emits the words that are now certain, and the reply once the row is finished."""
        if row.status == "failed":
            ticket.emit(RunError(row.error))
            return
        text = self.loaded.decode(row.new)
        whole_characters = text.rstrip("\ufffd")  # One of several bytes may be only half written.
        if structured.wants_json(ticket.request):
            reply = Reply(text, (), status=row.status) if row.status else None
            words = whole_characters
        else:
            reply = self._policy.reply(row, ticket.request) if row.status else None
            parsed = reply and reply.calls is not None
            words = reply.content if reply and parsed else self.loaded.fmt.words_so_far(whole_characters)
        if stopped_at := [words.index(stop) for stop in ticket.stops if stop in words]:
            words = words[: min(stopped_at)]
            reply = Reply(text, ())
        if reply or ticket.cancelled:
            row.status = row.status or "ok"
        might_start_a_stop = 0 if reply else max(map(len, ticket.stops), default=1) - 1
        certain = words[: max(0, len(words) - might_start_a_stop)]
        if len(certain) > len(ticket.said):
            ticket.emit(certain[len(ticket.said) :])
            ticket.said = certain
        if reply:
            ticket.emit(_done(replace(reply, content=words), row))


def _done(reply: Reply, row: Row) -> Done:
    end_token = int(reply.status == "ok")
    return Done(reply, len(row.prompt), len(row.new) + end_token)
