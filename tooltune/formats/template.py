"""Jinja as transformers runs it. Training renders the very template that is exported."""

import json
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# For base models. Each reply ends with the token that ended documents in pretraining.
PLAIN_TEMPLATE = (
    "{{- (bos_token or '') if tt.bos else '' -}}{%- for message in messages -%}"
    "{{- '### ' ~ message['role'] | capitalize ~ '\\n' ~ message['content'] -}}"
    "{{- eos_token ~ '\\n' if message['role'] == 'assistant' else '\\n' -}}{%- endfor -%}"
    "{{- '### Assistant\\n' if add_generation_prompt else '' -}}"
)


class _Generation(Extension):
    """Accepts transformers' `{% generation %}` marks, which change no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=32)
def compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _tojson
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source)


def macros(name: str, settings: dict[str, Any]) -> str:
    folder = Path(__file__).parent
    sources = [(folder / f"{each}.jinja").read_text(encoding="utf-8") for each in ("escape", name)]
    return f"{{%- set tt = {json.dumps(settings, ensure_ascii=False, indent=0)} -%}}\n" + "".join(sources)
