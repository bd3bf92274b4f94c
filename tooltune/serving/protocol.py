"""What OpenAI's two APIs have in common: errors, the options of a request, and how a reply is written."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from tooltune.formats.base import DECODER
from tooltune.formats.grammar import Constraint
from tooltune.inference.request import Request, Sampling
from tooltune.inference.worker import Done
from tooltune.messages import BadRecord, check_value, request_tools
from tooltune.trace import Call, Json, Tool, Turn
from tooltune.utils.files import dumps

_DEFAULT_TOKENS = 1024
# Below this temperature, dividing the logits could overflow, and the result is greedy anyway.
_COLDEST = 1e-4
# Some clients split an event stream's lines at these characters too.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error"
        if status == 429:
            kind = "rate_limit_error"
        elif status >= 500:
            kind = "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class ReplyWriter(ABC):
    """Writes one reply in an API's shape: whole, or as the events of a stream."""

    def __init__(self, model: str, no_tool_reply: str) -> None:
        self.model = model
        self._no_tool_reply = no_tool_reply

    @abstractmethod
    def whole(self, done: Done) -> Json: ...

    @abstractmethod
    def opening(self) -> list[str]: ...

    @abstractmethod
    def words(self, text: str) -> list[str]: ...

    @abstractmethod
    def closing(self, done: Done) -> list[str]:
        """Calls come only here, and whole, so that a client never holds half of one."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[str]: ...

    def content(self, done: Done) -> str:
        """The reply's words, or the sentence that stands for a reply with neither words nor calls."""
        silent = done.reply.status == "ok" and not done.reply.calls and not done.reply.content
        return self._no_tool_reply if silent else done.reply.content


class Body(BaseModel, ABC):
    """Options that would change the reply, and are not implemented, are typed so that they are refused."""

    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            value = check_value(DECODER.decode(raw.decode()))
            dumps(value).encode()  # Half a surrogate pair could not be tokenised.
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(400, f"{param or 'The body'} is invalid or not supported: {first['msg']}.", param) from error
        except (ValueError, RecursionError, BadRecord) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from error

    @abstractmethod
    def turns(self) -> tuple[Turn, ...]:
        """Raises `ApiError` if the conversation cannot be read whole."""

    @abstractmethod
    def most_tokens(self) -> int | None: ...

    @abstractmethod
    def answer_schema(self) -> Json | None:
        """The JSON Schema that an answer must satisfy, or None for free words."""

    @abstractmethod
    def writer(self, model: str, no_tool_reply: str) -> ReplyWriter: ...

    def stops(self) -> tuple[str, ...]:
        return ()

    def to_request(self, no_tool_reply: str) -> Request:
        try:
            tools = request_tools(self.tools)
        except BadRecord as bad:
            raise refusal(bad, "tools") from bad
        # Our own sentence goes back to the model as the empty reply that it stood for.
        turns = tuple(
            replace(turn, content="") if (turn.role, turn.content) == ("assistant", no_tool_reply) else turn
            for turn in self.turns()
        )
        return Request(tools, turns, self._constraint(tools), sampling=self._sampling())

    def _constraint(self, tools: tuple[Tool, ...]) -> Constraint:
        try:
            constraint = Constraint.for_choice(self.tool_choice, tools, self.parallel_tool_calls is not False)
        except ValueError as error:
            raise ApiError(400, str(error), "tool_choice") from error
        return replace(constraint, answer=self.answer_schema())

    def _sampling(self) -> Sampling:
        return Sampling(
            max_new_tokens=self.most_tokens() or _DEFAULT_TOKENS,
            temperature=self.temperature if self.temperature and self.temperature > _COLDEST else 0.0,
            top_p=1.0 if self.top_p is None else self.top_p,
            seed=self.seed,
        )


def refusal(bad: BadRecord, param: str) -> ApiError:
    return ApiError(400, f"{bad.dropped.reason}: {bad.dropped.detail}", param)


def schema_of(kind: str, schema: object, param: str) -> Json | None:
    """The schema that an answer format of this type asks for."""
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if not isinstance(schema, dict):
        raise ApiError(400, f"{param} has the type json_schema, but no schema.", param)
    return schema


def whole_calls(done: Done) -> tuple[Call, ...]:
    """A reply that was cut off may hold half a call, so it gives none."""
    return done.reply.calls or () if done.reply.status == "ok" else ()


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex[:24]}"


def data_line(payload: Json) -> str:
    return f"data: {dumps(payload).translate(_LINE_BREAKS)}\n\n"
