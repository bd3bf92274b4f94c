"""Plans, writes and sifts conversations until there are enough."""

from collections import Counter, deque
from collections.abc import Iterator
from random import Random

from tooltune.datagen.synthesis.calls import CallPlanner, NoPlan
from tooltune.datagen.synthesis.checks import Fault
from tooltune.datagen.synthesis.knowledge import Knowledge
from tooltune.datagen.synthesis.plan import Kind
from tooltune.datagen.synthesis.planner import plan
from tooltune.datagen.synthesis.teacher import Asking, Teacher
from tooltune.datagen.synthesis.text import without
from tooltune.datagen.synthesis.writing import Writer, Written
from tooltune.utils.similarity import OverlapIndex

SHARES = {
    Kind.ONE_CALL: 0.17,
    Kind.PARALLEL: 0.11,
    Kind.CHAIN: 0.18,
    Kind.FOLLOW_UP: 0.12,
    Kind.MISSING: 0.14,
    Kind.ERROR: 0.05,
    Kind.NO_FIT: 0.06,
    Kind.SMALL_TALK: 0.04,
    Kind.LIKE_A_SEED: 0.13,
}
# The share of word pairs in common from which two texts count as the same.
_NEAR_DUPLICATE = 0.75
# The work stops if so few of so many conversations in a row are kept. Those that fail end first, so it takes many.
_WINDOW = 200
_FEWEST_KEPT = 10
_DRAWS = 20


class Batch:
    """The training traces, or with `apart_from`, the held-out tasks that must differ from them."""

    def __init__(self, knowledge: Knowledge, writer: Writer, wanted: int, seed: int, apart_from: "Batch | None" = None):
        self.wanted = wanted
        self.kept: list[Written] = []
        self.rejected: list[Written] = []
        self.gave_up = False
        self._known = knowledge
        self._writer = writer
        self._apart_from = apart_from
        self._seed = f"{seed}:{'tasks' if apart_from else 'traces'}"
        self._begun = 0
        self._under_way = 0
        self._covered: Counter[str] = Counter()
        self._effort = dict.fromkeys(Kind, 0.0)
        if apart_from or not knowledge.seeds.conversations:
            del self._effort[Kind.LIKE_A_SEED]
        self._recent: deque[bool] = deque(maxlen=_WINDOW)
        self._signatures: set[str] = set()
        self._texts = OverlapIndex((), 2)
        self._wordings = OverlapIndex((), 2)

    def fill(self, teacher: Teacher) -> Iterator[Written]:
        """Yields each conversation as it is kept."""
        for kind, written in teacher.run(self):
            self._under_way -= 1
            if written and not written.fault:
                written.fault = self._repetition(written)
            is_kept = written is not None and not written.fault
            self._recent.append(is_kept)
            if written and is_kept:
                self._keep(written)
                yield written
            elif written:
                self.rejected.append(written)
                self._effort[kind] -= 0.75  # Not in full, or a kind that always fails would take all the work.
            if len(self._recent) == _WINDOW and sum(self._recent) < _FEWEST_KEPT:
                self.gave_up = True
                return

    def __iter__(self) -> "Batch":
        return self

    def __next__(self) -> Asking[tuple[Kind, Written | None]]:
        """The next conversation to work on. There may be more later, if some of those under way are rejected."""
        if len(self.kept) + self._under_way >= self.wanted:
            raise StopIteration
        kind = min(self._effort, key=lambda each: (self._effort[each] + 0.5) / SHARES[each])
        self._effort[kind] += 1
        self._begun += 1
        self._under_way += 1
        return self._conversation(kind, Random(f"{self._seed}:{self._begun}"))

    def _conversation(self, kind: Kind, rng: Random) -> Asking[tuple[Kind, Written | None]]:
        for _ in range(_DRAWS):
            try:
                planned = yield from plan(kind, CallPlanner(self._known, self._covered, rng))
            except NoPlan:
                continue
            seeds_words = " ".join(exchange.words for exchange in planned.exchanges).strip()
            if seeds_words and _is_near(self._texts, seeds_words):
                continue
            if self._apart_from is None:
                return kind, (yield from self._writer.write(planned, rng, held_out=False))
            if planned.signature not in self._apart_from._signatures and not planned.has_simulated_error:
                return kind, (yield from self._writer.write(planned, rng, held_out=True))
        return kind, None

    def _repetition(self, written: Written) -> Fault | None:
        if _is_near(self._texts, _users_words(written)):
            return Fault("near_duplicate", "the user says nearly the same in another conversation")
        if self._apart_from and any(_is_near(self._apart_from._wordings, each) for each in _wordings(written)):
            return Fault("near_duplicate", "a training trace has this wording")
        return None

    def _keep(self, written: Written) -> None:
        self.kept.append(written)
        self._signatures.add(written.plan.signature)
        self._texts.add(_users_words(written))
        for wording in _wordings(written):
            self._wordings.add(wording)


def _is_near(index: OverlapIndex, text: str) -> bool:
    return any(overlap >= _NEAR_DUPLICATE for _, overlap in index.nearest(text, 1))


def _users_words(written: Written) -> str:
    return " ".join(turn.content for turn in written.turns if turn.role == "user")


def _wordings(written: Written) -> list[str]:
    """What the user says in each turn, less the values."""
    texts = [turn.content for turn in written.turns if turn.role == "user"]
    rests = [without(text, exchange.values) for text, exchange in zip(texts, written.plan.exchanges, strict=True)]
    return [rest for rest in rests if any(map(str.isalnum, rest))]
