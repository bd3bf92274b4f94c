"""Values for each argument: from the schema, the seeds and the teacher, and then tried on the read-only tools."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from random import Random
from typing import Any

from tooltune.datagen.synthesis import prompts
from tooltune.datagen.synthesis.arguments import Argument
from tooltune.datagen.synthesis.seeds import Seeds
from tooltune.datagen.synthesis.teacher import Asking, Teacher, ask_for_value
from tooltune.datagen.synthesis.text import as_text, fields, leaves, looks_like_json, telling, tokens
from tooltune.datagen.synthesis.toolbox import Action, Toolbox, redrawn
from tooltune.trace import Call, Json

_PROPOSALS = 6
# Values of one argument that may share a word.
_MOST_ALIKE = 2
# Calls to a real tool, for one argument and one kind of candidate.
_MOST_TRIALS = 40
_LONGEST_VALUE = 100


class Values:
    """`good` holds what works or is thought to, and `bad` plausible values that a real tool refused."""

    def __init__(self, toolbox: Toolbox, seeds: Seeds) -> None:
        self.good: dict[Argument, list[Any]] = defaultdict(list)
        self.bad: dict[Argument, list[Any]] = defaultdict(list)
        # Real calls that worked, by tool, and the first error of each tool.
        self.worked: dict[str, list[Action]] = defaultdict(list)
        self.errors: dict[str, str] = {}
        self._toolbox = toolbox
        self._seeds = seeds
        self._all = [argument for listed in toolbox.arguments.values() for argument in listed]
        self._seen: Counter[str] = Counter()

    def gather(self, teacher: Teacher, seed: int) -> None:
        kinds = list(dict.fromkeys(self._first_like(each) for each in self._all if not each.choices))
        kinds = [each for each in kinds if not (each.is_identifier and self._known(each))]
        jobs = [self._proposal(each, seed + number) for each in kinds for number in range(_PROPOSALS)]
        proposed = [pair for pairs in teacher.finish(jobs) for pair in pairs]
        rng = Random(seed)
        for argument in self._all:
            ideas = [value for each, value in proposed if each.is_like(argument)]
            self.good[argument] = _usable(argument, argument.choices or self._candidates(argument, ideas, rng))
        # Twice, since one tool's results may hold what another needs.
        for tool in 2 * sorted(self._toolbox.read_only):
            self._try_out(tool)
        self._share_findings()

    def is_picky(self, argument: Argument) -> bool:
        """Whether only things that exist will do."""
        return any(self.bad[each] for each in self._all if each.is_like(argument) and not each.choices)

    def _first_like(self, argument: Argument) -> Argument:
        return next(each for each in self._all if each.is_like(argument))

    def _in_seeds(self, argument: Argument) -> list[Any]:
        tools = {each.tool for each in self._all if each.is_like(argument)}
        calls = [action.call for action in self._seeds.actions if not action.failed and action.call.name in tools]
        return _usable(argument, [call.arguments.get(argument.name) for call in calls])

    def _known(self, argument: Argument) -> list[Any]:
        return [*self._in_seeds(argument), *argument.examples]

    def _proposal(self, argument: Argument, seed: int) -> Asking[list[tuple[Argument, Any]]]:
        # An example shows the form, but a weak teacher then keeps to its subject. So it is shown only now and then.
        shown = self._known(argument)[:3] if seed % 3 == 0 else []
        tool = self._toolbox.tools[argument.tool]
        values = yield from ask_for_value(prompts.for_values(tool, argument, shown, self._seeds.system, seed))
        return [(argument, value) for value in values or ()]

    def _candidates(self, argument: Argument, ideas: list[Any], rng: Random) -> list[Any]:
        known = self._known(argument)
        if argument.is_identifier:
            # A teacher counts 1, 2, 3, and does not know the form of the real ids.
            return known + [redrawn(rng.choice(known or ideas), rng) for _ in range(_MOST_TRIALS) if known or ideas]
        forms = {_marks(as_text(value)) for value in known}
        ideas = [value for value in ideas if not forms or _marks(as_text(value)) in forms]
        tool = self._toolbox.tools[argument.tool]
        return known + (_varied(ideas, telling(f"{tool.name} {prompts.purpose(tool)}")) or _varied(ideas, set()))

    def _try_out(self, tool: str) -> None:
        """Finds one call that works, and then varies one argument of it at a time."""
        arguments = self._toolbox.arguments[tool]
        required = [each for each in arguments if each.is_required]
        base = next((each for each in self._openings(required) if self._works(tool, each)), None)
        if base is None:
            return
        for argument in arguments:
            self._sort(argument, base)

    def _openings(self, required: list[Argument]) -> Iterator[Json]:
        """Known values first, and then words from results and error messages in the place of each."""
        pools = {each.name: self._proven(each) or self.good[each] for each in required}
        if not all(pools.values()):
            return
        for number in range(min(_MOST_TRIALS, max(map(len, pools.values()), default=1))):
            yield {name: pool[number % len(pool)] for name, pool in pools.items()}
        for argument in required:
            if not argument.choices and not self._proven(argument):
                first = {name: pool[0] for name, pool in pools.items()}
                yield from (first | {argument.name: value} for value in self._found(argument, []))

    def _sort(self, argument: Argument, base: Json) -> None:
        def works(value: Any) -> bool:
            return self._works(argument.tool, base | {argument.name: value})

        in_base = [base[argument.name]] if argument.name in base else []
        candidates = _usable(argument, in_base + self._proven(argument) + self.good[argument])
        good = list(filter(works, candidates))
        self.bad[argument] += [each for each in candidates if each not in good]
        if len(self.bad[argument]) > len(good) and not argument.choices:
            good += filter(works, self._found(argument, good))
            good += filter(works, self._crossed(argument, good))
        self.good[argument] = _usable(argument, good)

    def _works(self, tool: str, arguments: Json) -> bool:
        action = self._toolbox.run(Call(tool, arguments))
        if action is None:
            return False
        if action not in self.worked[tool]:
            own = {token for _, value in leaves(arguments) for token in tokens(as_text(value))}
            self._seen.update(word for word in _candidates_in(action.result) if word not in own and telling(word))
        if action.failed:
            self.errors.setdefault(tool, action.result)
        elif action not in self.worked[tool]:
            self.worked[tool].append(action)
        return not action.failed

    def _proven(self, argument: Argument) -> list[Any]:
        """What worked for a like argument, and what results give under the argument's own name."""
        tools = {each.tool for each in self._all if each.is_like(argument)}
        actions = [action for listed in self.worked.values() for action in listed]
        given = [each.call.arguments.get(argument.name) for each in actions if each.call.name in tools]
        returned = [value for each in actions for key, value in fields(each.result) if key == argument.name]
        return _usable(argument, given + (returned if argument.is_identifier else []))[:_MOST_TRIALS]

    def _found(self, argument: Argument, known: list[Any]) -> list[Any]:
        """Words from real results, such as a file's name, that are addresses or paths if the known values are."""
        forms = {_marks(as_text(value)) for value in known}
        ideas = {_marks(as_text(value)) for value in self.good[argument] + self.bad[argument]}
        words = sorted((word for word, _ in self._seen.most_common()), key=lambda word: _marks(word) not in ideas)
        alike = (word for word in words if not forms or _marks(word) in forms)
        return list(islice(filter(argument.accepts, alike), _MOST_TRIALS))

    def _crossed(self, argument: Argument, known: list[Any]) -> list[Any]:
        """A known address or path, with a word from real results as its name."""
        model = next((value for value in known if isinstance(value, str) and any(_marks(value))), None)
        if model is None:
            return []
        words = [word for word, _ in self._seen.most_common() if not any(_marks(word))]
        if "@" in model:
            name, _, domain = model.partition("@")
            crossed = [f"{word}@{domain}" for word in words if _form(word) == _form(name)]
        else:
            crossed = [f"{folder}/{word}" for word in words for folder in (model, model.rpartition("/")[0])]
        return _usable(argument, crossed)[: 2 * _MOST_TRIALS]

    def _share_findings(self) -> None:
        """A tool that was not tried gets the values that a like argument needed."""
        for argument in self._all:
            if not self.worked[argument.tool] and self.is_picky(argument):
                self.good[argument] = _usable(argument, self._in_seeds(argument) + self._proven(argument))


