"""What a run would train on, for `inspect` and `dry_run`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

from tooltune.trace import Json
from tooltune.training.data.datum import Datum, Example, rows_of
from tooltune.training.prefix_tree.tree import distinct_tokens


def token_figures(dataset: Sequence[Example]) -> Json:
    sequences = [tokens for trace in dataset for tokens in rows_of(trace.datums)]
    lengths = [len(tokens.ids) for tokens in sequences]
    rows = sum(trace.row_tokens for trace in dataset)
    return {
        "median_length": int(np.median(lengths)),
        "95th_percentile_length": int(np.percentile(lengths, 95)),
        "longest": max(lengths),
        "as_step_rows": rows,
        "labelled": sum(int(tokens.labelled.sum()) for tokens in sequences),
        "distinct": (distinct := distinct_tokens(sequences)),
        "shared_prefix_share": round(1 - distinct / rows, 4),
    }


def labelled_text(tokens: Datum, tokenizer: Any) -> Text:
    """Labelled tokens are green, and stand in double brackets for when there is no colour."""
    text = Text()
    for labelled, pairs in groupby(zip(tokens.ids.tolist(), tokens.labelled, strict=True), key=lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in pairs], clean_up_tokenization_spaces=False).replace(
            "\x1b", "\\x1b"
        )
        text.append(f"⟦{piece}⟧" if labelled else piece, style="bold green" if labelled else "dim")
    return text
