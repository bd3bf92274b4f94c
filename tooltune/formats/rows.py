"""Traces as the prompt and completion rows that stock TRL trains on. No model is needed."""

from collections.abc import Callable

from tooltune.formats import Frame, make_format
from tooltune.formats.escaping import Escaper, map_strings
from tooltune.formats.native import spoken
from tooltune.formats.own import OwnFormat
from tooltune.trace import Json, Trace, to_messages
from tooltune.utils.files import dumps

# With no tokenizer to ask, the control tokens of the common templates are escaped.
_COMMON_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>"),
    *("<|end_header_id|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>", "<bos>", "<eos>", "[INST]", "[/INST]"),
]
_ESCAPER = Escaper(_COMMON_TOKENS)


def row_writer(name: str, trigger: str = "Action:") -> Callable[[Trace], list[Json]]:
    """A function that gives one row for each step of a trace."""
    if name == "native":
        return _native_rows
    fmt = make_format(name, trigger, Frame(control=_COMMON_TOKENS))
    assert isinstance(fmt, OwnFormat)
    return fmt.rows


def _native_rows(trace: Trace) -> list[Json]:
    """Calls stay structured, for the model's own template to write."""
    messages = map_strings(to_messages([spoken(turn) for turn in trace.turns]), _ESCAPER.prose)
    for message in messages:
        message.pop("weight", None)
    # TRL also takes the tools as JSON text, which its data loader then leaves alone.
    tools = _ESCAPER.prose(dumps([tool.as_written() for tool in trace.tools]))
    return [
        {"id": f"{trace.id}#{turn}", "tools": tools, "prompt": messages[:turn], "completion": [messages[turn]]}
        for turn in trace.targets
    ]
