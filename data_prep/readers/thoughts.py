"""Sets a thought apart that stands in a reply's words, in the marks of any model family."""

import re
from dataclasses import replace

from tooltune.messages.faults import BadRecord
from tooltune.trace import Turn

_TAGS = ("think", "thinking", "scratch_pad", "scratchpad", "thought", "reasoning", "seed:think", "mm:think")
_MARKS = {
    **{f"<{tag}>": f"</{tag}>" for tag in _TAGS},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
_OPENS = re.compile(rf"\s*({'|'.join(map(re.escape, _MARKS))})")
# Some templates open the block in the prompt, so the reply only closes it. Prose has the mark in quotes or spaces.
_CLOSES = re.compile(rf"(?<![`'\"])(?<!\w )({'|'.join(map(re.escape, _MARKS.values()))})(?![`'\"])")
# gpt-oss's channels, also as a server leaves them that strips special tokens, and ReAct's last step.
_WITH_ANSWER = re.compile(
    r"\s*(?:(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>(?P<harmony>.*?)<\|end\|>\s*)?"
    r"(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>"
    r"|analysis(?P<stripped>.*?)assistantfinal"
    r"|\s*Thought:(?P<react>(?:(?!\n(?:Action|Function Name):).)*?)\nFinal Answer:",
    re.DOTALL,
)
_END = re.compile(r"<\|(?:return|end)\|>\s*$")
_ANSWER_MARKS = re.compile(
    r"\s*(?:<answer>|<response>|<\|begin_of_solution\|>|<\|START_RESPONSE\|>)\s*(.*?)\s*"
    r"(?:</answer>|</response>|<\|end_of_solution\|>|<\|END_RESPONSE\|>)\s*",
    re.DOTALL,
)


def with_thought_apart(turn: Turn, repairs: set[str]) -> Turn:
    """A thought that opens an assistant's words becomes the turn's thought."""
    if turn.role != "assistant" or not (parted := _parted(turn.content)):
        return turn
    repairs.add("think_block_to_thought")
    thought, words = parted
    thoughts = dict.fromkeys(filter(None, [turn.thought, thought.strip()]))
    marked = _ANSWER_MARKS.fullmatch(words)
    turn = replace(turn, content=marked[1] if marked else words.lstrip(), thought="\n".join(thoughts))
    return with_thought_apart(turn, repairs)


def _parted(text: str) -> tuple[str, str] | None:
    if opening := _OPENS.match(text):
        thought, closed, words = text[opening.end() :].partition(_MARKS[opening[1]])
        if not closed:
            raise BadRecord("cut_off_reply", "a think block is never closed")
        return thought, words
    if both := _WITH_ANSWER.match(text):
        return next(filter(None, both.groups()), ""), _END.sub("", text[both.end() :])
    if ("</" in text or "|>" in text or "/THINK" in text or "▷" in text) and (closing := _CLOSES.search(text)):
        opener = next(opener for opener, closer in _MARKS.items() if closer == closing[1])
        before, is_opened, thought = text[: closing.start()].rpartition(opener)
        if not is_opened:
            return thought, text[closing.end() :]
        if "think" in opener.lower() and "`" not in before:  # Words, and then a thought.
            return thought, f"{before.rstrip()}\n{text[closing.end() :].lstrip()}".strip()
    return None
