"""Requests on which a model rehearses what it can do. Their right calls are known, and their words are left to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from random import Random

from tooltune.data_prep.synth.catalogue import Entry, Variant, entries, sentence
from tooltune.data_prep.synth.scenes import joined, repeated, thought
from tooltune.trace import Call, Trace, Turn, as_history
from tooltune.utils.similarity import words

# None of these is one of the retention check's probes.
_CLOSINGS = [
    "Brilliant, thanks so much",
    "Thank you, I'm all set.",
    "Good to know. Have a nice day!",
    "thx",
    "Lovely, that was quick.",
    "Understood, I need nothing more.",
    "You have been very helpful.",
    "All right, see you later.",
]
_OPENINGS = [
    "Hello!",
    "Hi, is anyone there?",
    "Who am I talking to?",
    "Good evening, I hope all is well.",
    "I just came to say hello.",
    "Do you like your job?",
]
_CHATTER = [
    *_OPENINGS,
    *("hi", "Hiya!", "Good afternoon.", "Evening!", "Greetings", "yo", "Hello again, it's me.", "Anybody home?"),
    *("How is your day going?", "You must be busy today.", "Lovely weather, isn't it?", "I'm so tired today."),
    *("Is this a robot?", "What should I call you?", "Pleased to talk to you.", "Sorry, one moment.", "Happy Friday!"),
]
# Questions that touch on a tool's subject, and that it cannot answer.
_ABOUT_A_THING = [
    "Who first thought of {}?",
    "Which book best explains {}?",
    "In what year did people start to use {}?",
]
_ABOUT_A_NAME = ["Where does the name {} come from?", "Who has written most about {}?", "What rhymes with {}?"]
# The end of the id of a request that no tool fits.
NO_FIT = "no_fit"
_NO_CALL = Turn("assistant", thought="No call is right here, so I answer in words.")
_NEIGHBOURS = 6
# The end of the id of a request for an invented tool, made over the user's own.
OFF_TOPIC = "off_topic"
_WORDS = {
    NO_FIT: "I'm sorry, but I cannot do that with these tools.",
    OFF_TOPIC: "I'm sorry, but I cannot help with that.",
    "missing": "Could you tell me a little more, please?",
    "thanks": "You're welcome!",
    "small_talk": "Hello! How can I help you?",
}


def rehearsals(own: Sequence[Trace], seed: int) -> Iterator[Trace]:
    """Without end. Each tool list gets several requests, with and without calls, which share its tokens."""
    finished = [trace for trace in own if trace.ends_with_answer]
    for number in count():
        rng = Random(f"rehearsal:{seed}:{number}")
        traces = list(_over_invented_tools(rng))
        if own:
            traces.append(_chat(own, finished, rng))
        for place, trace in enumerate(traces):
            yield replace(trace, id=f"replay-{number}-{place}-{trace.id}")


def answered_rounds(own: Sequence[Trace], seed: int) -> Iterator[list[Trace]]:
    """The rehearsals of each tool list in turn, with stock words where no call is right. No model is asked."""
    for name, group in groupby(rehearsals(own, seed), key=round_of):
        traces = list(group)
        if own:
            rng = Random(f"{OFF_TOPIC}:{seed}:{name}")
            variant = Variant(rng.choice(entries()), rng)
            host = traces[-1]
            # They share the tokens of the user's tools, so each costs little.
            said = {OFF_TOPIC: sentence(variant.request(variant.values()), rng), "small_talk": rng.choice(_CHATTER)}
            for kind, words_said in said.items():
                turns = (*host.system, Turn("user", words_said), _NO_CALL)
                traces.append(Trace(f"replay-{name}-{len(traces)}-{kind}", host.tools, turns))
        yield [_with_words(trace) for trace in traces]


def round_of(trace: Trace) -> str:
    return trace.id.split("-")[1]


def _with_words(trace: Trace) -> Trace:
    *history, reply = trace.turns
    return replace(trace, turns=(*history, replace(reply, content=_WORDS.get(trace.id.rpartition("-")[2], ""))))


def _over_invented_tools(rng: Random) -> Iterator[Trace]:
    variants = [Variant(entry, rng) for entry in rng.sample(entries(), rng.choice([1, 1, 2]))]
    tools = tuple(variant.tool for variant in variants)

    def asked(kind: str, query: str, calls: Sequence[Call] = ()) -> Trace:
        reply = Turn("assistant", calls=tuple(calls), thought=thought(calls, rng)) if calls else _NO_CALL
        return Trace(kind, tools, (Turn("user", query), reply))

    first = rng.choice(variants)
    for variant in (variants[0], variants[-1]):
        values = variant.values()
        yield asked("single", sentence(variant.request(values), rng), [variant.call(values)])
    for _ in range(2):
        counts = [rng.choice([2, 2, 3])] if len(variants) == 1 else [1, rng.choice([1, 1, 2])]
        parts = [repeated(variant, times, rng) for variant, times in zip(variants, counts, strict=True)]
        query = joined([request for requests, _ in parts for request in requests], rng)
        yield asked("parallel", query, [call for _, calls in parts for call in calls])
    for query in _unfit_requests(first, [variant.entry for variant in variants], rng):
        yield asked(NO_FIT, query)
    if first.tool.parameters.get("required"):
        yield asked("missing", sentence(first.request({}), rng))


def _unfit_requests(offered: Variant, all_offered: Sequence[Entry], rng: Random) -> Iterator[str]:
    """A tuned model goes wrong first on near misses, so two of the three use the offered tool's own values or words."""
    other = Variant(rng.choice(_neighbours(all_offered)), rng)
    yield sentence(other.request(other.values()), rng)

    values = offered.values()
    others = [entry for entry in entries() if entry not in all_offered]
    other_thing = rng.choice([thing for entry in others for thing in _things(entry)])
    yield sentence(f"{other_thing} {offered.details(values)}", rng)

    names = [value for value, _ in values.values() if isinstance(value, str) and value[:1].isalpha()]
    questions = [form.format(thing) for form in _ABOUT_A_THING for thing in _things(offered.entry)]
    questions += [form.format(name) for form in _ABOUT_A_NAME for name in names]
    if questions:
        yield rng.choice(questions)


def _things(entry: Entry) -> list[str]:
    """The requests that name what the tool gives, such as "the digit sum"."""
    return [request for request in entry.requests if request.startswith("the ")]


def _neighbours(offered: Sequence[Entry]) -> list[Entry]:
    """The other tools whose requests sound most like these tools' own. A plain mismatch rehearses little."""

    def vocabulary(entry: Entry) -> set[str]:
        text = " ".join([entry.description, *(parameter.description for parameter in entry.parameters)])
        return {word for word in words(text) if len(word) > 3}

    said = set().union(*map(vocabulary, offered))
    domains = {entry.domain for entry in offered}
    others = [entry for entry in entries() if entry not in offered]
    others.sort(key=lambda entry: (entry.domain in domains, len(vocabulary(entry) & said)), reverse=True)
    return others[:_NEIGHBOURS]


def _chat(own: Sequence[Trace], finished: Sequence[Trace], rng: Random) -> Trace:
    """Thanks or small talk, over the user's own tools and system prompt."""
    if finished and rng.random() < 0.6:
        trace = rng.choice(finished)
        history = as_history(trace.turns)
        return Trace("thanks", trace.tools, (*history, Turn("user", rng.choice(_CLOSINGS)), _NO_CALL))
    trace = rng.choice(own)
    return Trace("small_talk", trace.tools, (*trace.system, Turn("user", rng.choice(_OPENINGS)), _NO_CALL))
