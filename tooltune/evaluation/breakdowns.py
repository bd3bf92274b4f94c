"""Episodes that the model did not get to finish. A few count as wrong, and more leave no score."""

import logging
from collections.abc import Sequence

from tooltune.envs.rollout import Episode
from tooltune.envs.verdicts import TOOLS_DOWN
from tooltune.errors import RunError

log = logging.getLogger(__name__)

# The share of episodes that may lack a reply. An endpoint may refuse the odd prompt for good, as a content filter does.
REMOTE_TOLERANCE = 0.01
# A local model's failures are its own, as when its template refuses a system message.
LOCAL_TOLERANCE = 0.5


def check_breakdowns(episodes: Sequence[Episode], tolerance: float) -> None:
    """Raises `RunError` if a score would say more about a server than about the model."""
    down = [episode for episode in episodes if episode.verdict.error == TOOLS_DOWN]
    unanswered = [episode for episode in episodes if episode.is_unanswered]
    for broken, allowed, what in ((down, 0.0, "found the tools down"), (unanswered, tolerance, "got no reply")):
        if len(broken) > allowed * len(episodes):
            raise RunError(
                f"{len(broken)} of {len(episodes)} items {what}, so there is no score. Fix the cause and repeat the "
                f"command, which tries only those again. The first failure: {_reason(broken[0])}"
            )
    _warn_of(unanswered, "failed to generate")
    too_long = [each for each in episodes if each.verdict.error == "too long" or any(r.too_long for r in each.replies)]
    _warn_of(too_long, "outgrew the model's context")
    _warn_of([each for each in episodes if each.verdict.error == "tool failure"], "met tools that broke down")


def _reason(episode: Episode) -> str:
    """An environment of several steps puts it in the verdict. A single step's is the text of its failed reply."""
    return episode.verdict.detail or "".join(reply.text for reply in episode.replies[-1:])


def _warn_of(episodes: Sequence[Episode], what: str) -> None:
    if not episodes:
        return
    ids = [episode.trace.id for episode in episodes]
    listed = ", ".join(ids if len(ids) <= 10 else [*ids[:10], "…"])
    log.warning("%d items %s and count as wrong: %s. The first: %s", len(ids), what, listed, _reason(episodes[0]))
