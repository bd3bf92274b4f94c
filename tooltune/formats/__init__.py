"""One Format owns the wire: prompt, target, parser, grammar and exported template."""

from tooltune.formats.array import ArrayFormat
from tooltune.formats.base import Format, Frame
from tooltune.formats.native import NativeFormat


def make_format(name: str, trigger: str = "Action:", frame: Frame | None = None) -> Format:
    frame = frame or Frame()
    return NativeFormat(frame) if name == "native" else ArrayFormat(frame, trigger if name == "hybrid" else "")
