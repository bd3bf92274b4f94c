"""What an export was checked for, and what the user is told of it."""

from dataclasses import dataclass, field

from tooltune.exporting.runtime_checks import RuntimeCheck
from tooltune.exporting.samples import MOST_PINNED


@dataclass
class GgufChecks:
    kind: str
    target: str
    tool_text: str
    context: int
    own_samples: bool
    # How many tools have their training text in the Modelfile, and whether the user allowed that.
    pinned: int
    may_pin: bool
    runtimes: list[RuntimeCheck] = field(default_factory=list)

    @property
    def calls_are_text(self) -> bool:
        return self.target in ("json", "hybrid")

    def lines(self) -> list[str]:
        samples = "your own conversations" if self.own_samples else "synthetic conversations (--traces FILE uses yours)"
        lines = [f"model.gguf ({self.kind}), tried on {samples}:"]
        if not self.runtimes:
            lines = [f"model.gguf ({self.kind}) was not tried in any runtime."]
        lines += [f"  {line}" for check in self.runtimes for line in check.lines()]
        if self.calls_are_text:
            lines.append(
                f"The calls of target={self.target} come back from llama.cpp and Ollama as text, for the client to "
                "read. For structured calls, train with target=native or target=hermes."
            )
        return [*lines, self.ollama_tools()]

    def ollama_tools(self) -> str:
        """Which of the ways to give Ollama the tools of training is in force."""
        if self.pinned:
            return (
                f"Ollama's tool list: pinned, {self.pinned} in all. The Modelfile holds their text as in training "
                "(--no-pin-tools leaves it out). Any other tool is written from what Ollama passes on."
            )
        if self.tool_text == "ollama":
            return "Ollama's tool list: written from the request, as the model was trained on the text that it gives."
        if not self.may_pin:
            pin = "leave out --no-pin-tools"
        else:
            pin = f"pin your tools ({MOST_PINNED} at most) with --traces FILE"
        return (
            "Ollama's tool list: written from the request. Ollama drops defaults, limits and the order of keys, so "
            f"prompts may differ from training's. To make them equal, {pin}, or train with target.tool_text=ollama."
        )


@dataclass
class Checks:
    """`same` of `total` sample prompts gave the adapter's calls when the export was loaded again."""

    same: int
    total: int
    dtype: str
    gguf: GgufChecks | None = None

    def lines(self) -> list[str]:
        reloaded = f"Reloaded, it made the adapter's calls on {self.same} of {self.total} sample prompts."
        return [reloaded, *(self.gguf.lines() if self.gguf else [])]
