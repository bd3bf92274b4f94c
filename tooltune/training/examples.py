"""From traces to token sequences. Each step is tokenised as at inference: the prompt, then the target."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tqdm import tqdm

from tooltune.files import atomic_file, cache_dir, digest
from tooltune.formats.base import Example, Format
from tooltune.trace import Trace

log = logging.getLogger(__name__)

# Traces that are tokenised together, in parallel, and cached as one file.
_CHUNK = 256
_CACHED_FROM = 32


@dataclass(frozen=True, eq=False)
class Tokens:
    """`labelled[i]` says that token i is to be predicted from the tokens before it."""

    ids: np.ndarray
    labelled: np.ndarray


@dataclass(frozen=True)
class Encoded:
    """One trace. It is one sequence, unless the template rewrites earlier turns."""

    sequences: list[Tokens]
    # Traces with the same group start with the same tools and system prompt.
    group: str = ""
    # The tokens that it would take with one row for each step.
    row_tokens: int = 0


@dataclass(frozen=True)
class Step:
    """`prompt` is the prompt's length, or 0 if the template refused the step."""

    ids: np.ndarray
    prompt: int


def join_steps(steps: Sequence[Step], group: str = "") -> Encoded:
    """A step that continues the one before it takes that one's place and inherits its labels."""
    sequences: list[Tokens] = []
    for step in steps:
        labelled = np.arange(len(step.ids)) >= step.prompt
        if sequences and len(last := sequences[-1].ids) <= step.prompt and np.array_equal(step.ids[: len(last)], last):
            labelled[: len(last)] = sequences.pop().labelled
        sequences.append(Tokens(step.ids, labelled))
    return Encoded(sequences, group, sum(len(step.ids) for step in steps))


def group_of(trace: Trace) -> str:
    return digest([trace.tools, [turn.content for turn in trace.turns[:1] if turn.role == "system"]])


def tokenise(traces: Sequence[Trace], fmt: Format, tokenizer: Any) -> Iterator[dict[int, Step]]:
    """For each trace, its steps by target turn."""
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    source = Path(__file__).read_text(encoding="utf-8")
    setting = (
        digest([vocabulary, fmt.chat_template, fmt.frame, fmt.name, source]) if len(traces) >= _CACHED_FROM else None
    )
    for start in tqdm(range(0, len(traces), _CHUNK), desc="Tokenising", leave=False, disable=None, delay=2):
        chunk = traces[start : start + _CHUNK]
        path = setting and cache_dir() / "tokens" / f"{digest([setting, chunk])}.npz"
        steps = iter(_cached(path, chunk, fmt, tokenizer) if path else _steps(chunk, fmt, tokenizer))
        yield from ({turn: next(steps) for turn in trace.targets} for trace in chunk)


def _rendered(fmt: Format, trace: Trace, turn: int) -> Example | None:
    try:
        return fmt.example(trace, turn)
    except TemplateError:
        return None


def _steps(traces: Sequence[Trace], fmt: Format, tokenizer: Any) -> list[Step]:
    examples = [_rendered(fmt, trace, turn) for trace in traces for turn in trace.targets]
    texts = [text for example in examples if example for text in (example.prompt, example.target)]
    pieces = iter(tokenizer(texts, add_special_tokens=False, verbose=False).input_ids if texts else ())
    end = tokenizer.convert_tokens_to_ids(fmt.frame.end)
    steps = []
    for example in examples:
        prompt, target = (next(pieces), [*next(pieces), end]) if example else ([], [])
        steps.append(Step(np.array(prompt + target, np.int32), len(prompt)))
    return steps


def _cached(path: Path, traces: Sequence[Trace], fmt: Format, tokenizer: Any) -> list[Step]:
    try:
        with np.load(path) as saved:
            rows = np.split(saved["ids"], saved["ends"][:-1])
            return [Step(ids.copy(), int(prompt)) for ids, prompt in zip(rows, saved["prompts"], strict=True)]
    except Exception:  # Missing or damaged: either way it is made again.
        steps = _steps(traces, fmt, tokenizer)
    try:
        with atomic_file(path, "wb") as file:
            ends = np.cumsum([len(step.ids) for step in steps])
            np.savez(
                file,
                ids=np.concatenate([step.ids for step in steps]),
                ends=ends,
                prompts=[step.prompt for step in steps],
            )
    except OSError as error:
        log.debug("The tokens were not cached: %s", error)
    return steps
