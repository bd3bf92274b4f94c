"""From traces to the tokens of their steps. Each step has the ids that it has at inference: prompt, then target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tooltune import formats
from tooltune.formats.base import Format
from tooltune.trace import Trace
from tooltune.training.data import render, token_cache
from tooltune.training.data.datum import Step
from tooltune.training.data.pieces import PieceTokenizer
from tooltune.utils.files import cache_dir, digest, file_digest
from tooltune.utils.progress import shown

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Traces that are tokenised together and cached as one file.
_BATCH = 256
_CACHED_FROM = 32
_REFUSED = Step(np.empty(0, np.int32), prompt=0)


def tokenise(traces: Sequence[Trace], fmt: Format, tokenizer: PreTrainedTokenizerBase) -> Iterator[dict[int, Step]]:
    """For each trace, its steps by target turn."""
    found = (steps for batch in _batches(traces, fmt, tokenizer) for steps in batch)
    for steps, trace in zip(shown(found, "Tokenising", "traces", len(traces)), traces, strict=True):
        yield {turn: steps.get(turn, _REFUSED) for turn in trace.targets}


def _batches(
    traces: Sequence[Trace], fmt: Format, tokenizer: PreTrainedTokenizerBase
) -> Iterator[list[dict[int, Step]]]:
    batches = [traces[start : start + _BATCH] for start in range(0, len(traces), _BATCH)]
    paths = _cache_paths(batches, fmt, tokenizer) if len(traces) >= _CACHED_FROM else [None] * len(batches)
    cutting = render.learn_cutting(fmt)
    pieces = PieceTokenizer(tokenizer, fmt)
    for batch, path in zip(batches, paths, strict=True):
        steps = token_cache.load(path, len(batch)) if path else None
        if steps is None:
            steps = pieces.steps(render.render(batch, fmt, cutting))
            if path:
                token_cache.save(path, steps)
        yield steps


def _cache_paths(batches: list[Sequence[Trace]], fmt: Format, tokenizer: PreTrainedTokenizerBase) -> list[Path | None]:
    """The name covers all that shapes the tokens, our own code included."""
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    folders = (Path(__file__).parent, Path(formats.__file__).parent)
    code = [file_digest(file) for folder in folders for file in sorted(folder.rglob("*.py"))]
    setting = digest([vocabulary, fmt.chat_template, fmt.frame, fmt.name, code])
    names = (digest([setting, [_content(trace) for trace in batch]]) for batch in batches)
    return [cache_dir() / "tokens" / f"{name}.npz" for name in names]


def _content(trace: Trace) -> object:
    """With both forms of each schema, since formats differ in which they show."""
    return trace.to_json(), [tool.parameters for tool in trace.tools]
