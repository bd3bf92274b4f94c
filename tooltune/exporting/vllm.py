"""What vLLM needs of an export. All of it was read in vLLM's source, and none of it has been run there."""

from tooltune.formats import ArrayFormat, Format, NativeFormat
from tooltune.formats.families import HERMES


def tool_call_parser(fmt: Format) -> str:
    """The value for `--tool-call-parser`. It is empty if vLLM has no parser for this format."""
    if isinstance(fmt, ArrayFormat):
        return ""
    family = fmt.family if isinstance(fmt, NativeFormat) else HERMES
    # Granite 4 may write arguments as a string of JSON, which the Hermes parser would encode a second time.
    is_granite = family is HERMES and fmt.name == "native" and "<|start_of_role|>" in fmt.frame.template
    return "granite4" if is_granite else family.vllm_parser
