"""The rules by which runs of template edition 1 read their data. They apply only while such a run is resumed.

It redacted more, found more overlap, and read a folder's held-out files.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from tooltune.credentials import Contents
from tooltune.data_prep.filters import TraceFilter
from tooltune.data_prep.ledger import Draft
from tooltune.data_prep.pipeline import ReadingRules
from tooltune.data_prep.redact import Redactor
from tooltune.data_prep.sources import Source
from tooltune.data_prep.sources.splits import Choice
from tooltune.redaction import REDACTED, Substitution
from tooltune.trace import Trace, Turn

_KNOWN_FORMATS = re.compile(
    r"(?<![\w-])sk[-_](?=[\w-]{0,200}\d)[\w-]{20,}|AKIA[0-9A-Z]{16}|AIza[\w-]{35}|(?:gh[pousr]|hf)_[A-Za-z0-9]{30,}"
    r"|xox[abprs]-[\w-]{20,}|eyJ[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,}"
)
_VALUE = re.compile(r"(?=[\w.-]{0,200}\d)(?=[\w.-]{0,200}[A-Za-z])[\w-][\w.-]{14,}[\w-]")
_NAME = re.compile(
    r"(api|access|auth|secret|private|subscription|app)[-_ ]?(key|token)|secret|bearer|^(key|token|appid)$", re.I
)
_AFTER_NAME = [
    re.compile(rf"""{end}[\\"'` ]{{0,4}}(?:[:=]| is)?[\\"'` ]{{0,4}}(?<![\w-])({_VALUE.pattern})""")
    for end in ("key", "Key", "KEY", "token", "Token", "TOKEN", "secret", "Secret", "SECRET", "Bearer")
]


class FirstRedactor(Redactor):
    def find(self, contents: Contents) -> list[str]:
        text = contents.text
        named = contents.under(filter(_NAME.search, contents.names), ("examples", "example", "default"))
        keys = [*_KNOWN_FORMATS.findall(text), *filter(_VALUE.fullmatch, named)]
        matches = (match for pattern in _AFTER_NAME for match in pattern.finditer(text))
        return keys + [each[1] for each in matches if _NAME.search(text[max(0, each.start() - 14) : each.start(1)])]

    def hide(self, draft: Draft, secrets: list[str]) -> None:
        draft.trace = Substitution(dict.fromkeys(secrets, REDACTED)).trace(draft.trace)
        draft.note("api_key_redacted")


class FirstTraceFilter(TraceFilter):
    def is_telling(self, turn: Turn, trace: Trace) -> bool:
        return turn.content is trace.query or len(turn.content.split()) > 4


FIRST_RULES = ReadingRules(FirstRedactor, FirstTraceFilter)


def as_begun(source: Source, recorded: Collection[str]) -> Source:
    """The source with just the files that the run recorded, held-out ones too."""
    found = [*source.files, *source.skipped]
    if source.public:  # Its files are recorded by their names alone, which other splits may share.
        found = [file for file in found if file in source.files or file.name not in {f.name for f in source.files}]
    files = tuple(sorted(file for file in found if (file.name if source.public else str(file)) in recorded))
    return replace(source, files=files or source.files, skipped={}, choice=Choice(whole=True))
