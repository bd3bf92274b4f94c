"""A policy whose replies are journalled, for a teacher, a judge and a simulated user."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tooltune.envs import predictions
from tooltune.envs.questions import json_in
from tooltune.inference.request import Policy, PolicySource, Request
from tooltune.store.journal import KeyedJournal
from tooltune.store.keys import tools_text, turns_text
from tooltune.trace import Reply
from tooltune.utils.files import digest


class SavedReplies(ExitStack):
    """No request is paid for twice, and the model is loaded only if one is new. `name` tells it from other models.

    A reply that is empty, cut off or not in the form that was asked for is not saved, so a later command asks again.
    """

    def __init__(self, name: str, source: PolicySource, journal: KeyedJournal) -> None:
        super().__init__()
        self._name = name
        self._source = source
        self._journal = journal
        self._policy: Policy | None = None

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        new: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            if saved := self.saved(request):
                yield index, saved
            else:
                new.setdefault(self.key(request), []).append(index)
        if not new:
            return
        if self._policy is None:
            self._policy = self.enter_context(self._source.open())
        keys = list(new)
        asked = [requests[new[key][0]] for key in keys]
        for number, reply in self._policy.replies(asked):
            if is_usable(reply, asked[number]):
                cost = {"prompt_tokens": reply.prompt_tokens, "new_tokens": reply.new_tokens}
                self._journal.add(keys[number], predictions.to_row(keys[number], reply) | cost)
            yield from ((index, reply) for index in new[keys[number]])

    def saved(self, request: Request) -> Reply | None:
        if (row := self._journal.rows.get(self.key(request))) is None:
            return None
        return replace(predictions.from_row(row), prompt_tokens=row["prompt_tokens"], new_tokens=row["new_tokens"])

    def key(self, request: Request) -> str:
        """Paid replies are stored under it, so it is spelled out. A new part joins it only where that is set."""
        schema = request.constraint.answer if request.constraint else None
        draw = [request.sampling.temperature, request.sampling.seed]
        return digest([self._name, tools_text(request.tools), turns_text(request.turns), schema, draw])[:24]


def is_usable(reply: Reply, request: Request) -> bool:
    if reply.status != "ok":
        return False
    if request.constraint and request.constraint.answer:
        return json_in(reply, request.constraint.answer) is not None
    return bool(reply.calls) or (reply.calls is not None and reply.has_words)
