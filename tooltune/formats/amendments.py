"""Lines of Jinja that are put before a model's own template, which itself stays as it is.

They travel with the template, so training, the saved adapter and every runtime get the same prompts.
"""

from collections.abc import Container, Mapping

from jinja2 import TemplateError

from tooltune.errors import UsageError
from tooltune.formats.template import jinja_source, render
from tooltune.trace import Call, Tool, Turn, to_messages

# The variables by which templates turn thinking on and off. The second is DeepSeek's and Granite 3's.
_SWITCHES = ("enable_thinking", "thinking")
_TOOL = Tool("probe_tool", "Only in the tool list.")
_QUESTION = Turn("user", "Hello")
_CALLING = Turn("assistant", calls=(Call("probe_call", {}),))


def with_calls_written(template: str, tokens: Mapping[str, str], vocabulary: Container[str]) -> str:
    """Some templates, such as SmolLM3's and the first LFM2.5's, list tools but expect calls as a message's text."""
    prompt = _rendered(template, tokens, _QUESTION)
    if _TOOL.description not in prompt or "probe_call" in _rendered(template, tokens, _QUESTION, _CALLING):
        return template
    if "<tool_call>" in prompt and '"arguments"' in prompt:  # The prompt itself asks for the Hermes form.
        return jinja_source("tagged_calls", "calls_as_text") + template
    if "<|tool_call_start|>" in vocabulary:
        return jinja_source("python_calls", "calls_as_text") + template
    return template


def with_thinking(template: str, tokens: Mapping[str, str], thinking: bool) -> str:
    """The template with its switch held in this position, whatever a runtime or a request says."""
    for switch in _SWITCHES:
        held = {state: f"{{%- set {switch} = {str(state).lower()} -%}}{template}" for state in (True, False)}
        if _rendered(held[True], tokens, _QUESTION) != _rendered(held[False], tokens, _QUESTION):
            return held[thinking]
    if thinking != _rendered(template, tokens, _QUESTION).rstrip().endswith("<think>"):
        state = "on" if thinking else "off"
        raise UsageError(
            f"This model's chat template has no switch that turns thinking {state}. Leave model.thinking out."
        )
    return template


def with_fixed_date(template: str) -> str:
    """For programs other than tooltune, which would give the template today's date."""
    reads_date = "strftime_now" in template or "date_string" in template
    return jinja_source("date") + template if reads_date and "macro strftime_now" not in template else template


def _rendered(template: str, tokens: Mapping[str, str], *turns: Turn) -> str:
    """With one tool. It is empty if the template refuses."""
    asks = turns[-1].role == "user"
    try:
        return render(
            template, messages=to_messages(turns), tools=[_TOOL.as_written()], add_generation_prompt=asks, **tokens
        )
    except TemplateError:
        return ""
