"""The door for outside text: secrets become stand-ins, and text past a size limit stays out.

Records, tasks, schemas and the results of live tools all pass here before anything stores or sends them.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tooltune import credentials
from tooltune.credentials import Contents
from tooltune.trace import Call, Tool, Trace, Turn
from tooltune.utils.files import cache_dir

REDACTED = "REDACTED_KEY"
# About a quarter of a million tokens. Tokenising takes some 200 bytes of memory a character.
MAX_TEXT_CHARS = 2**20

# A shorter secret, which is a password, may also be a part of a word or the name of something.
_UNMISTAKABLE = 16
_CUT_SECRET = 6

StandIn = Callable[[str, int], str]


def placeholder(secret: str, number: int) -> str:
    return REDACTED if number == 1 else f"{REDACTED}_{number}"


class Substitution:
    """Replaces texts wherever they stand. A short one is replaced only as a whole word, and never in a name."""

    def __init__(self, substitutes: Mapping[str, str]) -> None:
        # Results and arguments are often JSON inside a string, where a quote or an accent is spelled otherwise.
        self._substitutes = {
            json.dumps(old, ensure_ascii=escapes)[1:-1]: json.dumps(new)[1:-1]
            for old, new in substitutes.items()
            for escapes in (True, False)
        } | dict(substitutes)
        texts = sorted(self._substitutes, key=len, reverse=True)
        long = [re.escape(text) for text in texts if len(text) >= _UNMISTAKABLE]
        short = [re.escape(text) for text in texts if len(text) < _UNMISTAKABLE]
        words = [rf"(?:(?<![A-Za-z0-9_])|(?<=\\[nt])){text}(?![A-Za-z0-9_])" for text in short]
        self._in_names = re.compile("|".join(long) or "(?!)")
        self._in_values = re.compile("|".join(long + words) or "(?!)")

    def name(self, text: str) -> str:
        return self._in_names.sub(lambda match: self._substitutes[match[0]], text)

    def text(self, text: str) -> str:
        return self._in_values.sub(lambda match: self._substitutes[match[0]], text)

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.name(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if type(value) is int and (new := self._substitutes.get(str(value))):
            return int(new) if new.isdecimal() else new
        return self.text(value) if isinstance(value, str) else value

    def tool(self, tool: Tool) -> Tool:
        written = tool.written and self._schema(tool.written)
        return Tool(self.name(tool.name), self.text(tool.description), self._schema(tool.parameters), written)

    def _schema(self, value: Any) -> Any:
        """A password that is also the name of a parameter or of a type must not break the schema."""
        if isinstance(value, list):
            return [self._schema(item) for item in value]
        if not isinstance(value, dict):
            return self.value(value)
        return {
            self.name(key): item if key in ("type", "required") and not isinstance(item, dict) else self._schema(item)
            for key, item in value.items()
        }

    def trace(self, trace: Trace) -> Trace:
        return replace(
            trace,
            id=self.name(trace.id),
            tools=tuple(map(self.tool, trace.tools)),
            turns=tuple(map(self._turn, trace.turns)),
            rejected=trace.rejected and self._turn(trace.rejected),
            synthetic=self.value(trace.synthetic),
        )

    def _turn(self, turn: Turn) -> Turn:
        calls = tuple(Call(self.name(call.name), self.value(call.arguments)) for call in turn.calls)
        return replace(turn, content=self.text(turn.content), thought=self.text(turn.thought), calls=calls)


def redacted_record(record: Any, message: str) -> tuple[Any, str]:
    """A record in any shape, and a message about it, without their secrets. The message may quote one cut short."""
    secrets = credentials.find(Contents([record, message]))
    if not secrets:
        return record, message
    substitution = Substitution(dict.fromkeys(secrets, REDACTED))
    message = substitution.text(message)
    for secret in secrets:
        starts = (secret[:end] for end in range(min(len(secret), len(message)), _CUT_SECRET, -1))
        if start := next((start for start in starts if start in message), None):
            message = message.replace(start, REDACTED)
    return substitution.value(record), message


class Vault:
    """Remembers what each stand-in stands for, so that a live tool gets the real value back. It is never stored.

    A stand-in follows from its secret, so a task, a tool's result and a later process all give the same one.
    """

    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}
        self._secrets: dict[str, str] = {}

    def stand_in(self, secret: str, style: StandIn = placeholder) -> str:
        # A salt, or a list of common passwords could be checked against the number.
        salt = b"" if credentials.looks_random(secret) else _salt()
        number = 100_000 + int.from_bytes(hashlib.sha256(salt + secret.encode(errors="replace")).digest()) % 900_000
        while self._secrets.get(made := style(secret, number), secret) != secret:
            number += 1
        self._secrets[made] = secret
        self._stand_ins[secret] = made
        return made

    def hide(self, text: str, tools: Iterable[Tool] = ()) -> str:
        """The text with stand-ins. `tools` are those to which the model may pass one."""
        self._learn(Contents(text), tools)
        present = {secret: made for secret, made in self._stand_ins.items() if _stands_in(secret, text)}
        return Substitution(present).text(text) if present else text

    def hide_in_tools(self, tools: Iterable[Tool]) -> tuple[Tool, ...]:
        tools = tuple(tools)
        secrets = self._learn(Contents([(tool.description, tool.schema) for tool in tools]), tools)
        substitution = Substitution({secret: self._stand_ins[secret] for secret in secrets})
        return tuple(map(substitution.tool, tools)) if secrets else tools

    def reveal(self, value: Any) -> Any:
        """The JSON value with the secrets in the place of their stand-ins."""
        text = json.dumps(value, ensure_ascii=False)
        present = {made: secret for made, secret in self._secrets.items() if _stands_in(made, text)}
        return Substitution(present).value(value) if present else value

    def has_forgotten(self, text: str) -> bool:
        """Whether the text has a stand-in that another process made."""
        return any(made not in self._secrets for made in re.findall(rf"{REDACTED}_\d{{6}}", text))

    def _learn(self, contents: Contents, tools: Iterable[Tool]) -> list[str]:
        secrets = credentials.find(contents)
        for secret in secrets:
            if secret not in self._stand_ins:
                self.stand_in(secret, credentials.dummy if _is_asked_for(secret, tools) else placeholder)
        return secrets


def _stands_in(part: str, text: str) -> bool:
    return part in text or any(json.dumps(part, ensure_ascii=escapes)[1:-1] in text for escapes in (True, False))


def _is_asked_for(secret: str, tools: Iterable[Tool]) -> bool:
    """Whether a parameter's pattern takes the secret, and would refuse a placeholder."""
    import regex

    for pattern in Contents([tool.schema for tool in tools]).under(["pattern"]):
        with suppress(regex.error, TimeoutError):
            if regex.search(pattern, secret, timeout=0.2) and not regex.search(pattern, f"{REDACTED}_100000"):
                return True
    return False


def _salt() -> bytes:
    """Random bytes that stay on this machine. The first process to need them makes them."""
    path = cache_dir() / "salt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_suffix(f".{os.getpid()}")
        fresh.write_bytes(os.urandom(16))
        with suppress(FileExistsError):
            path.hardlink_to(fresh)
        fresh.unlink()
    return path.read_bytes()


# One for the process, since a task is read in one place and its calls are run in another.
VAULT = Vault()
