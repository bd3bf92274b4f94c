"""The users' language: which it is, whether a text is in it, and translation for a teacher that strays from it."""

import logging
import unicodedata
from collections import Counter
from dataclasses import dataclass

from tooltune.datagen.synthesis.seeds import Seeds
from tooltune.datagen.teacher import Teacher, ask_for_json
from tooltune.envs.environment import Asking
from tooltune.envs.questions import TEXT, object_of
from tooltune.envs.scorers.mentions import mentions
from tooltune.errors import RunError
from tooltune.inference.request import Sampling
from tooltune.utils.files import dumps

log = logging.getLogger(__name__)

_LANGUAGE_TASK = (
    "Name the language of a code, and write a sentence in it. "
    'Reply with JSON: {"name": "its name in English", "sentence": "..."}.'
)
_NAMING_TASK = 'Name the language of these messages. Reply with JSON: {"name": "its name in English"}.'
_TRANSLATION_TASK = (
    "You translate one chat message into natural {name}. Do not answer it. Keep numbers, ids, addresses and quoted "
    'titles exactly as they are. Reply with JSON: {{"translation": "the message in {name}"}}.'
)
_MOST_SHOWN = 6


@dataclass(frozen=True)
class Language:
    """`name` may be empty for the seeds' own. `scripts` are those other than Latin in which it is written.

    `drafts` is the language that the teacher is told to write in. If it is another, its texts are translated.
    """

    name: str
    scripts: frozenset[str]
    drafts: str
    is_the_seeds: bool = False

    def fits(self, text: str) -> bool:
        """A text of only values, such as an id, fits any language."""
        words = len(text.split())
        return not self.scripts or self._own_letters(text) >= words or words < 3

    def translated(self, text: str) -> Asking[str]:
        """The text itself, unless it is a draft."""
        if self.drafts == self.name or len(text.split()) < 2 or (self._own_letters(text) and self.fits(text)):
            return text
        task = _TRANSLATION_TASK.format(name=self.name)
        # Unless they are pointed out, it spells an address in the other script.
        addresses = [each.text for each in mentions(text) if "@" in each.text]
        case = dumps(text) + (
            f"\nThe translation must have {', '.join(addresses)}, in Latin letters." if addresses else ""
        )
        found = yield from ask_for_json(task, case, object_of(translation=TEXT), Sampling(512))
        return found["translation"].strip() if found else text

    def _own_letters(self, text: str) -> int:
        letters = _scripts(text)
        return sum(letters[script] for script in self.scripts)


def language_of(code: str | None, seeds: Seeds, teacher: Teacher, is_small: bool) -> Language:
    """A small teacher will not always see the seeds' words, and cannot keep to another script than its prompt's."""
    if code is None:
        name = ""
        if is_small and seeds.messages:
            case = dumps([message[:300] for message in seeds.messages[:_MOST_SHOWN]])
            [found] = teacher.finish([ask_for_json(_NAMING_TASK, case, object_of(name=TEXT), Sampling(200))])
            name = found["name"] if found else ""
        # Seeds in several languages set no script.
        by_message = [_foreign_scripts(message) for message in seeds.messages if len(message) > 12]
        scripts = frozenset().union(*by_message) if all(by_message) else frozenset()
        return Language(name, scripts, name, is_the_seeds=True)
    [found] = teacher.finish([ask_for_json(_LANGUAGE_TASK, code, object_of(name=TEXT, sentence=TEXT), Sampling(200))])
    if found is None:
        raise RunError(f"The teacher could not name the language {code}. {teacher.advice()}")
    log.info("The users will write in %s.", found["name"])
    scripts = _foreign_scripts(found["sentence"])
    return Language(found["name"], scripts, "English" if is_small and scripts else found["name"])


def _scripts(text: str) -> Counter[str]:
    return Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha())


def _foreign_scripts(text: str) -> frozenset[str]:
    letters = _scripts(text)
    return frozenset(name for name, count in letters.items() if name != "LATIN" and 10 * count > letters.total())
