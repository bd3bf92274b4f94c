"""Streams records out of JSON Lines, and out of JSON documents: an array, or lists under keys."""

import re
from collections.abc import Callable, Generator, Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

from tooltune.errors import first_line
from tooltune.messages import literals
from tooltune.messages.faults import MAX_DEPTH, BadRecord, Dropped, too_deep

# Position, the value or its text, and why it is dropped, if it is.
Entry = tuple[str, Any, Dropped | None]
IsRecord = Callable[[Any], bool]
# The keys that a value stands under, and the value or its fault.
_Found = tuple[tuple[str, ...], Any]

_PROBE = 2**18
_MAX_WRAPPERS = 4
# An object is held until it ends, since only then is it known to be a record or not. A longer list of records is not.
_HELD_RECORDS = 100
_UNDECODED = re.compile("[\udc80-\udcff]")
_SURROGATE = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
CUT_OFF = Dropped("cut_off_file", "the file ends inside this record, or a quote or bracket in it is never closed")


class BrokenDocument(Exception):
    """The text is not JSON. The message has the position."""


def check_encoding(text: str) -> None:
    """Raises if the text holds bytes that did not decode."""
    if not text.isascii() and _UNDECODED.search(text):
        raise BadRecord("bad_encoding", "holds bytes that are not UTF-8; save the file as UTF-8")


def _decode(line: str) -> tuple[Any, Dropped | None]:
    try:
        if len(line) > literals.MAX_RECORD_CHARS:
            return None, literals.too_large().dropped
        check_encoding(line)
        return literals.check_value(literals.DECODER.decode(line.lstrip("\ufeff").rstrip(", \r\n"))), None
    except RecursionError:
        return None, too_deep().dropped
    except BadRecord as bad:
        return line, bad.dropped
    except ValueError as error:
        reason = "invalid_json" if line.lstrip("\ufeff \t").startswith(("{", "[")) else "not_json"
        return line.rstrip("\n"), Dropped(reason, str(error))


def _lines(file: IO[str], limit: int) -> Iterator[tuple[str, bool]]:
    """The start of each line, and whether a line break ends it. An overlong line is not held in memory."""
    while line := file.readline(limit):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(_PROBE)
        yield line, bool(rest)


def is_json_lines(file: IO[str]) -> bool:
    """Whether one of the first lines is a whole value, in a file that is neither one line nor one array."""
    lines = filter(None, (line.strip("\ufeff \t\r\n") for line, _ in _lines(file, _PROBE)))
    first = next(lines, "")
    if not first.startswith(("{", "[")):
        return True  # Each line then says what is wrong with it.
    if first.endswith(("[", "{")) or (first.startswith("[") and not first.endswith("]")):
        return False
    following = list(islice(lines, 4))
    whole = (line.startswith(("{", "[")) and not _decode(line)[1] for line in (first, *following))
    return bool(following) and any(whole)


def read_lines(file: IO[str]) -> Iterator[Entry]:
    """Each line of a JSON Lines file. A broken one costs only itself."""
    for number, (line, is_ended) in enumerate(_lines(file, literals.MAX_RECORD_CHARS + 1), 1):
        if line.strip("\ufeff \t\r\n"):
            value, dropped = _decode(line)
            is_cut = dropped and dropped.reason == "invalid_json" and not is_ended
            yield f"line {number}", value, CUT_OFF if is_cut else dropped


class _Utf8:
    """A text file as the bytes that ijson reads. With `by_line`, `line` is where the parser stands."""

    def __init__(self, file: IO[str], by_line: bool = False) -> None:
        self._read = file.readline if by_line else file.read
        self._ended_a_line = True
        self.line = 0

    def read(self, size: int) -> bytes:
        text = self._read(size)
        while "\\" in text[-11:] and not text.endswith("\n") and (more := self._read(12)):  # No escape is split.
            text += more
        if text:
            self.line += self._ended_a_line
            self._ended_a_line = text.endswith("\n")
        if "\\ud" in text or "\\uD" in text:  # The parser would write "?" for half of a pair, and say nothing.
            text = _SURROGATE.sub(lambda match: literals.HALF_PAIR if match[1] else match[0], text)
        return text.encode(errors="surrogateescape")


def _events(source: _Utf8) -> Iterator[tuple[str, Any]]:
    import ijson  # Here, so that the GPU check starts on a machine that lacks it.

    return ijson.basic_parse(source, multiple_values=True)


def fault_in(file: IO[str]) -> str:
    """Where a document that does not parse goes wrong. ijson gives no position, so this reads it again by lines."""
    import ijson

    source = _Utf8(file, by_line=True)
    try:
        for _ in _events(source):
            pass
    except (ijson.JSONError, UnicodeError) as error:
        said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        problem = first_line(ValueError(said)).rstrip(".")  # Later lines quote the text, which may hold a secret.
        return f"line {source.line}: {'the file is cut off' if 'EOF' in problem else problem}"
    return "its end"


