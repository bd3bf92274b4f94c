"""Ollama's Modelfile, whose Go template gives the prompts of training.

Ollama passes on only some of a tool's schema, and in an order of its own. A pinned tool gets the text of training
instead, for as long as all that Ollama passes on about it is unchanged.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from tooltune.exporting import gguf
from tooltune.exporting.ollama.call_arguments import ArgumentWriter
from tooltune.exporting.ollama.go_template import Code, action, block, cases, quote, switch, text
from tooltune.exporting.ollama.layout import STARTS, Layout, MessageKind, Pieces, Slot
from tooltune.exporting.ollama.pinning import SIGNATURE, signature
from tooltune.formats import ArrayFormat, Format, NativeFormat
from tooltune.formats.array import DECOY
from tooltune.formats.families import HARMONY, LLAMA
from tooltune.formats.tagged import OPEN
from tooltune.trace import Tool

FILE = "Modelfile"
_SOURCES = {"system": "$system", "content": "$message.Content", "thought": "$message.Thinking"}


def modelfile(fmt: Format, pinned: Sequence[Tool], context: int, adds_bos: bool) -> str:
    """With `adds_bos`, the runtime starts every prompt with that token, so the template leaves it out."""
    template = "\n".join(_Writer(fmt, pinned, adds_bos).template())
    parser = _parser(fmt)
    lines = [
        f"FROM ./{gguf.FILE}",
        *([f"PARSER {parser}"] if parser else []),
        f"PARAMETER num_ctx {context}",
        "# Greedy, as tooltune scores. Ollama's penalty on repeated tokens would change ids that a call copies.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        *(f'PARAMETER stop "{end}"' for end in fmt.ends),
        f'TEMPLATE """{template}"""',
    ]
    return "\n".join(lines) + "\n"


def _parser(fmt: Format) -> str:
    if not isinstance(fmt, NativeFormat):
        return ""
    # These two take a reply to start inside a thought. Where it does not, they would hand back an answer as one.
    thinking = {"qwen3-coder": "qwen3.5", "lfm2": "lfm2-thinking"} if fmt.opens_thought else {}
    return thinking.get(fmt.family.ollama_parser, fmt.family.ollama_parser)


class _Writer:
    def __init__(self, fmt: Format, pinned: Sequence[Tool], adds_bos: bool) -> None:
        self._fmt = fmt
        self._pinned = pinned
        self._layout = Layout(fmt, pinned)
        self._trimmers: dict[str, tuple[str, list[str]]] = {}
        self._bos = fmt.frame.tokens.get("bos_token", "") if adds_bos else ""

    def template(self) -> Code:
        conversation = self._conversation()
        definitions = self._tools() + ArgumentWriter(self._layout.pairs).definitions(self._ordered_tools())
        return self._hints() + conversation + definitions + self._helpers()

    def _hints(self) -> Code:
        """Ollama reads from a template's source how calls and thoughts start. These lines are never run."""
        fmt = self._fmt
        native = fmt if isinstance(fmt, NativeFormat) else None
        opener = native.family.opener if native else OPEN
        if isinstance(fmt, ArrayFormat):
            opener = DECOY
        lines = ["{{- range .Messages }}{{ if .ToolCalls }}" + opener + " {{ end }}{{ end }}"]
        if native and native.thinks and native.family not in (HARMONY, LLAMA):
            thought = "{{ .Thinking }}".join(part.strip() for part in native.family.thought)
            lines += ["{{- range .Messages }}{{ if true }}" + thought + "{{ end }}{{ end }}"]
        return block("if false", lines)

    def _conversation(self) -> Code:
        """`$before` names what was written last, on which the text that leads into the next message depends."""
        openings = {
            start: self._code(self._layout.opening("system" in start, "tools" in start), opening=True)
            for start in STARTS
        }
        closings = {before: self._layout.closing(before) for before in ("user", "tool", "words", "system")}
        noting = {
            'eq $message.Role "user"': action("$lastUser = $index"),
            'and (eq $index 0) (eq $message.Role "system")': [
                *action("$system = $message.Content"),
                *action('$before = "start+system"'),
            ],
        }
        return [
            *action('$before := "start"'),
            *action('$system := ""'),
            *action("$lastUser := -1"),
            *block("range $index, $message := .Messages", cases(noting, [])),
            *block("if .Tools", action('$before = print $before "+tools"')),
            *switch("$before", openings),
            *block("range $index, $message := .Messages", self._message()),
            *switch("$before", {before: self._code(pieces) for before, pieces in closings.items() if pieces}),
        ]

    def _message(self) -> Code:
        replies = ("words", "calls", "user+silence", "tool+silence")
        user = self._after(MessageKind("user"), *replies, "tool", "system", *STARTS)
        user += action('$before = "user"')
        system = self._after(MessageKind("system"), "words", "user", "tool")
        system = system + action('$before = "system"') if system else user
        branches = {
            'eq $message.Role "user"': user,
            'eq $message.Role "tool"': self._after(MessageKind("tool"), "calls", "tool") + action('$before = "tool"'),
            'eq $message.Role "system"': block("if $index", system),
            "$message.ToolCalls": self._calling() + action('$before = "calls"'),
            "$message.Content": self._reply(MessageKind("assistant")) + action('$before = "words"'),
        }
        return cases(branches, action('$before = print $before "+silence"'))

    def _calling(self) -> Code:
        kind = MessageKind("assistant", calls=True)
        calls_alone = self._reply(replace(kind, words=False))
        return cases({"$message.Content": self._reply(kind) or calls_alone}, calls_alone)

    def _reply(self, kind: MessageKind) -> Code:
        def by_place(kind: MessageKind) -> Code:
            befores = ("user", "tool", "system", *STARTS)
            current = self._after(replace(kind, current=kind.calls), *befores)
            return cases({"gt $index $lastUser": current}, self._after(kind, *befores))

        return cases({"$message.Thinking": by_place(replace(kind, thought=True))}, by_place(kind))

    def _after(self, kind: MessageKind, *befores: str) -> Code:
        """The code for a message of this kind, whatever stands before it."""
        learned = {before: self._layout.message(before, kind) for before in befores}
        found = {before: pieces for before, pieces in learned.items() if pieces}
        if not found:
            return []
        # Mostly only the first text differs, so the rest is written once.
        leads = {before: self._code(pieces[:1], before in STARTS) for before, pieces in found.items()}
        rests = {pieces[1:] for pieces in found.values()}
        if len(rests) == 1 and all(isinstance(pieces[0], str) for pieces in found.values()):
            return switch("$before", leads) + self._code(rests.pop())
        wholes = {before: self._code(pieces, before in STARTS) for before, pieces in found.items()}
        return switch("$before", wholes)

    def _code(self, pieces: Pieces, opening: bool = False) -> Code:
        """Pieces that hold two calls become a loop over the message's calls."""
        if opening and pieces and isinstance(pieces[0], str):
            pieces = (pieces[0].removeprefix(self._bos), *pieces[1:])
        if Slot("arguments") not in pieces:
            return self._slots(pieces, "$message.ToolName")
        # Ollama hands back the words before a call with the line break that followed them.
        pieces = tuple(map(_with_words_trimmed, pieces))
        start = pieces.index(Slot("name"))
        end = pieces.index(Slot("arguments")) + 1
        between = pieces[end : pieces.index(Slot("name"), end)] if pieces.count(Slot("arguments")) > 1 else ("\n",)
        last = len(pieces) - pieces[::-1].index(Slot("arguments"))
        call = block("if $number", self._code(between)) + self._slots(pieces[start:end], "$call.Function.Name")
        calls = block("range $number, $call := $message.ToolCalls", call)
        return self._code(pieces[:start]) + calls + self._code(pieces[last:])

    def _slots(self, pieces: Pieces, name: str) -> Code:
        code: Code = []
        for piece in pieces:
            if isinstance(piece, str):
                code += text(piece)
            elif piece.part == "name":
                code += action(name)
            elif piece.part == "tools":
                code += action('template "tools" $.Tools')
            elif piece.part == "arguments":
                code += action('template "arguments" $call.Function')
            else:
                code += action(f'template "{self._text_writer(piece)}" {_SOURCES[piece.part]}')
        return code

    def _text_writer(self, slot: Slot) -> str:
        """The name of the template that writes this slot's text."""
        writer = "quoted" if slot.as_json else "prose"
        # Ollama hands a thought back with the line break that closed it.
        trims = {"start": slot.trims_start, "end": slot.trims_end}
        sides = [side for side, trimmed in trims.items() if trimmed or slot.part == "thought"]
        if not sides:
            return writer
        name = f"{writer}, trimmed at the {' and '.join(sides)}"
        self._trimmers[name] = (writer, sides)
        return name

    def _tools(self) -> Code:
        """Each tool of the request: its pinned text if it still looks the same, or else what Ollama passes on."""
        from_request = action('template "tool" $tool.Function')
        exact = {f"eq $seen {quote(signature(tool))}": text(self._layout.tool_text(tool)) for tool in self._pinned}
        each = block("if $index", text(self._layout.between_tools))
        if exact:
            each += SIGNATURE
        return block('define "tools"', block("range $index, $tool := .", each + cases(exact, from_request)))

    def _ordered_tools(self) -> list[Tool]:
        """The tools whose arguments training wrote in the order of their schema."""
        pairs = self._layout.pairs
        alphabetical = self._fmt.frame.tool_text == "ollama" or (pairs and pairs.sorts_keys)
        return [] if alphabetical else [self._fmt.shown(tool) for tool in self._pinned]

    def _helpers(self) -> Code:
        markers = [marker for marker in self._fmt.escaper.markers if marker[0].isascii()]
        by_size: dict[int, list[str]] = {}
        for marker in markers:
            by_size.setdefault(len(marker.encode()), []).append(quote(marker))
        environment = jinja2.Environment(
            "[%", "%]", "[[", "]]", "[#", "#]", trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
        )
        environment.filters["quote"] = quote
        source = Path(__file__).with_name("modelfile.jinja").read_text(encoding="utf-8")
        helpers = environment.from_string(source).render(
            markers=by_size,
            trimmers=self._trimmers,
            first_characters=sorted({marker[0] for marker in markers}),
            style=self._layout.tool_style,
            escapes=self._layout.pairs.escapes if self._layout.pairs else None,
            bare_tool=self._layout.bare_tool,
        )
        return [line for line in helpers.splitlines() if line.strip()]


def _with_words_trimmed(piece: str | Slot) -> str | Slot:
    return replace(piece, trims_end=True) if isinstance(piece, Slot) and piece.part == "content" else piece
