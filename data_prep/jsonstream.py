"""Streams records out of JSON text. Unlike an event parser, it can step over a broken record and go on."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

from tooltune.data_prep import literals
from tooltune.data_prep.ledger import BadRecord, Dropped

# Position, the value or its text, and why it is dropped, if it is.
Entry = tuple[str, Any, Dropped | None]

_CHUNK = 2**20
_MAX_WRAPPERS = 4
_LIST_START = re.compile(r"\[\s*(?=\{)")
_GAP = re.compile(r"[\s,:\ufeff]*")
_STRUCTURE = re.compile(r'\\.?|["\[\]{}]', re.DOTALL)
_SCALAR = re.compile(r"[^\s,\]}]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_CUT_OFF = Dropped("cut_off_file", "the file ends inside this record, or a quote or bracket in it is never closed")


def _checked(value: Any, text: str) -> Any:
    if not text.isascii() and _UNDECODED.search(text):
        raise BadRecord("bad_encoding", "holds bytes that are not UTF-8; save the file as UTF-8")
    return literals.check_value(value)


def _decode(text: str) -> tuple[Any, Dropped | None]:
    try:
        if len(text) > literals.MAX_RECORD_CHARS:
            raise literals.too_large()
        return _checked(literals.DECODER.decode(text.lstrip("\ufeff")), text), None
    except RecursionError:
        return None, literals.too_deep().dropped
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
    """An array of records, records under keys, or one value after another."""

    def __init__(self, file: IO[str], is_record: Callable[[Any], bool]) -> None:
        self._file, self._is_record = file, is_record
        self._text, self._at, self._count = "", 0, 0
        self._cut = False

    def __iter__(self) -> Iterator[Entry]:
        while char := self._peek():
            if char not in "[{":
                start = self._text[self._at : self._at + 40]
                yield self._entry(None, Dropped("not_json", f"found {start!r} where JSON should start"))
                return
            yield from self._container(0)

    def _entry(self, value: Any, dropped: Dropped | None) -> Entry:
        self._count += 1
        self._cut |= dropped is _CUT_OFF
        return f"record {self._count}", value, dropped

    def _more(self, size: int = 4 * _CHUNK) -> bool:
        chunk = self._file.read(size)
        if chunk:
            self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)

    def _peek(self) -> str:
        while True:
            self._at = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at > _CHUNK or not self._more():
                return self._text[self._at : self._at + 1]

    def _container(self, depth: int) -> Iterator[Entry]:
        if self._peek() == "[":
            yield from self._members("]", lambda: [self._entry(*self._value())])
            return
        whole = self._whole()
        while whole is None and len(self._text) - self._at <= literals.MAX_RECORD_CHARS and self._more(len(self._text)):
            whole = self._whole()
        if whole is None:
            # Broken or huge. If it is a wrapper, its sound records can still be read.
            wrapper = self._lists_records()
        else:
            wrapper = not self._is_record(whole[0]) and self._holds_records(whole[0])
        if wrapper:
            yield from self._members("}", lambda: self._under_key(depth))
        elif depth and whole is not None and not self._is_record(whole[0]):
            self._value()
        else:
            yield self._entry(*self._value())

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

    def _under_key(self, depth: int) -> Iterator[Entry]:
        self._value()
        char = self._peek()
        if _LIST_START.match(self._text, self._at) or (char == "{" and depth < _MAX_WRAPPERS):
            yield from self._container(depth + 1)
        else:
            self._value()

    def _members(self, closer: str, member: Callable[[], Any]) -> Iterator[Entry]:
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
        if (whole := self._whole()) is None or whole[1] - self._at > literals.MAX_RECORD_CHARS:
            text = self._skip()
            return (None, _CUT_OFF) if text is None else _decode(text)
        text, self._at = self._text[self._at : whole[1]], whole[1]
        try:
            return _checked(whole[0], text), None
        except BadRecord as bad:
            return text, bad.dropped

    def _skip(self) -> str | None:
        """Moves past one value by counting brackets. Returns its text up to the size limit, or None at the end."""
        if self._text[self._at : self._at + 1] not in ('"', "[", "{"):
            start = self._at
            self._at = max(start + 1, _SCALAR.match(self._text, start).end())  # type: ignore[union-attr]
            return self._text[start : self._at]
        depth, quoted, text = 0, False, ""
        while True:
            end, done = len(self._text), False
            for match in _STRUCTURE.finditer(self._text, self._at):
                if match[0] == "\\":  # Its partner is in the next chunk.
                    end = match.start()
                    break
                quoted ^= match[0] == '"'
                depth += 0 if quoted else (match[0] in "[{") - (match[0] in "]}")
                if done := not depth and not quoted:
                    end = match.end()
                    break
            if len(text) <= literals.MAX_RECORD_CHARS:
                text += self._text[self._at : end]
            self._at = end
            if done:
                return text
            if not self._more():
                self._at = len(self._text)
                return None
