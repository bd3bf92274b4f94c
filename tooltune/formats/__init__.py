"""One Format owns the wire: prompt, target, stop texts, parser, grammar and exported templates."""

from tooltune.formats.array import ArrayFormat
from tooltune.formats.base import Format, Frame
from tooltune.formats.hermes import HermesFormat
from tooltune.formats.native import NativeFormat
from tooltune.formats.v1 import FirstArrayFormat, FirstNativeFormat


def make_format(name: str, trigger: str = "Action:", frame: Frame | None = None) -> Format:
    """The format of this name, in the frame's edition."""
    frame = frame or Frame()
    first = frame.edition == 1
    if name == "native":
        return FirstNativeFormat(frame) if first else NativeFormat(frame)
    if name == "hermes":
        return HermesFormat(frame)
    array = FirstArrayFormat if first else ArrayFormat
    return array(frame, trigger if name == "hybrid" else "")
