"""Words, and search by their overlap: for near duplicates, and for choosing few-shot examples."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

# Chinese and Japanese put no spaces between words.
UNSPACED = re.compile("[\\u3040-\\u30ff\\u3400-\\u9fff]")
# Each stands at the place of its value.
NUMBER_WORDS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]


def words(text: str) -> list[str]:
    """The words, without case or punctuation."""
    return re.findall(r"\w+", text.casefold())


def name_words(text: str) -> list[str]:
    """As `words`, with names in camelCase and snake_case taken apart."""
    return words(re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", text))


def letter_words(text: str) -> list[str]:
    """As `name_words`, without digits."""
    return name_words(re.sub(r"\d", " ", text))


def _shingles(text: str, size: int) -> set[str]:
    found = words(text)
    return {" ".join(found[start : start + size]) for start in range(max(1, len(found) - size + 1))}


class OverlapIndex:
    """Ranks texts by the Jaccard overlap of their runs of `size` words."""

    def __init__(self, texts: Iterable[str], size: int) -> None:
        self._size = size
        self._counts: list[int] = []
        self._holders: dict[str, list[int]] = defaultdict(list)
        for text in texts:
            self.add(text)

    def add(self, text: str) -> None:
        shingles = _shingles(text, self._size)
        for shingle in shingles:
            self._holders[shingle].append(len(self._counts))
        self._counts.append(len(shingles))

    def nearest(self, text: str, count: int) -> list[tuple[int, float]]:
        """The places of the closest texts, each with its overlap from 0 to 1."""
        shingles = _shingles(text, self._size)
        shared = Counter(index for shingle in shingles for index in self._holders.get(shingle, ()))
        scores = [(index, n / (len(shingles) + self._counts[index] - n)) for index, n in shared.items()]
        return sorted(scores, key=lambda pair: (-pair[1], pair[0]))[:count]
