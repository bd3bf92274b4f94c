"""Streams records out of JSON text.

An event parser such as ijson ends at the first error, and one NaN, raw line break or stray byte would then cost every
later record. This steps over a broken record and goes on.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any

from tooltune.messages import literals
from tooltune.messages.faults import BadRecord, Dropped, too_deep

# Position, the value or its text, and why it is dropped, if it is.
Entry = tuple[str, Any, Dropped | None]

_CHUNK = 2**20
_MAX_WRAPPERS = 4
_LIST_START = re.compile(r"\[\s*(?=\{)")
_KEYED_START = re.compile(r'\{\s*"[^"]*"\s*:\s*(?=\{)')
_NEXT_OBJECT = re.compile(r"\}\s*,?\s*(?=\{)")
_AFTER_MEMBER = re.compile(r"\s*(?:[,\]{]|\Z)")
_GAP = re.compile(r"[\s,:\ufeff]*")
_STRUCTURE = re.compile(r'\\.?|["\[\]{}]', re.DOTALL)
_SCALAR = re.compile(r"[^\s,\]}]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_CUT_OFF = Dropped("cut_off_file", "the file ends inside this record, or a quote or bracket in it is never closed")


class LostPlace(Exception):
    """A quote or a bracket is missing, so it is not known where the next record starts."""


def check_encoding(text: str) -> None:
    """Raises if the text holds bytes that did not decode."""
    if not text.isascii() and _UNDECODED.search(text):
        raise BadRecord("bad_encoding", "holds bytes that are not UTF-8; save the file as UTF-8")


def _checked(value: Any, text: str) -> Any:
    check_encoding(text)
    return literals.check_value(value)


def _decode(text: str) -> tuple[Any, Dropped | None]:
    try:
        if len(text) > literals.MAX_RECORD_CHARS:
            raise literals.too_large()
        return _checked(literals.DECODER.decode(text.lstrip("\ufeff")), text), None
    except RecursionError:
        return None, too_deep().dropped
    except BadRecord as bad:
        return (text if len(text) < _CHUNK else None), bad.dropped
    except ValueError as error:
        return text, Dropped("invalid_json", str(error))


def is_json_lines(file: IO[str]) -> bool:
    """True if one of the first lines is a whole object, and the file is not one array or one long line."""
    head = file.read(4 * _CHUNK).lstrip("\ufeff \t\r\n")
    lines = [line for line in head.split("\n", 200)[:200] if line.strip()][:5]
    if len(lines) < 2 or head.startswith("[") or lines[0].rstrip().endswith(("[", "{")):
        return False
    return any(line.startswith("{") and _decode(line)[1] is None for line in lines)


def read_lines(file: IO[str]) -> Iterator[Entry]:
    """Each line of a JSON Lines file. An overlong one is passed over without being held in memory."""
    number = 0
    while line := file.readline(literals.MAX_RECORD_CHARS + 1):
        number += 1
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(_CHUNK)
        if not line.isspace():
            value, dropped = _decode(line.rstrip(",\n"))
            if dropped and dropped.reason == "invalid_json" and not rest:
                dropped = _CUT_OFF
            yield f"line {number}", value, dropped


class Document:
    """An array of records, records under keys, or one value after another.

    `skips` is given the keys above each record, as in `data/test`, and says whether to leave it out.
    """

    def __init__(self, file: IO[str], is_record: Callable[[Any], bool], skips: Callable[[str], bool]) -> None:
        self._file = file
        self._is_record = is_record
        self._skips = skips
        self._keys: list[str] = []
        # What is read of the file and not yet passed, the place in it, and the line breaks that were before it.
        self._text = ""
        self._at = 0
        self._lines_before = 0
        self._count = 0
        self._cut = False

    def __iter__(self) -> Iterator[Entry]:
        while char := self._peek():
            if char not in "[{":
                problem = f"found {self._text[self._at : self._at + 40]!r} where JSON should start"
                if self._count and self._text.find("{", self._at) >= 0:
                    raise LostPlace(f"line {self._line()}, after record {self._count}: {problem}")
                yield self._entry(None, Dropped("not_json", problem))
                return
            yield from self._container()

    def _entry(self, value: Any, dropped: Dropped | None) -> Entry:
        self._count += 1
        self._cut |= dropped is _CUT_OFF
        return f"record {self._count}", value, dropped

    def _line(self) -> int:
        return self._lines_before + self._text.count("\n", 0, self._at) + 1

    def _more(self, size: int = 4 * _CHUNK) -> bool:
        chunk = self._file.read(size)
        if chunk:
            self._lines_before = self._line() - 1
            self._text = self._text[self._at :] + chunk
            self._at = 0
        return bool(chunk)

    def _peek(self) -> str:
        """Moves to the next character that is not a gap, and gives it."""
        while True:
            self._at = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at > _CHUNK or not self._more():
                return self._text[self._at : self._at + 1]

    def _container(self) -> Iterator[Entry]:
        if self._peek() == "[":
            yield from self._members("]", self._array_member)
            return
        whole = self._whole_object()
        if self._is_wrapper(whole):
            yield from self._wrapper(whole)
        else:
            yield from self._record()

    def _record(self) -> list[Entry]:
        entry = self._entry(*self._value())
        return [] if self._skips("/".join(self._keys)) and entry[2] is not _CUT_OFF else [entry]

    def _whole_object(self) -> Any:
        """The object that starts here, or None if it is broken or huge."""
        whole = self._whole()
        while whole is None and len(self._text) - self._at <= literals.MAX_RECORD_CHARS and self._more(len(self._text)):
            whole = self._whole()
        return None if whole is None else whole[0]

    def _is_wrapper(self, whole: Any) -> bool:
        if whole is None:  # Its sound records can still be read.
            return self._lists_records() or self._keys_records()
        return not self._is_record(whole) and self._holds_records(whole)

    def _array_member(self) -> list[Entry]:
        entries = self._record()
        if not _AFTER_MEMBER.match(self._text, self._at):
            found = self._text[self._at : self._at + 40]
            raise LostPlace(f"line {self._line()}, at record {self._count}: found {found!r} where a comma should be")
        return entries

    def _wrapper(self, whole: Any) -> Iterator[Entry]:
        """Where records stand directly under keys, every object among them counts as one, readable or not."""
        keyed = self._keys_records() if whole is None else any(map(self._is_record, whole.values()))
        yield from self._members("}", lambda: self._under_key(keyed))

    def _holds_records(self, value: Any, depth: int = 0) -> bool:
        if isinstance(value, list):
            return any(map(self._is_record, value))
        if not isinstance(value, dict) or depth > _MAX_WRAPPERS:
            return False
        return any(self._is_record(item) or self._holds_records(item, depth + 1) for item in value.values())

    def _lists_records(self) -> bool:
        """Whether a record stands as the first item of some list near the start."""
        for match in islice(_LIST_START.finditer(self._text, self._at, self._at + _CHUNK), 20):
            if (whole := self._whole(match.end())) is not None and self._is_record(whole[0]):
                return True
        return False

    def _keys_records(self) -> bool:
        """Whether a record stands under the first key."""
        start = _KEYED_START.match(self._text, self._at)
        whole = self._whole(start.end()) if start else None
        return whole is not None and self._is_record(whole[0])

    def _under_key(self, keyed: bool) -> Iterator[Entry]:
        key, _ = self._value()
        char = self._peek()
        whole = self._whole_object() if char == "{" else None
        is_wrapper = char == "{" and len(self._keys) < _MAX_WRAPPERS and self._is_wrapper(whole)
        if is_wrapper or _LIST_START.match(self._text, self._at):
            self._keys.append(str(key))
            yield from self._wrapper(whole) if is_wrapper else self._container()
            self._keys.pop()
        elif char == "{" and (keyed or whole is None):
            yield from self._record()
        else:
            self._value()

    def _members(self, closer: str, member: Callable[[], Iterable[Entry]]) -> Iterator[Entry]:
        self._at += 1
        while (char := self._peek()) and char != closer:
            yield from member()
        if char:
            self._at += 1
        elif not self._cut:
            yield self._entry(None, _CUT_OFF)

    def _whole(self, start: int | None = None) -> tuple[Any, int] | None:
        try:
            return literals.DECODER.raw_decode(self._text, self._at if start is None else start)
        except (ValueError, RecursionError, BadRecord):
            return None

    def _value(self) -> tuple[Any, Dropped | None]:
        whole = self._whole()
        if whole is None or whole[1] - self._at > literals.MAX_RECORD_CHARS:
            return self._unusual_value()
        value, end = whole
        text = self._text[self._at : end]
        self._at = end
        try:
            return _checked(value, text), None
        except BadRecord as bad:
            return text, bad.dropped

    def _unusual_value(self) -> tuple[Any, Dropped | None]:
        """One that is broken, too large, or longer than what is read so far."""
        line = self._line()
        text, closed = self._skip()
        value, dropped = _decode(text)
        if dropped and (dropped.reason == "invalid_json" or not closed) and self._swallowed_a_record(text):
            raise LostPlace(f"record {self._count + 1}, which starts on line {line}, is broken{_error_in(text)}")
        return (value, dropped) if closed else (None, _CUT_OFF)

    def _swallowed_a_record(self, text: str) -> bool:
        for match in islice(_NEXT_OBJECT.finditer(text), 5000):
            try:
                value, _ = literals.DECODER.raw_decode(text, match.end())
            except (ValueError, RecursionError, BadRecord):
                continue
            if self._is_record(value):
                return True
        return False

    def _skip(self) -> tuple[str, bool]:
        """Moves past one value by counting brackets. Gives its text up to the size limit, and whether it ended."""
        if self._text[self._at : self._at + 1] not in ('"', "[", "{"):
            start = self._at
            self._at = max(start + 1, _SCALAR.match(self._text, start).end())  # type: ignore[union-attr]
            return self._text[start : self._at], True
        brackets = _Brackets()
        text = ""
        while True:
            end = brackets.scan(self._text, self._at)
            if len(text) <= literals.MAX_RECORD_CHARS:
                text += self._text[self._at : end]
            self._at = end
            if brackets.closed:
                return text, True
            if not self._more():
                self._at = len(self._text)
                return text, False


class _Brackets:
    """Follows quotes and brackets from one chunk to the next."""

    def __init__(self) -> None:
        self._depth = 0
        self._quoted = False
        self.closed = False

    def scan(self, text: str, start: int) -> int:
        """Gives the end of the value, or else how far the text is used up."""
        for match in _STRUCTURE.finditer(text, start):
            mark = match[0]
            if mark == "\\":  # Its partner is in the next chunk.
                return match.start()
            if mark == '"':
                self._quoted = not self._quoted
            elif not self._quoted and mark in ("[", "{"):
                self._depth += 1
            elif not self._quoted and mark in ("]", "}"):
                self._depth -= 1
            if not self._depth and not self._quoted:
                self.closed = True
                return match.end()
        return len(text)


def _error_in(text: str) -> str:
    try:
        literals.DECODER.raw_decode(text)
    except json.JSONDecodeError as error:
        return f" near {text[max(0, error.pos - 30) : error.pos + 10]!r} ({error.msg})"
    except (RecursionError, BadRecord):
        pass
    return ""