def _usable(argument: Argument, values: Iterable[Any]) -> list[Any]:
    """Each once, if the schema takes it and a user could type it in a line."""
    kept = {as_text(value): value for value in values if argument.accepts(value) and any(leaves(value))}
    return [value for value in kept.values() if all(_is_typeable(leaf) for _, leaf in leaves(value))]


def _is_typeable(value: Any) -> bool:
    text = as_text(value)
    return len(text) <= _LONGEST_VALUE and text.isprintable() and text == text.strip() and '"' not in text


def _varied(values: list[Any], tools_words: set[str]) -> list[Any]:
    """Less the phrases that restate the tool, as in "Loan to be renewed", say nothing, or repeat each other."""
    kept = []
    used: Counter[str] = Counter()
    for value in {as_text(each).casefold(): each for each in values}.values():
        is_phrase = isinstance(value, str) and " " in value
        words = telling(value) if is_phrase else set()
        if is_phrase and not words:
            continue
        if not words & tools_words and all(used[word] < _MOST_ALIKE for word in words):
            kept.append(value)
            used.update(words)
    return kept


def _candidates_in(result: str) -> list[str]:
    texts = [value for _, value in fields(result) if isinstance(value, str)]
    is_json = looks_like_json(result) and bool(texts)
    return list(dict.fromkeys(tokens(" ".join(texts) if is_json else result)))


def _marks(text: str) -> tuple[bool, bool]:
    return "@" in text, "/" in text


def _form(text: str) -> str:
    return re.sub(r"\d+", "9", re.sub(r"[^\W\d_]+", "a", text))
