"""Adds `model.gguf` and Ollama's `Modelfile` to an export, and has them checked."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jinja2 import TemplateError

from tooltune.config import ModelConfig
from tooltune.exporting import gguf, weights
from tooltune.exporting.acceptance import Acceptance
from tooltune.exporting.checks import GgufChecks
from tooltune.exporting.comparison import ReferenceStep
from tooltune.exporting.ollama import modelfile
from tooltune.exporting.options import Options
from tooltune.exporting.runtime_checks import check_runtimes
from tooltune.exporting.samples import MOST_PINNED, Samples
from tooltune.formats import Format
from tooltune.inference import models
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.models import LoadedModel
from tooltune.inference.pretrained import load_config
from tooltune.inference.request import Policy
from tooltune.trace import Tool, Trace, Turn
from tooltune.utils.files import read_json, write_json, write_text

# Ollama's default of 4,096 tokens would drop the start of a long conversation without a word.
_LEAST_CONTEXT = 8192


class GgufExport:
    """The steps that `--gguf` adds. What can be refused is refused on creation, before any weights are loaded."""

    def __init__(self, options: Options, samples: Samples, base: ModelConfig) -> None:
        self._options = options
        self._samples = samples
        self._toolchain = gguf.Toolchain.find(options.gguf or "")
        self._toolchain.require_known(base.name, load_config(base).architectures or ())
        self._pinned = _tools_to_pin(samples) if options.pin_tools else []
        self._context = 0

    def write(self, loaded: LoadedModel, spec: ModelSpec, folder: Path, tasks: Sequence[Trace]) -> None:
        """Into a folder that has the rest of the export. The context has room for these tasks too."""
        longest = _longest_prompt(loaded, [*self._samples.traces, *tasks])
        self._context = _context_for(longest, models.context_length(loaded.model.config))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            merged = Path(scratch)
            if self._options.merge:
                _share_files(folder, merged)
            else:
                weights.write_tokenizer(loaded, merged)
                weights.write_merged(loaded, spec, merged)
            _write_gguf(self._toolchain, merged, loaded.fmt, spec.model, folder)
        _write_modelfile(loaded.fmt, self._pinned, self._context, folder)

    def check(self, fmt: Format, folder: Path, wanted: Sequence[ReferenceStep], acceptance: Acceptance) -> GgufChecks:
        def play(runtime: str, policy: Policy) -> None:
            acceptance.play(f"{self._toolchain.kind} in {runtime}", policy, at_once=1)

        options = self._options
        free = [reference for reference in wanted if not reference.request.constraint]
        found = check_runtimes(folder, fmt, free, self._context, play) if options.check_runtimes else []
        return GgufChecks(
            kind=self._toolchain.kind,
            target=fmt.name,
            tool_text=fmt.frame.tool_text,
            context=self._context,
            own_samples=self._samples.own,
            pinned=len(self._pinned),
            may_pin=options.pin_tools,
            runtimes=found,
        )


def _share_files(folder: Path, scratch: Path) -> None:
    """Weights are linked where the disk allows it. They are large, and the converter only reads them."""
    for file in (file for file in folder.iterdir() if file.is_file()):
        if file.suffix == ".safetensors":
            with suppress(OSError):
                (scratch / file.name).hardlink_to(file)
        if not (scratch / file.name).exists():
            shutil.copy(file, scratch)


def _write_gguf(toolchain: gguf.Toolchain, merged: Path, fmt: Format, base: ModelConfig, folder: Path) -> None:
    """`merged` is a scratch copy of the merged model, which is changed into what the converter should see."""
    write_text(merged / "chat_template.jinja", fmt.portable_template)
    settings = read_json(merged / "tokenizer_config.json")
    settings.pop("chat_template", None)
    # Training's text is the template's alone, so a runtime may add a first token only where the template has it.
    write_json(merged / "tokenizer_config.json", settings | {"add_bos_token": _starts_with_bos(fmt)})
    if vocabulary := weights.base_file(base, "tokenizer.model"):  # The converter reads SentencePiece's own file.
        shutil.copyfile(vocabulary, merged / "tokenizer.model")
    toolchain.convert(merged, folder / gguf.FILE, name=Path(base.name).name)


def _write_modelfile(fmt: Format, pinned: Sequence[Tool], context: int, folder: Path) -> None:
    """For the GGUF in this folder."""
    adds_bos = gguf.adds_bos(folder / gguf.FILE)
    write_text(folder / modelfile.FILE, modelfile.modelfile(fmt, pinned, context, adds_bos))


def _tools_to_pin(samples: Samples) -> list[Tool]:
    """The user's tools, if they are few enough to be one list."""
    tools = samples.tools()
    return tools if samples.own and len(tools) <= MOST_PINNED else []


def _longest_prompt(loaded: LoadedModel, traces: Sequence[Trace]) -> int:
    """In tokens."""
    prompts = [""]
    for trace in traces:
        with suppress(TemplateError):
            prompts += [loaded.fmt.prompt(trace.tools, trace.turns[:last]) for last in trace.targets[-1:]]
    return len(loaded.encode(max(prompts, key=len)))


def _context_for(longest_prompt: int, most: int) -> int:
    """A runtime's context: room for a conversation twice as long as the samples'."""
    return min(most, max(_LEAST_CONTEXT, 2 ** (2 * longest_prompt).bit_length()))


def _starts_with_bos(fmt: Format) -> bool:
    bos = fmt.frame.tokens.get("bos_token")
    return bool(bos and fmt.prompt([Tool("any")], [Turn("user", "Hello")]).startswith(bos))
