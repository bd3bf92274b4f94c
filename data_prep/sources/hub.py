"""Downloads a data set from the Hugging Face Hub."""

import re
from pathlib import Path

from tooltune.data_prep.containers import READ_SUFFIXES
from tooltune.data_prep.sources.splits import Choice, card_patterns
from tooltune.errors import UsageError, first_line

_CARD = "README.md"


def download(name: str, choice: Choice) -> tuple[Path, str | None]:
    """The local copy of `ORG/NAME` or `hf://datasets/ORG/NAME[@REVISION][/PATH]`, and the licence on its card."""
    explicit = re.fullmatch(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.+))?", name)
    bare = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists()
    if not explicit and (not bare or Path(name).suffix.lower() in READ_SUFFIXES):
        raise UsageError(f"{name} does not exist. Check the path; a Hub dataset is written ORG/NAME.")
    repo, revision, inner = explicit.groups() if explicit else (name, None, None)
    patterns = [inner, f"{inner}/*"] if inner else [f"*{suffix}" for suffix in READ_SUFFIXES]
    if not inner and (choice.config or choice.split):  # The card may spare the download of all the rest.
        patterns = card_patterns(_snapshot(name, repo, revision, []) / _CARD, choice) or patterns
    root = _snapshot(name, repo, revision, patterns)
    text = (root / _CARD).read_text(encoding="utf-8") if (root / _CARD).exists() else ""
    terms = re.search(r"^license:\s*-?\s*(\S+)", text, re.MULTILINE)
    return root / (inner or ""), terms[1] if terms else None


def _snapshot(name: str, repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=[_CARD, *patterns]))
    except Exception as error:  # The client raises a different type for each kind of network failure.
        raise UsageError(
            f"{name} is not a local path, and the Hub did not give it as a dataset ({first_line(error)}). "
            "Check the name; a gated dataset needs `hf auth login`."
        ) from error
