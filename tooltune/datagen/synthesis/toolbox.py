"""The real tools. This is the one place where `generate` runs one, and it runs only those that it may."""

from tooltune.data_prep.tool_lists import Offered
from tooltune.datagen.synthesis.seeds import Action
from tooltune.envs.toolbox import ToolAccess
from tooltune.redaction import VAULT
from tooltune.store.journal import KeyedJournal
from tooltune.tools.executor import Session
from tooltune.tools.results import is_error
from tooltune.trace import Call
from tooltune.utils.files import digest


class Toolbox:
    """`access` is None for a file of schemas."""

    def __init__(self, offered: Offered, access: ToolAccess | None, journal: KeyedJournal) -> None:
        self.tools = {tool.name: tool for tool in offered.tools}
        self.output_schemas = offered.output_schemas
        self.read_only = access.executor.read_only if access else frozenset()
        self.runnable = frozenset(self.tools) - set(access.withheld) if access else frozenset()
        self.access = access
        self.journal = journal
        # While nothing writes, every conversation can use one session.
        self.shared = access.new_session() if access and self.runnable == self.read_only else None

    def close(self) -> None:
        if self.shared:
            self.shared.close()


class ToolState:
    """The tools as one conversation has left them, starting from their reset state.

    A result follows from the call and the writes before it, and is journalled under those. So the tools are started
    only when a call is new.
    """

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._session: Session | None = None
        self._writes: list[Call] = []
        # Calls that the journal answered, and that must be made before the next real one.
        self._skipped: list[Call] = []

    def run(self, call: Call) -> Action:
        """Raises `ToolsBroke` if the tools hang or die."""
        toolbox = self._toolbox
        assert toolbox.access and call.name in toolbox.runnable
        writes = call.name not in toolbox.read_only
        before = [each.to_json() for each in self._writes] or 0
        key = digest([toolbox.access.executor.fingerprint, call.to_json(), before])[:24]
        if "result" not in (saved := toolbox.journal.rows.get(key, {})):
            self._session = self._session or toolbox.shared or toolbox.access.new_session()
            while self._skipped:
                self._session.call(self._skipped.pop(0))
            result = self._session.call(call)
            saved = {"result": result.text, "failed": result.failed}
            toolbox.journal.add(key, saved)
        elif writes or VAULT.has_forgotten(saved["result"]):  # A later call may need the secret behind a stand-in.
            self._skipped.append(call)
        if writes:
            self._writes.append(call)
        text = VAULT.hide(saved["result"], toolbox.tools.values())  # An older journal has the secret itself.
        return Action(call, text, is_error(text, saved["failed"]))

    def close(self) -> None:
        if self._session and self._session is not self._toolbox.shared:
            self._session.close()
