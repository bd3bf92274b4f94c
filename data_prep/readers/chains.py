"""Responses requests that send only what is new, and name the response that they follow."""

from collections.abc import Iterator
from typing import Any

from tooltune.data_prep.ledger import Record
from tooltune.data_prep.readers.bodies import is_list_of_objects
from tooltune.data_prep.readers.join import Spill
from tooltune.data_prep.readers.logs import REQUEST_KEYS, RESPONSE_KEYS, sides
from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import unpack
from tooltune.trace import Json


class Chains:
    def __init__(self) -> None:
        self._responses = Spill()
        self._waiting = Spill()

    def holds_back(self, record: Record) -> bool:
        """Notes the row's response. True if the row must wait, since its history may stand later in the input."""
        row = record.raw
        request, response = sides(row)
        if "input" not in request:
            return False
        whole = response if isinstance(response, dict) else {**row, "output": response}
        previous = _previous(request, whole)
        if isinstance(whole.get("id"), str) and whole.get("output"):
            self._responses.add(whole["id"], (previous, _items(request["input"]) + _items(whole["output"])))
        if previous:
            self._waiting.add(f"{record.file}, {record.position}", record, previous)
        return bool(previous)

    def waiting(self) -> Iterator[tuple[str, Record]]:
        """Each row that was held back, with the id of the response that it follows."""
        return ((previous, record) for previous, records in self._waiting.groups() for record in records)

    def with_history(self, row: Json, previous: str | None) -> Json:
        request, response = sides(row)
        items = _items(request["input"])
        seen = set()
        while previous:
            found = self._responses.first(previous)
            if found is None or previous in seen:
                raise BadRecord("missing_history", f"it follows {previous!r:.60}, which is not in the log")
            seen.add(previous)
            previous, earlier = found
            items = earlier + items
        own = {key: value for key, value in request.items() if key not in (*REQUEST_KEYS, *RESPONSE_KEYS)}
        return {"request": {**own, "input": items}, "response": response}

    def close(self) -> None:
        self._responses.close()
        self._waiting.close()


def _previous(request: Json, response: Json) -> str | None:
    found = request.get("previous_response_id") or response.get("previous_response_id")
    return str(found) if found else None


def _items(value: Any) -> list[Json]:
    if isinstance(value, str) and not is_list_of_objects(value):
        return [{"role": "user", "content": value}]
    return list(unpack(value, set(), "malformed_record"))
