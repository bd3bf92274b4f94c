"""Uploads an export to the Hugging Face Hub."""

import logging
import re
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import validate_repo_id

from tooltune.errors import UsageError, first_line
from tooltune.exporting import gguf
from tooltune.exporting.export import PLACEHOLDER, export
from tooltune.exporting.ollama import modelfile
from tooltune.exporting.options import Options
from tooltune.inference.adapters import CARD

log = logging.getLogger(__name__)

# Only what an export consists of. Anything else that was left in the folder stays here.
_SENT = (
    "README.md",
    CARD,
    "*.safetensors",
    "*.index.json",
    "*config.json",
    "*.jinja",
    "tokenizer.*",
    "vocab.*",
    "merges.txt",
    "*tokens*.json",
    gguf.FILE,
    modelfile.FILE,
)
# What an earlier publish may have left, and a loader would take. Files that the user added have other names.
_REPLACED = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_)?config\.json|chat_template\.jinja"
    r"|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|added_tokens\.json|special_tokens_map\.json"
    rf"|{re.escape(gguf.FILE)}|{modelfile.FILE}"
)


def publish(source: str, repo: str, options: Options, public: bool, dry_run: bool) -> None:
    """`source` is a finished export, or a run that is exported first."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise UsageError(f"{repo} is not a repository id. Write ORG/NAME.") from error
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(source)
        if not all((folder / name).is_file() for name in (CARD, "README.md", "generation_config.json")):
            folder = Path(scratch) / "export"
            print("\n".join(export(source, folder, options).lines()))
        elif options != Options(trust_remote_code=options.trust_remote_code):
            raise UsageError(
                f"{source} is already an export, and is sent as it is. To change it, publish the run folder."
            )
        files = sorted({file for pattern in _SENT for file in folder.glob(pattern)})
        if dry_run:
            print(f"Would upload to {repo} ({'public' if public else 'private'}):")
            print("\n".join(f"  {file.name}  {file.stat().st_size:,} bytes" for file in files))
            return
        print(f"Published {_upload(files, repo, public)}")


def _upload(files: list[Path], repo: str, public: bool) -> str:
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
        # An existing repository keeps its visibility, whatever was asked.
        if not public and not api.model_info(url.repo_id).private:
            raise UsageError(f"{repo} exists and is public. Pass --public to upload there, or choose another name.")
        card = next(file for file in files if file.name == "README.md")
        text = card.read_text(encoding="utf-8").replace(PLACEHOLDER, url.repo_id).encode()
        added = [CommitOperationAdd(file.name, text if file == card else file) for file in files]
        left = set(api.list_repo_files(url.repo_id)) - {file.name for file in files}
        stale = sorted(name for name in left if _REPLACED.fullmatch(name))
        removed = [CommitOperationDelete(name) for name in stale]
        api.create_commit(url.repo_id, [*added, *removed], commit_message="Upload with tooltune")
        if stale:
            log.info(
                "Removed what is left of the earlier model: %s. The repository's history keeps it.", ", ".join(stale)
            )
    except UsageError:
        raise
    except Exception as error:  # The client raises a different type for each kind of network failure.
        raise UsageError(
            f"The upload to {repo} failed ({first_line(error)}). Check the name, and run `hf auth login`."
        ) from error
    return str(url)
