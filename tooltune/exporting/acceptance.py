"""Plays a run's held-out tasks on the starting model, the adapter and the export. No tool is ever run."""

import logging
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from tooltune.config import EvalConfig
from tooltune.data_prep.pipeline import tasks_at
from tooltune.envs.rollout import Prompting, rollout
from tooltune.envs.task_sets import own_tasks
from tooltune.envs.verdicts import Verdict
from tooltune.errors import UsageError, first_line
from tooltune.evaluation.stats import ALL_ITEMS, compare
from tooltune.evaluation.suite import VALIDATION
from tooltune.exporting.options import Options
from tooltune.exporting.samples import Samples
from tooltune.inference import adapters
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.request import Policy, Sampling
from tooltune.reporting import html
from tooltune.reporting.acceptance import ADAPTER, STARTING_MODEL, AcceptanceReport
from tooltune.store.runs import Run, read_settings
from tooltune.trace import Trace
from tooltune.utils.files import write_json
from tooltune.utils.progress import shown

log = logging.getLogger(__name__)


class Acceptance:
    """With no tasks it plays nothing, and has no report."""

    def __init__(self, run: Run | None, samples: Samples, options: Options) -> None:
        self._run = run
        self._tolerance = options.tolerance
        self._settings = read_settings(run.path) if run else {}
        self._verdicts: dict[str, list[Verdict]] = {}
        if not options.max_tasks:
            self.traces = []
        elif options.traces:
            self.traces = tasks_at(options.traces, None)
        else:
            self.traces = self._held_out(run, samples) if run else []
        self._kind = "tasks that were given" if options.traces else "held-out tasks"
        if run and not options.traces and run.record.held_out_until is not None:
            self._kind = "validation tasks, which the last epochs were trained on"
        self._tasks = own_tasks(self.traces, None, options.max_tasks) if self.traces else None

    def _held_out(self, run: Run, samples: Samples) -> list[Trace]:
        """The first that the run has of its `eval.tasks`, its validation split and its `eval.path`."""
        asked = self._settings.get("eval") or {}
        validation = (run.path / "validation.jsonl").absolute()
        with tempfile.TemporaryDirectory() as scratch:
            # For records that list no tools. The run's own source of them may be a server, which is not started here.
            tools = Path(scratch, "tools.json")
            write_json(tools, [tool.as_written() for tool in {tool.name: tool for tool in samples.tools()}.values()])
            for paths in (asked.get("tasks"), validation.is_file() and str(validation), asked.get("path")):
                if not paths or paths == VALIDATION:
                    continue
                try:
                    with chdir(run.began_in):
                        return tasks_at(paths, str(tools))
                except UsageError as error:
                    log.warning("The run's tasks in %s cannot be played: %s", paths, first_line(error))
        return []

    def starting_model(self, spec: ModelSpec) -> ModelSpec | None:
        """What the adapter's run began with, if there are tasks for it and it can still be found."""
        if not self._tasks or not spec.adapter:
            return None
        earlier = (self._settings.get("model") or {}).get("adapter")
        if not spec.card.get("lineage"):
            return ModelSpec(spec.model, spec.target, edition=spec.prompt_edition)
        if self._run and earlier:
            folder = self._run.began_in / Path(earlier).expanduser()
            try:
                return adapters.find(str(folder) if folder.exists() else earlier, spec.model, spec.target)
            except UsageError as error:
                log.warning("The starting model is left out of the acceptance report: %s", first_line(error))
        return None

    def play(self, player: str, policy: Policy, at_once: int | None = None) -> None:
        """A runtime keeps one conversation in its cache, so it takes the tasks one `at_once`."""
        if not self._tasks:
            return
        tasks = self._tasks.tasks
        log.info("Playing %d tasks: %s.", len(tasks), player)
        limit = (self._settings.get("eval") or {}).get("max_new_tokens", EvalConfig().max_new_tokens)
        prompting = Prompting(Sampling(limit, closes_thought=player == STARTING_MODEL))
        episodes = rollout(policy, tasks, 1, self._tasks.max_steps, prompting, at_once=at_once)
        by_id = {episode.trace.id: episode.verdict for episode in shown(episodes, player, "tasks", len(tasks))}
        self._verdicts[player] = [by_id[task.id] for task in tasks]

    def report(self, export: Path) -> AcceptanceReport | None:
        if not self._tasks or not self._verdicts:
            return None
        played = len(self._tasks.tasks)
        count = f"{played} of the {len(self.traces)}" if self._tasks.sampled else f"the {played}"
        return AcceptanceReport(export.absolute().name, f"{count} {self._kind}", self._verdicts)

    def fault(self) -> str:
        """Why the export must not be written: somewhere it does clearly worse than its adapter."""
        wanted = self._verdicts.get(ADAPTER)
        for player, verdicts in self._verdicts.items():
            if wanted is None or player in (ADAPTER, STARTING_MODEL):
                continue
            change = compare(wanted, verdicts)[ALL_ITEMS]
            if change.interval[1] < 0 if self._tolerance is None else -change.difference > self._tolerance:
                return (
                    f"The {player} passes {sum(each.strict for each in verdicts)} of {len(wanted)} tasks, where the "
                    f"adapter passes {sum(each.strict for each in wanted)}. Keep more of its precision, with a wider "
                    "--gguf type or without --merge."
                )
        return ""

    def record(self, report: AcceptanceReport, refusal: str) -> None:
        """Adds it to the run's report.html."""
        if not self._run:
            return
        try:
            replace(report, refusal=refusal).save(self._run.path)
            html.write([Run.open(self._run.path)], self._run.path / "report.html")
        except OSError as error:  # A run may be exported from a disk that is only read.
            log.warning("The acceptance report could not be added to %s: %s", self._run.path, error.strerror)
