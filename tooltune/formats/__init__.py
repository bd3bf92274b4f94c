"""One Format owns the wire: prompt, target, stop texts, parser, grammar and exported templates."""

from tooltune.formats.array import ArrayFormat
from tooltune.formats.base import Format, Frame
from tooltune.formats.hermes import HermesFormat
from tooltune.formats.native import NativeFormat


def make_format(name: str, trigger: str = "Action:", frame: Frame | None = None) -> Format:
    frame = frame or Frame()
    if name == "native":
        return NativeFormat(frame)
    if name == "hermes":
        return HermesFormat(frame)
    return ArrayFormat(frame, trigger if name == "hybrid" else "")
