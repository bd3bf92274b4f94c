"""The tools of a task: which calls really run, and which get the result that the trace recorded."""

import logging
import subprocess
from copy import copy
from dataclasses import dataclass
from functools import cached_property

from tooltune.envs.reference import RecordedCall
from tooltune.errors import RunError
from tooltune.tools.executor import START_SECONDS, Executor, Result, Session, error_result
from tooltune.tools.startup import Restartable
from tooltune.trace import Call, Trace
from tooltune.utils.files import digest

log = logging.getLogger(__name__)

NOT_RECORDED = "has no result for these arguments"


class RecordedTools:
    """Runs nothing. A call gets its recorded result, and one that was not recorded gets an error."""

    # The tools' own marks, and whether `check_state` may have a verdict.
    read_only: frozenset[str] = frozenset()
    checks_state = False

    def run(self, call: Call, recorded: RecordedCall | None) -> Result:
        """`recorded` is the same call in the reference, if there is one."""
        if recorded is None:
            return error_result(f"{call.name} {NOT_RECORDED}")
        return Result(recorded.result.content, recorded.result.failed) if recorded.result else Result("ok")

    def check_state(self, task: Trace) -> bool | None:
        """The tools' own verdict on the state in which the attempt left them, if they have one."""
        return None

    def close(self) -> None:
        """It has started nothing."""


@dataclass(frozen=True)
class ToolAccess:
    """The user's real tools, and what may be done with them. Only their own marks say which are read-only."""

    executor: Executor
    # Whether tools that are not read-only may run.
    run_all: bool = False
    # Whether attempts share no state.
    isolated: bool = False
    # A shell command to run before each attempt.
    reset: str | None = None

    def tell(self, permission: str) -> None:
        """Says what will not run, or not at once. `permission` is the setting that lets every tool run."""
        if self.withheld:
            log.info(
                "These tools are not marked read-only, so they get their recorded results: %s. To run them, pass %s.",
                ", ".join(self.withheld),
                permission,
            )
        if self.takes_turns:
            log.info("Attempts may share the tools' state, so they take turns.")

    @property
    def writing(self) -> list[str]:
        """The tools that are not marked read-only."""
        return [tool.name for tool in self.executor.tools if tool.name not in self.executor.read_only]

    @property
    def withheld(self) -> list[str]:
        return [] if self.run_all else self.writing

    @property
    def checks_state(self) -> bool:
        """Not if writes are withheld, since the state then says nothing of the attempt."""
        return self.executor.has_check and not self.withheld

    @property
    def takes_turns(self) -> bool:
        """One attempt's writes, and the reset before it, would disturb even an attempt that only reads."""
        return not self.isolated and bool(self.reset or (self.run_all and self.writing))

    @property
    def conditions(self) -> str:
        """A hash that changes when a saved attempt might go otherwise."""
        return digest([self._revisions, self.withheld, self.isolated, self.reset])[:16]

    @property
    def is_opaque(self) -> bool:
        """Whether the tools' code may change unseen, as that of a server at an address may."""
        return None in self._revisions

    @property
    def _revisions(self) -> list[str | None]:
        return [each.revision if isinstance(each, Restartable) else "" for each in self.executor.providers]

    @cached_property
    def _resetting(self) -> Executor:
        executor = copy(self.executor)
        executor.providers = [
            each.resetting() if isinstance(each, Restartable) else each for each in executor.providers
        ]
        return executor

    def new_session(self) -> Session:
        """A file's `_reset()` changes things too, so it needs the same permission as a tool that writes."""
        if self.reset:
            _run_reset(self.reset, max(self.executor.timeout or 0, START_SECONDS))
        return Session(self._resetting if self.run_all else self.executor)


def _run_reset(command: str, timeout: float) -> None:
    try:
        subprocess.run(command, shell=True, check=True, timeout=timeout, stdin=subprocess.DEVNULL, capture_output=True)
    except subprocess.SubprocessError as error:
        last_line = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        how = f"hung for {timeout:g} seconds" if isinstance(error, subprocess.TimeoutExpired) else "failed"
        raise RunError(
            f"The reset command {how} ({last_line or 'it said nothing'}). Correct it, and repeat the command."
        ) from error


class LiveTools(RecordedTools):
    """Runs the calls that it may. The others get their recorded results. Its methods may raise `ToolsBroke`."""

    def __init__(self, access: ToolAccess) -> None:
        self.read_only = access.executor.read_only
        self.checks_state = access.checks_state
        self._withheld = access.withheld
        self._session = access.new_session()
        self._skipped_a_write = False

    def run(self, call: Call, recorded: RecordedCall | None) -> Result:
        if call.name in self._withheld:
            self._skipped_a_write |= recorded is not None
            return super().run(call, recorded)
        if self._skipped_a_write and recorded and recorded.result:  # The real tools know nothing of that write.
            return super().run(call, recorded)
        return self._session.call(call)

    def check_state(self, task: Trace) -> bool | None:
        return self._session.check(task.to_json())

    def close(self) -> None:
        self._session.close()
