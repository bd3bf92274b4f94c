"""The processes of one launch. Every method is collective, and trivial when there is one process."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from tooltune.errors import RunError, Stopped, UsageError, first_line

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger(__name__)
T = TypeVar("T")

# Rank 0 may prepare data for a long time while the others wait.
_PATIENCE = timedelta(hours=6)


class Ranks:
    """`failures` is a group of its own, because a failed rank may have left a collective of `group` half done."""

    def __init__(
        self, rank: int = 0, size: int = 1, group: "ProcessGroup | None" = None, failures: "ProcessGroup | None" = None
    ) -> None:
        self.rank = rank
        self.size = size
        self._group = group
        self._failures = failures
        self.signalled = False

    @property
    def main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def each(self, work: Callable[[], T]) -> T:
        """Runs on every rank. If it fails on one it fails on all, so that none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather(error if isinstance(error, UsageError | RunError | Stopped) else RunError(first_line(error)))
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise failure
        return result

    def once(self, work: Callable[[], T]) -> T:
        """Runs on rank 0, and gives every rank the result or the error."""
        result: list[Any] = [self.each(work if self.main else lambda: None)]
        if self.size > 1:
            import torch.distributed as dist

            dist.broadcast_object_list(result, src=0, group=self._group)
        return result[0]

    def all_failed(self) -> bool:
        """After a failure: whether the other ranks left the job too, so that a sweep can go on."""
        if self.size == 1:
            return True
        import torch.distributed as dist

        try:
            dist.monitored_barrier(self._failures, timeout=timedelta(seconds=30))
        except RuntimeError:
            return False
        return True

    def stop_requested(self) -> bool:
        """Whether any rank has had a signal inside `catching_signals`."""
        return any(self.gather(self.signalled))

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C only set a flag, so that the run can save. A second Ctrl-C acts at once."""

        def handle(number: int, _frame: object) -> None:
            if self.signalled and number == signal.SIGINT and self.size == 1:
                raise KeyboardInterrupt
            self.signalled = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            self.signalled = False
            for number, handler in before.items():
                signal.signal(number, handler)


@cache
def current() -> Ranks:
    """This process's place in the launch. A launch whose processes would run apart is refused."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    mend = "For several, run: accelerate launch --multi_gpu --num_processes N -m tooltune train … (also on a CPU)."
    if size == 1:
        if "ACCELERATE_MIXED_PRECISION" in os.environ:  # With --cpu it starts one, whatever it was asked.
            log.warning("accelerate started one process. %s", mend)
        return Ranks()
    if not {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys():
        raise UsageError(f"WORLD_SIZE is {size}, but the processes cannot find each other and would run apart. {mend}")
    import torch
    import torch.distributed as dist
    from accelerate import PartialState

    on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if not on_cpu and here > gpus:
        raise UsageError(f"This machine has {here} processes, and GPUs for {gpus}. Lower --num_processes.")
    state = PartialState(cpu=on_cpu)
    if state.num_processes != size:
        raise UsageError(f"WORLD_SIZE is {size}, but this process is alone, so the jobs would be unrelated. {mend}")
    groups = [dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2)]
    return Ranks(state.process_index, size, *groups)