class Document:
    """An array of records, records under keys, or one value after another.

    `skips` is given the keys above each record, as in `data/test`, and the record. It says whether to leave it out.
    """

    def __init__(self, file: IO[str], is_record: IsRecord, skips: Callable[[str, Any], bool]) -> None:
        self._events = _events(_Utf8(file))
        self._is_record = is_record
        self._skips = skips
        # Of the record that is being read.
        self._chars = 0
        self._fault: BadRecord | None = None

    def __iter__(self) -> Iterator[Entry]:
        import ijson

        count = 0
        try:
            for count, (keys, value) in enumerate(self._found(), 1):
                if isinstance(value, BadRecord):
                    yield f"record {count}", None, value.dropped
                elif not self._skips("/".join(keys), value):
                    yield f"record {count}", value, None
        except (ijson.JSONError, UnicodeDecodeError) as error:
            if not count or "premature EOF" not in str(error):
                raise BrokenDocument(f" after record {count}" if count else "") from error
            yield f"record {count + 1}", None, CUT_OFF

    def _found(self) -> Iterator[_Found]:
        for event, value in self._events:
            if event == "start_array":
                yield from (((), item) for item in self._items())
            elif event == "start_map":
                rest, was_streamed = yield from self._object(())
                if was_streamed or isinstance(rest, dict) and self._is_wrapper(rest):
                    yield from self._records_under((), rest)
                else:
                    yield (), rest
            else:
                yield (), value

    def _object(self, keys: tuple[str, ...]) -> Generator[_Found, None, tuple[Any, bool]]:
        """Yields the records of its long lists as they are read. Returns the rest, and whether there were any."""
        held: dict[str, Any] = {}
        was_streamed = False
        while (key := next(self._events)[1]) is not None:
            event, value = next(self._events)
            if event == "start_map" and len(keys) < _MAX_WRAPPERS:
                value, streamed = yield from self._object((*keys, key))
                was_streamed |= streamed
            elif event == "start_array":
                items = self._items()
                value = list(islice(items, _HELD_RECORDS))
                if len(value) == _HELD_RECORDS and any(map(self._is_record, value)):
                    yield from (((*keys, key), item) for item in chain(value, items))
                    value, was_streamed = [], True
                value += items
            else:
                value = self._member(event, value)
            held[key] = value if held.get(key, value) == value else literals.repeated_key()
            if len(held) > _HELD_RECORDS and self._is_record(value):  # Records under their ids.
                yield from self._records_under(keys, held)
                held, was_streamed = {}, True
        if was_streamed or keys:
            return held, was_streamed
        return held if self._is_wrapper(held) else _first_fault(held) or held, False

    def _is_wrapper(self, value: dict[str, Any], depth: int = 0) -> bool:
        if depth > _MAX_WRAPPERS or self._is_record(value):
            return False
        inside = (each for item in value.values() for each in (item if isinstance(item, list) else [item]))
        objects = (item for item in value.values() if isinstance(item, dict))
        return any(map(self._is_record, inside)) or any(self._is_wrapper(item, depth + 1) for item in objects)

    def _records_under(self, keys: tuple[str, ...], wrapper: dict[str, Any]) -> Iterator[_Found]:
        """Where records stand directly under keys, every object among them counts as one, readable or not."""
        keyed = any(map(self._is_record, wrapper.values()))
        for key, value in wrapper.items():
            if isinstance(value, list) and value and isinstance(value[0], dict | BadRecord):
                yield from (((*keys, key), item) for item in value)
            elif isinstance(value, dict) and self._is_wrapper(value, len(keys)):
                yield from self._records_under((*keys, key), value)
            elif keyed and isinstance(value, dict | BadRecord):
                yield keys, _first_fault(value) or value

    def _items(self) -> Iterator[Any]:
        for event, value in self._events:
            if event == "end_array":
                return
            yield self._member(event, value)

    def _member(self, event: str, value: Any) -> Any:
        """The value that starts with this event, or the `BadRecord` that says why it is refused."""
        self._chars, self._fault = 0, None
        value = self._value(event, value, 0)
        return literals.too_large() if self._chars > literals.MAX_RECORD_CHARS else self._fault or value

    def _value(self, event: str, value: Any, depth: int) -> Any:
        if event == "string":
            self._chars += len(value)
            return value if self._chars <= literals.MAX_RECORD_CHARS else None
        if event not in ("start_map", "start_array"):
            return self._checked(literals.check_value, float(value)) if type(value) is Decimal else value
        if depth > MAX_DEPTH:
            self._fault = too_deep()
            return self._skip()
        members = []
        for inner, item in self._events:
            if inner == "map_key":
                members.append((item, self._value(*next(self._events), depth + 1)))
            elif inner in ("end_map", "end_array"):
                break
            else:
                members.append(self._value(inner, item, depth + 1))
        return self._checked(literals.unique_keys, members) if event == "start_map" else members

    def _checked(self, check: Callable[[Any], Any], value: Any) -> Any:
        """A fault is noted and not raised, since the rest of the record must still be passed."""
        try:
            return check(value)
        except BadRecord as bad:
            self._fault = bad
            return None

    def _skip(self) -> None:
        depth = 1
        while depth:
            event, _ = next(self._events)
            depth += event.startswith("start") - event.startswith("end")


def _first_fault(value: Any) -> BadRecord | None:
    """In an object that was read member by member, and is one record after all."""
    if isinstance(value, dict):
        return next(filter(None, map(_first_fault, value.values())), None)
    members = value if isinstance(value, list) else [value]
    return next((member for member in members if isinstance(member, BadRecord)), None)
