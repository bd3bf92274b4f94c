"""Reads the plain text to annotate."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tooltune.data_prep.containers import entries, open_text
from tooltune.data_prep.ledger import Ledger, Record
from tooltune.data_prep.sources import SUFFIXES
from tooltune.errors import UsageError
from tooltune.messages.faults import Dropped
from tooltune.redaction import MAX_TEXT_CHARS, redacted_record

SAMPLE = Path(__file__).parent / "data" / "sample.txt"


@dataclass(frozen=True)
class Text:
    """`position` says where in its file it stands, and `date` when it was written."""

    text: str
    position: str
    date: str | None = None


def _text_of(row: Any) -> str | None:
    if isinstance(row, dict) and isinstance(row.get("question"), str) and isinstance(row.get("answer"), str):
        # GSM8K: its own calculator marks would give the calls away.
        worked = re.sub(r"####\s*(.*)", r"The answer is \1.", re.sub(r"<<.*?>>", "", row["answer"]))
        return f"{row['question']}\n{worked}"
    text = row.get("text") if isinstance(row, dict) else row
    return text if isinstance(text, str) and text.strip() else None


def _lines(path: Path) -> Iterator[tuple[str, str, None]]:
    with open_text(path) as file:
        yield from ((f"line {number}", line, None) for number, line in enumerate(file, 1) if line.strip())


def read_texts(name: str | Path, limit: int | None = None) -> tuple[list[Text], Ledger]:
    """A text file has one text on each line. Records have `text`, and may have `date`; or they are GSM8K's."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"{name} is not a file. Name a text file, or JSON Lines with a text field.")
    holds_records = path.suffix in SUFFIXES and not path.name.endswith(".txt.gz")
    rows = entries(path, lambda row: _text_of(row) is not None) if holds_records else _lines(path)
    ledger = Ledger()
    texts: list[Text] = []
    for position, row, dropped in rows:
        ledger.read += 1
        if dropped or (text := _text_of(row)) is None:
            ledger.drop(Record(str(name), position), dropped or Dropped("no_text", "it has no text field"))
        elif re.search("[\0\ud800-\udfff]", text):
            ledger.drop(Record(str(name), position), Dropped("bad_encoding", "save the file as UTF-8"))
        elif len(text) > MAX_TEXT_CHARS:
            ledger.drop(Record(str(name), position), Dropped("too_long", f"over {MAX_TEXT_CHARS:,} characters"))
        elif limit and len(texts) >= limit:
            ledger.drop(Record(str(name), position), Dropped("over_limit"))
        else:
            date = str(row["date"]) if isinstance(row, dict) and row.get("date") else None
            redacted, _ = redacted_record(text, "")
            ledger.repaired.update(["api_key_redacted"] if redacted != text else [])
            texts.append(Text(redacted.strip(), position, date))
    if not ledger.read:
        raise UsageError(f"{name} is empty. Give one text on each line, or JSON Lines with a text field.")
    ledger.kept = len(texts)
    ledger.require_some()
    return texts, ledger
