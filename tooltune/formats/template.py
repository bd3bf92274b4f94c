"""Jinja as transformers runs it, but with a fixed date."""

import json
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tooltune.trace import Json

# For base models. Each reply ends with the token that ended documents in pretraining.
PLAIN_TEMPLATE = (
    "{{- (bos_token or '') if tt.bos else '' -}}{%- for message in messages -%}"
    "{{- '### ' ~ message['role'] | capitalize ~ '\\n' ~ message['content'] -}}"
    "{{- eos_token ~ '\\n' if message['role'] == 'assistant' else '\\n' -}}{%- endfor -%}"
    "{{- '### Assistant\\n' if add_generation_prompt else '' -}}"
)
# Some templates print today's date, which would change the prompt from day to day. date.jinja has the same day.
DATE = date(2024, 7, 26)

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Generation(Extension):
    """Accepts transformers' `{% generation %}` marks, which change no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what a template does, and Jinja finds the key only after an exception.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=32)
def compiled(source: str, trusted: bool = False) -> jinja2.Template:
    """A model's template comes from anywhere, so it runs in the sandbox. Only our own macros are `trusted`."""
    kind = jinja2.Environment if trusted else _Sandbox
    environment = kind(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = DATE.strftime
    environment.globals["date_string"] = DATE.strftime("%d %b %Y")
    return environment.from_string(source)


def render(source: str, **variables: object) -> str:
    """Any way in which the template fails is a `TemplateError`."""
    try:
        return compiled(source).render(**variables)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise jinja2.TemplateError(str(error)) from error


def jinja_source(*names: str, folder: Path = Path(__file__).parent) -> str:
    """The named files, one after the other."""
    return "".join((folder / f"{name}.jinja").read_text(encoding="utf-8") for name in names)


def settings_source(settings: Json) -> str:
    """Jinja that hands the macros their settings, as `tt`."""
    return f"{{%- set tt = {json.dumps(settings, ensure_ascii=False, indent=0)} -%}}\n"


def literal(text: str) -> str:
    """The text as a Jinja string."""
    return json.dumps(text, ensure_ascii=False)
