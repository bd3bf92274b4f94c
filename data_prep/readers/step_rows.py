"""From ToolBench's rows and answer files, which spell out each step with its history, to drafts."""

from collections.abc import Iterator
from pathlib import Path

from tooltune.data_prep.ledger import Draft, Ledger, Record
from tooltune.data_prep.readers import toolbench
from tooltune.data_prep.readers.bodies import refuse_unread
from tooltune.data_prep.readers.common import check_order
from tooltune.data_prep.readers.join import Spill, Step, join_steps
from tooltune.data_prep.readers.sharegpt import conversation
from tooltune.messages.chat import read_message
from tooltune.messages.faults import Dropped, attempt
from tooltune.trace import Json, Trace, Turn


class StepRows:
    def __init__(self, ledger: Ledger, keep_retries: bool) -> None:
        self._ledger = ledger
        self._keep_retries = keep_retries
        self._spill = Spill()

    def hold(self, record: Record) -> None:
        """Keeps a step row on disk, with the others of its task."""
        row = record.raw
        messages = conversation(row, record.repairs)
        system = row.get("system") or "\n".join(read_message(messages.pop(0), record.repairs).content.words)
        refuse_unread(row, Trace("", (), ()), ("id",))
        query = messages[0].get("content") if messages else ""
        self._spill.add(f"{system}\0{query}", (record.file, record.position, record.repairs, messages), system)

    def held_drafts(self) -> Iterator[Draft]:
        for system, rows in self._spill.groups():
            steps = []
            for file, position, repairs, messages in rows:
                raw = {"conversations": [{"from": "system", "value": system}, *messages]}
                steps.append((Record(file, position, raw, repairs, open_steps=1), messages))
            setting = attempt(toolbench.setting_in_system, system)
            if isinstance(setting, Dropped):
                for record, _ in steps:
                    self._ledger.drop(record, setting)
            else:
                yield from self._joined(steps[0][0].name, setting, steps)

    def answer_file(self, record: Record) -> list[Draft]:
        """A raw answer file holds all the steps of one task."""
        answer = record.raw["answer_generation"]
        steps = toolbench.raw_steps(answer)
        opening = steps[-1][0]
        overview = str(opening.get("content")) if opening.get("role") == "system" else ""
        setting = toolbench.read_setting(answer["function"], overview)
        record.raw = {"answer_generation": answer}  # The search tree beside it is large and unused.
        record.open_steps = len(steps)
        name = f"{Path(record.file).parent.name}/{record.name}"
        return self._joined(name, setting, [(record, step) for step in steps])

    def _joined(self, name: str, setting: toolbench.Setting, steps: list[tuple[Record, list[Json]]]) -> list[Draft]:
        good: list[Step] = []
        for record, messages in steps:
            record.repairs |= setting.repairs
            turns = attempt(self._step, messages, record)
            if isinstance(turns, Dropped):
                self._ledger.drop_step(record, turns)
            else:
                good.append((record, setting.system + turns))
        return join_steps(name, setting.tools, good, self._ledger)

    def _step(self, messages: list[Json], record: Record) -> tuple[Turn, ...]:
        turns = toolbench.read_step(messages, self._keep_retries, record.repairs)
        check_order(turns)
        return turns

    def close(self) -> None:
        self._spill.close()
