"""What is a credential with high confidence: a known key format, or a random value under a credential's name."""

import re
from functools import lru_cache

# One pattern for each start, because `re` finds a literal start much faster than a choice.
_KNOWN_FORMATS = [
    re.compile(pattern)
    for pattern in (
        r"AKIA(?<![A-Za-z0-9]AKIA)[0-9A-Z]{16}",
        r"AIza(?<![A-Za-z0-9]AIza)[\w-]{35}",
        r"gh[pousr]_[A-Za-z0-9]{30,}",
        r"github_pat_\w{60,}",
        r"glpat-[\w-]{20,}",
        r"hf_[A-Za-z0-9]{30,}",
        r"xox[abprs]-[\w-]{20,}",
        r"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    )
]
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----(?:\s|\\n)*([A-Za-z0-9+/=\s\\]{60,}?)(?:\s|\\n)*-----END")
# `sk-` also starts words and file names, so the rest must look random.
_SECRET_KEY = re.compile(r"sk(?<![\w-]sk)[-_][\w-]{20,}")
_PREFIX = re.compile(r"sk[-_](?:[a-z]+\d{0,2}[-_])*|AKIA|AIza|gh[pousr]_|github_pat_|glpat-|hf_|xox[abprs]-|")

# A bare `key` or `token` is far more often an id or a page, and `secret_name` is a name.
_NAME = re.compile(
    r"(?:(?:api|access|auth|secret|private|subscription|app|bearer|refresh|session|bot)[-_ ]?(?:key|token)"
    r"|secret|password|authorization|bearer|(?<![a-z])appid)$"
)
_VALUE = r"[\w+/-][\w.+/-]{14,}[\w+/-]={0,2}"
_AFTER_NAME = [
    re.compile(rf"""({end})[\\"'` ]{{0,4}}(?:[:=]| is)?[\\"'` ]{{0,4}}(?:basic )?(?<![\w-])({_VALUE})""")
    for end in ("key", "token", "secret", "password", "authorization", "bearer", "appid")
]
_WHOLE_VALUE = re.compile(_VALUE, re.ASCII)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{10,}")
_DIGIT_BESIDE_LETTER = re.compile(r"(?=\d[A-Za-z]|[A-Za-z]\d)")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]|\d+")


@lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    return bool(_NAME.search(name.lower()))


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


def in_text(text: str) -> set[str]:
    """The credentials in a text: by their format, or by the name just before them."""
    keys = {key for pattern in (*_KNOWN_FORMATS, _PRIVATE_KEY) for key in pattern.findall(text)}
    keys.update(filter(looks_random, _SECRET_KEY.findall(text)))
    lowered = text.encode("ascii", "replace").lower().decode()  # Each character keeps its place.
    for pattern in _AFTER_NAME:
        for match in pattern.finditer(lowered):
            name = lowered[max(0, match.start() - 14) : match.end(1)]
            value = text[match.start(2) : match.end(2)]
            if _NAME.search(name) and looks_random(value):
                keys.add(value)
    return keys


def stand_in(key: str, number: int) -> str:
    """A dummy with the key's prefix, length and kinds of character, for a schema that asks for those."""
    prefix = _PREFIX.findall(key)[0]
    body = key[len(prefix) :]
    for kind, dummy in (("[a-z]", "a"), ("[A-Z]", "A"), ("[0-9]", "0")):
        body = re.sub(kind, dummy, body)
    mark = "" if number == 1 else str(number)
    return prefix + body[: len(body) - len(mark)] + mark
