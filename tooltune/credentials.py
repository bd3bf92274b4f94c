"""Finds secrets: keys of a known format, random values under a credential's name, and passwords."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tooltune.trace import Json

# The start of each vendor's keys, and what follows it.
_FORMATS = {
    r"(?<![A-Za-z0-9])A[KS]IA": r"[0-9A-Z]{16}",
    r"(?<![A-Za-z0-9])AIza": r"[\w-]{35}",
    r"gh[pousr]_|hf_": r"[A-Za-z0-9]{30,}",
    r"github_pat_": r"\w{60,}",
    r"glpat-|xox[abprs]-": r"[\w-]{20,}",
    r"eyJ": r"[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    r"(?<![\w-])SG\.": r"[\w-]{22}\.[\w-]{43}",
}
# These also start words and file names, so the rest must look random.
_WEAK_PREFIX = (
    r"sk[-_](?:[a-z]+\d{0,2}[-_])*|rk_(?:live|test)_|(?:gsk|whsec|r8|npm|fw|pcsk|sbp|ntn|lin_api|shp(?:at|ss|ca))_"
    r"|(?:xai|pplx|tvly|nvapi|csk|pypi|xapp|GOCSPX|sq0(?:atp|csp))-|(?:lsv2_[a-z]{2}|do[opr]_v1|wandb_v1)_|ya29\.|hvs\.|dapi"
)
_KNOWN_FORMAT = re.compile("|".join(f"(?:{start}){rest}" for start, rest in _FORMATS.items()))
_PREFIXED = re.compile(rf"(?<![\w-])(?:{_WEAK_PREFIX})[\w-]{{20,}}")
_PREFIX = re.compile("|".join([*_FORMATS, _WEAK_PREFIX, ""]))
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----(?:\s|\\n)*([A-Za-z0-9+/=\s\\]{60,}?)(?:\s|\\n)*-----END")
# The secret part of a Slack or Discord webhook's address, and of a Telegram bot's token.
_IN_ADDRESS = [
    re.compile(r"hooks\.slack\.com/services/\w+/\w+/(\w{20,})"),
    re.compile(r"/api/webhooks/\d+/([\w-]{40,})"),
    re.compile(r":(AA[\w-]{33})(?![\w-])"),
]
_URL_PASSWORD = re.compile(r"""://[^\s/:@"'\\]{0,100}:([^\s/"'\\]{1,200})@[\w\[]""")
# Marks the characters that keys are made of, so that long runs of them can be found at the speed of a byte search.
_KEY_BYTES = bytes(ord("x" if re.fullmatch(rb"[\w.-]", bytes([byte])) else " ") for byte in range(256))
_LONG_WORD = re.compile(b"x" * 20 + b"x*")

# A bare `key` or `token` is far more often an id or a page, and `secret_name` is a name.
_KEY_NAME = re.compile(
    r"(?:(?:api|access|auth|secret|private|subscription|app|bearer|refresh|session|bot)[-_ ]?(?:key|token)"
    r"|secret|password|authorization|bearer|(?<![a-z])appid)$"
)
_OTHER_KEY_NAME = re.compile(
    r"(?:account|client|signing|encryption|master|admin|license|(?<![a-z])id)[-_]?(?:key|token)$"
)
_VARIABLE = re.compile(r"[A-Z]_(?:KEY|TOKEN)$(?<!PAGE_TOKEN)")
_VALUE = r"[\w+/-][\w.+/-]{14,}[\w+/-]={0,2}"
# One pattern for each name, because `re` finds a literal start much faster than a choice.
_AFTER_NAME = [
    re.compile(rf"""({end})[\\"'` ]{{0,4}}(?:[:=]| is)?[\\"'` ]{{0,4}}(?:basic )?(?<![\w-])({_VALUE})""")
    for end in ("key", "token", "secret", "password", "authorization", "bearer", "appid")
]
_WHOLE_VALUE = re.compile(_VALUE, re.ASCII)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{10,}")
_DIGIT_BESIDE_LETTER = re.compile(r"(?=\d[A-Za-z]|[A-Za-z]\d)")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")

_PASSWORD_NAME = re.compile(r"(?:pass[-_ ]?(?:word|wd|phrase|code)|(?<![a-z])pwd)(?:[-_]?(?:confirm\w*|again|\d))?$")
_PASSWORD_IN_TEXT = re.compile(
    r"""pass(?:word|wd|phrase|code)(?:
        \\*["']?[ ]?[:=][ ]?(?P<quote>\\*["'])(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\\\n])){1,200})(?P=quote)
        | =(?P<bare>[^\s&;,"'\\()<>]{1,200})(?![^\s&;,"'\\)])
        | (?:[ ]is:?|:|[ ]to)[ ][\\"'`*]{0,3}(?P<said>[^\s"'`\\*]{4,200})
    )""",
    re.VERBOSE,
)
# In prose, "the password is wrong" and "Password: at least 8 letters" give none away.
_NO_WORD = re.compile(r"[A-Za-z].*[\d@#$%^&]|[\d@#$%^&][A-Za-z]|\d{4}")
# "Send a new password to ada@example.org" gives only where it goes.
_SENT_TO_AN_ADDRESS = re.compile(r"(?:sen[dt]|forward)(?: \w+){0,3} pass\w+ to \W*[\w.+-]+@[\w-]+(?:\.[a-z]+)+\W*$")
# What stands where a password could, and is none: a type, a flag, a mask, a variable or a stand-in.
_NOT_A_PASSWORD = re.compile(
    r"(?:(?:your|my|new|old|the|user|db|self\.)[-_ ]?)*pass(?:word|wd|phrase|code)?(?:[-_ ]?here)?|str(?:ing)?|text"
    r"|true|false|yes|no|none|null|(?:\w+ )*(?:required|missing|invalid|incorrect)\W*"
    r"|[\W_x]*|[<{$%\[].*[>}\]]|\$[A-Z_]+|.*redacted.*|(?:os\.(?:environ|getenv)|https?:|/[a-z]+/).*",
    re.IGNORECASE,
)
_DUMMY = re.compile(r"(?:[aA0\W_]|eyJ){4,}\d{0,8}|1{4,}")
_SAMPLE_KEYWORDS = ("examples", "example", "example_value", "default", "const", "enum")


