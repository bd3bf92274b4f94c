"""A policy whose replies are journalled, for the judge and the simulated user."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from tooltune.envs import predictions
from tooltune.inference.request import Policy, PolicySource, Request
from tooltune.store.keys import turns_text
from tooltune.trace import Reply
from tooltune.utils.files import append_journal, digest, read_journal, write_jsonl


class SavedReplies(ExitStack):
    """No request is paid for twice, and the model is loaded only if one is new. `name` tells it from other models."""

    def __init__(self, name: str, source: PolicySource, path: Path) -> None:
        super().__init__()
        self._name = name
        self._source = source
        self._path = path
        self._policy: Policy | None = None
        self._rows = {row["id"]: row for row in read_journal(path)}

    def replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        new: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            key = self._key(request)
            if key in self._rows:
                yield index, predictions.from_row(self._rows[key])
            else:
                new.setdefault(key, []).append(index)
        if not new:
            return
        if self._policy is None:
            write_jsonl(self._path, self._rows.values())  # Without a line that a kill left unfinished.
            self._policy = self.enter_context(self._source.open())
        keys = list(new)
        for number, reply in self._policy.replies([requests[new[key][0]] for key in keys]):
            key = keys[number]
            if reply.status == "ok" and reply.text:
                self._rows[key] = predictions.to_row(key, reply)
                append_journal(self._path, [self._rows[key]])
            yield from ((index, reply) for index in new[key])

    def _key(self, request: Request) -> str:
        schema = request.constraint.answer if request.constraint else None
        return digest([self._name, turns_text(request.turns), schema])[:24]
