"""The forms in which model families write a call, and how each is read.

A template is matched to a family by reading back what it writes, so a fine-tune's edited template is still known.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tooltune.formats.arguments import fields, typed
from tooltune.formats.base import DECODER, to_call
from tooltune.formats.python_calls import read_python_calls
from tooltune.formats.response import find_calls
from tooltune.formats.tagged import CLOSE, OPEN, read_bare, read_tagged
from tooltune.trace import Call, Json, Tool

# Gives the words and the calls in a reply whose thought is cut off. Raises ValueError for a broken call.
Reader = Callable[[str, Sequence[Tool]], tuple[str, list[Call]]]

_NAMED = {"name": "{name}", "arguments": "{content}"}


@dataclass(frozen=True)
class Family:
    name: str
    # What starts the calls of a reply.
    opener: str
    read: Reader
    # What ends them, where the reader would take a call that is cut off before it.
    closer: str = ""
    # What stands before and after a thought.
    thought: tuple[str, str] = ("<think>", "</think>")
    # What may open a reply, where the prompt has not opened it.
    turn_lead: str = ""
    # What stands before an answer in words.
    answer_lead: str = ""
    # The token that ends a reply with calls, if the template has it, in place of the end of a turn.
    call_end: str = ""
    # Whether strings are written as JSON, in which a quoted control token can be escaped without loss.
    json_strings: bool = False
    # Ollama's own parser for this form, where its general one, which looks for JSON, does not do.
    ollama_parser: str = ""
    # The value of vLLM's --tool-call-parser.
    vllm_parser: str = ""


def _read_json(field: Json, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
    """For forms whose values show their own types."""
    words, found = find_calls(text, {"content": "json", "transform": _NAMED, **field})
    return words, [to_call(call) for call in found]


def _read_pairs(field: Json, pair: str, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
    """For forms that write each argument as text between tags. Only the schema gives its type."""
    words, found = find_calls(text, {"content": "text", "transform": _NAMED, **field})
    schemas = {tool.name: tool.parameters for tool in tools}
    calls = []
    for call in found:
        if re.sub(pair, "", call["arguments"], flags=re.DOTALL).removesuffix("</function>").strip():
            raise ValueError("the call holds more than arguments")
        root = schemas.get(call["name"], {})
        known = fields(root, root)
        pairs = re.findall(pair, call["arguments"], flags=re.DOTALL)
        calls.append(Call(call["name"], {key: typed(value, known.get(key), root) for key, value in pairs}))
    return words, calls


def _read_python(field: Json, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
    words, blocks = find_calls(text, {"content": "text", **field})
    return words, [call for block in blocks for call in read_python_calls(block)]


def _read_listed(text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
    words, opened, rest = text.partition("[TOOL_CALLS]")
    values = DECODER.decode(rest) if opened else []
    if not isinstance(values, list):
        raise ValueError("not an array")
    return words, [to_call(value) for value in values]


_QWEN_CALL = {"open_pattern": r"<tool_call>\s*<function=(?P<name>[^\n>]+)>", "close": "</tool_call>"}
_QWEN_PAIR = r"<parameter=([^\n>]+)>\n?(.*?)\n?</parameter>"
_GLM_CALL = {"open_pattern": r"<tool_call>(?P<name>[^<\s]+)", "close": "</tool_call>"}
_GLM_PAIR = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
_GEMMA_CALL = {
    "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)",
    "close": "<tool_call|>",
    "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
}
_FUNCTION_GEMMA_CALL = {
    "open_pattern": r"<start_function_call>call:(?P<name>[^{\s]+)",
    "close": "<end_function_call>",
    "content_args": {"string_delims": [["<escape>", "<escape>"]], "unquoted_keys": True},
}
# The template names the tool before the channel, and the model often after it.
_HARMONY_CALL = {
    "open_pattern": r"(?:<\|channel\|>\w+)?\s*to=functions\.(?P<name>[^\s<]+).*?<\|message\|>",
    "close": "<|call|>",
}
_MISTRAL_CALL = {
    "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    "close_pattern": r"(?=\[TOOL_CALLS\])",
}
_LFM_CALLS = {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>"}
_OLMO_CALLS = {"open": "<function_calls>", "close": "</function_calls>"}
_DEEPSEEK_CALL = {
    "open_pattern": r'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="(?P<name>[^"]+)">',
    "close_pattern": r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜ ?\w*calls>)?",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r'parameter name="(?P<key>[^"]+)" string="(?P<text>\w+)">(?P<value>.*?)</｜DSML｜ ?parameter>',
        "value_parser_by": {"group": "text", "parsers": {"false": {"name": "json"}}},
    },
}

HERMES = Family("Hermes", OPEN, lambda text, _: read_tagged(text), json_strings=True, vllm_parser="hermes")
LLAMA = Family("Llama 3", "{", lambda text, _: read_bare(text), json_strings=True, vllm_parser="llama3_json")
HARMONY = Family(
    "gpt-oss",
    "to=functions.",
    partial(_read_json, _HARMONY_CALL),
    thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer_lead="<|channel|>final<|message|>",
    call_end="<|call|>",
    json_strings=True,
    ollama_parser="harmony",
    vllm_parser="openai",
)
_QWEN_XML = Family(
    "Qwen XML",
    OPEN,
    partial(_read_pairs, _QWEN_CALL, _QWEN_PAIR),
    CLOSE,
    ollama_parser="qwen3-coder",
    vllm_parser="qwen3_coder",
)
_GLM = Family(
    "GLM",
    OPEN,
    partial(_read_pairs, _GLM_CALL, _GLM_PAIR),
    CLOSE,
    call_end="<|observation|>",
    ollama_parser="glm-4.7",
    vllm_parser="glm47",
)
_GEMMA = Family(
    "Gemma 4",
    "<|tool_call>",
    partial(_read_json, _GEMMA_CALL),
    "<tool_call|>",
    thought=("<|channel>thought\n", "<channel|>"),
    turn_lead="<|turn>model\n",
    call_end="<|tool_response>",
    ollama_parser="gemma4",
    vllm_parser="gemma4",
)
FUNCTION_GEMMA = Family(
    "FunctionGemma",
    "<start_function_call>",
    partial(_read_json, _FUNCTION_GEMMA_CALL),
    "<end_function_call>",
    call_end="<start_function_response>",
    ollama_parser="functiongemma",
    vllm_parser="functiongemma",
)
_LFM = Family(
    "LFM2",
    _LFM_CALLS["open"],
    partial(_read_python, _LFM_CALLS),
    _LFM_CALLS["close"],
    ollama_parser="lfm2",
    vllm_parser="lfm2",
)
_OLMO = Family(
    "OLMo 3",
    _OLMO_CALLS["open"],
    partial(_read_python, _OLMO_CALLS),
    _OLMO_CALLS["close"],
    json_strings=True,
    ollama_parser="olmo3",
    vllm_parser="olmo3",
)
_MISTRAL = Family(
    "Mistral",
    "[TOOL_CALLS]",
    partial(_read_json, _MISTRAL_CALL),
    thought=("[THINK]", "[/THINK]"),
    json_strings=True,
    vllm_parser="mistral",
)
_NEMO = Family("Mistral Nemo", "[TOOL_CALLS]", _read_listed, json_strings=True, vllm_parser="mistral")
_DEEPSEEK = Family(
    "DeepSeek V4", "<｜DSML｜", partial(_read_json, _DEEPSEEK_CALL), "invoke>", vllm_parser="deepseek_v4"
)

FAMILIES = (HERMES, LLAMA, HARMONY, _QWEN_XML, _GLM, _GEMMA, FUNCTION_GEMMA, _LFM, _OLMO, _MISTRAL, _NEMO, _DEEPSEEK)