class Contents:
    """Every string in a JSON value, keys too, and every object in it."""

    def __init__(self, value: Any) -> None:
        self._strings: list[str] = []
        self._objects: list[Json] = []
        self._collect([value])
        self.text = "\n".join(self._strings)
        self.names: set[str] = set().union(*self._objects)

    def _collect(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is str:
                self._strings.append(value)
            elif type(value) is dict:
                self._strings += value
                self._objects.append(value)
                self._collect(value.values())
            elif type(value) in (list, tuple):
                self._collect(value)

    def under(self, names: Iterable[str], keywords: Iterable[str] = _SAMPLE_KEYWORDS) -> list[str]:
        """The values under these keys. Where a schema stands there, its samples under these keywords."""
        found = [each[name] for name in names for each in self._objects if name in each]
        samples = [[each.get(keyword) for keyword in keywords] if type(each) is dict else each for each in found]
        return Contents(samples)._strings + [str(each) for each in found if type(each) is int and each > 99]


def find(contents: Contents) -> list[str]:
    """The secrets, in the order in which they first stand."""
    text = contents.text
    plain = text.encode("ascii", "replace")  # Each character keeps its place.
    lowered = plain.lower().decode()
    long_words = " ".join(text[word.start() : word.end()] for word in _LONG_WORD.finditer(plain.translate(_KEY_BYTES)))
    found = {*_KNOWN_FORMAT.findall(long_words), *_PRIVATE_KEY.findall(text)}
    named = [value for name, value in _named_in_text(text, lowered) if _is_key_name(name)]
    named += contents.under(filter(_is_key_name, contents.names))
    named += [value for pattern in _IN_ADDRESS for value in pattern.findall(text)]
    found.update(filter(looks_random, [*named, *_PREFIXED.findall(long_words)]))
    passwords = contents.under(filter(_is_password_name, contents.names))
    passwords += [*_URL_PASSWORD.findall(text), *_passwords_in(text, lowered)]
    found.update(each for each in passwords if not _NOT_A_PASSWORD.fullmatch(each))
    secrets = (each for each in found if not _DUMMY.fullmatch(each, len(_prefix(each))))
    return sorted(secrets, key=lambda secret: (text.find(secret), secret))


def _named_in_text(text: str, lowered: str) -> list[tuple[str, str]]:
    """Each long value that follows a word such as `key`, with the end of what stands before it."""
    matches = (match for pattern in _AFTER_NAME for match in pattern.finditer(lowered))
    return [(text[max(0, each.start() - 14) : each.end(1)], text[each.start(2) : each.end(2)]) for each in matches]


def _passwords_in(text: str, lowered: str) -> Iterable[str]:
    for match in _PASSWORD_IN_TEXT.finditer(lowered):
        kind = str(match.lastgroup)
        value = text[match.start(kind) : match.end(kind)]
        if kind == "quoted":
            with suppress(ValueError):  # It may be JSON's spelling of the password.
                value = json.loads(f'"{value}"')
        if _SENT_TO_AN_ADDRESS.search(lowered, max(0, match.start() - 40), match.end()):
            continue
        if kind != "said" or _NO_WORD.search(value := value.rstrip(".,;:)?")):
            yield value


@lru_cache(maxsize=4096)
def _is_key_name(name: str) -> bool:
    return bool(_KEY_NAME.search(name.lower()) or _OTHER_KEY_NAME.search(name.lower()) or _VARIABLE.search(name))


@lru_cache(maxsize=4096)
def _is_password_name(name: str) -> bool:
    return bool(_PASSWORD_NAME.search(name.lower()))


def looks_random(value: str) -> bool:
    """Whether the value is a UUID, or has a long run of letters and digits that is not made of words."""
    if not _WHOLE_VALUE.fullmatch(value):
        return False
    return bool(_UUID.fullmatch(value)) or any(map(_is_jumbled, _LONG_RUN.findall(value)))


def _is_jumbled(run: str) -> bool:
    if len(_DIGIT_BESIDE_LETTER.findall(run)) >= 4:
        return True
    short_words = len(run) / len(_WORD.findall(run)) < 3
    return short_words and len(run) >= 16 and not run.isupper()


def _prefix(secret: str) -> str:
    return _PREFIX.findall(secret)[0]


def dummy(secret: str, number: int) -> str:
    """A stand-in with the secret's prefix, length and kinds of character, for a schema that asks for those."""
    prefix = _prefix(secret)
    digit = "1" if secret.isdigit() else "0"  # A number does not start with 0.
    parts = re.split(r"(\.eyJ)", secret[len(prefix) :])
    for kind, filler in (("[a-z]", "a"), ("[A-Z]", "A"), ("[0-9]", digit)):
        parts[::2] = [re.sub(kind, filler, part) for part in parts[::2]]
    body = "".join(parts)
    mark = "" if number == 1 else str(number)[-max(1, len(body) - 1) :]
    return prefix + body[: len(body) - len(mark)] + mark
