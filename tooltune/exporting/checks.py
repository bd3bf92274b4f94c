"""What an export was checked for, and what the user is told of it."""

from dataclasses import dataclass, field

from tooltune.exporting.comparison import Agreement
from tooltune.exporting.runtime_checks import RuntimeCheck
from tooltune.exporting.samples import MOST_PINNED
from tooltune.reporting.acceptance import AcceptanceReport

# The shares of replies whose calls may differ. Copying changes no weight, merging rounds them, and quantising more so.
_MERGE_TOLERANCE = 0.125
_GGUF_TOLERANCE = 0.5
_ANYWAY = "--tolerance 1 writes it all the same."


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

    def fault(self, tolerance: float | None) -> str:
        """Why the GGUF must not be written, if so."""
        installed = [check for check in self.runtimes if check.installed]
        if installed and not any(check.ran for check in installed):
            first = installed[0]
            return f"{first.name} cannot run the GGUF ({first.failure}). Upgrade it, or pass --no-runtime-check."
        for check in (check for check in installed if check.ran):
            found = check.agreement
            if found.changed_prompts > (tolerance or 0) * found.steps:
                mend = f"{self.ollama_tools()} " if check.name == "Ollama" and not self.pinned else ""
                return (
                    f"In {check.name}, {found.changed_prompts} of {found.steps} prompts differ in meaning from "
                    f"training's: {found.prompt_difference} {mend}{_ANYWAY}"
                )
            if tolerance is None:  # Replies in words agree even where a runtime can read no call.
                is_far = found.calling - found.same_calling > _GGUF_TOLERANCE * found.calling
            else:
                is_far = found.compared - found.same_calls > tolerance * found.compared
            if is_far:
                return (
                    f"In {check.name}, only {found.same_calling} of the adapter's {found.calling} replies with calls, "
                    f"and {found.same_calls} of {found.compared} in all, are the same: {found.call_difference} "
                    "Choose a wider --gguf type, or raise --tolerance."
                )
        return ""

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
class ExportChecks:
    """`reloaded` is how the export agreed with the adapter when transformers had loaded it again."""

    reloaded: Agreement
    merged: bool
    is_tuned: bool = True
    gguf: GgufChecks | None = None
    acceptance: AcceptanceReport | None = None

    def lines(self) -> list[str]:
        found = self.reloaded
        lines = [f"Reloaded, {found.same_prompts} of {found.steps} prompts are the same, and {found.calls_summary}."]
        lines += [f"  {line}" for line in found.differences()]
        lines += self.gguf.lines() if self.gguf else []
        if not self.acceptance:
            return [*lines, "No task was played. For an acceptance report, give held-out tasks with --traces FILE."]
        return lines + self.acceptance.lines()

    def fault(self, tolerance: float | None) -> str:
        """Why the export must not be written, if so."""
        found = self.reloaded
        if found.changed_prompts:
            return f"Reloaded, the export gets another prompt on {found.changed_prompts} of {found.steps} steps."
        allowed = tolerance if tolerance is not None else _MERGE_TOLERANCE if self.merged else 0
        if (differing := found.compared - found.same_calls) > allowed * found.compared:
            return (
                f"The export differs from the adapter on {differing} of {found.compared} sample prompts, over the "
                f"tolerance of {allowed:g}. Export without --merge, or raise --tolerance."
            )
        if self.gguf and (fault := self.gguf.fault(tolerance)):
            return fault
        # A copied adapter is the same bytes. For any other weights, only calls can show that they work.
        in_runtimes = [check.agreement for check in self.gguf.runtimes if check.ran] if self.gguf else []
        has_calls = all(agreement.calling for agreement in (found, *in_runtimes))
        if not has_calls and self.is_tuned and (self.merged or self.gguf) and tolerance != 1:
            return (
                f"The adapter made no call on {found.steps} sample steps, so nothing shows that the export works. "
                f"Train it further, or give conversations with its tools in --traces FILE. {_ANYWAY}"
            )
        return ""
