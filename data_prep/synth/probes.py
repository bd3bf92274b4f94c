"""Synthetic requests that need no call, on which calibration measures the odds of one. None is replayed."""

from collections.abc import Iterator
from random import Random

from tooltune.data_prep.synth.catalogue import Variant, entries, sentence
from tooltune.trace import Tool, Trace, Turn

_TOOLS = 16
_REQUESTS_OF_A_TOOL = 3
# A tool's name, description and required parameters, and a request that lacks a value. They are in another style than
# the catalogue's, since replay holds its own such requests in place, and they show only part of the rise.
_LACKING = [
    ("renew_permit", "Renew a parking permit.", {"permit_number": "string"},
     "My permit runs out soon, please renew it."),
    ("water_bed", "Water a garden bed.", {"bed": "integer", "litres": "number"},
     "Could you water one of the beds?"),
    ("find_locker", "Find which locker holds a bag.", {"tag": "string"},
     "I can't find my bag."),
    ("print_file", "Print a file.", {"path": "string", "copies": "integer"},
     "Print it for me."),
    ("log_shift", "Record the hours that a worker did.", {"worker": "string", "hours": "number"},
     "I need to record a shift."),
    ("refill_prescription", "Refill a prescription.", {"prescription_id": "string"},
     "I am out of my tablets, can I get more?"),
    ("get_tide", "Get the time of high tide at a harbour.", {"harbour": "string", "date": "string"},
     "When is high tide?"),
    ("ban_member", "Ban a member from the forum.", {"username": "string"},
     "Someone keeps posting spam. Ban them."),
    ("read_meter", "Get the latest reading of a gas meter.", {"meter_id": "integer"},
     "What does my meter say?"),
    ("reserve_court", "Reserve a tennis court.", {"court": "integer", "time": "string"},
     "I'd like to reserve a court."),
    ("restart_service", "Restart a service on a host.", {"service": "string", "host": "string"},
     "It has hung again, restart it."),
    ("grade_essay", "Store the grade of a pupil's essay.", {"pupil": "string", "grade": "integer"},
     "Put in a grade for me."),
]  # fmt: skip


def mismatches(seed: int) -> Iterator[Trace]:
    """Requests from other domains, for each of some invented tools. Replay has only near misses."""
    rng = Random(f"mismatch:{seed}")
    for entry in rng.sample(entries(), _TOOLS):
        tool = Variant(entry, rng).tool
        for other in rng.sample([each for each in entries() if each.domain != entry.domain], _REQUESTS_OF_A_TOOL):
            asked = Variant(other, rng)
            yield _probe(tool, sentence(asked.request(asked.values()), rng))


def lacking_a_value() -> Iterator[Trace]:
    """Requests that the tool fits, but that leave out a value which it requires."""
    for name, description, types, query in _LACKING:
        yield _probe(plain_tool(name, description, **types), query)


def plain_tool(name: str, description: str, **types: str) -> Tool:
    """A tool whose parameters are all required, and have only a type."""
    properties = {key: {"type": kind} for key, kind in types.items()}
    return Tool(name, description, {"type": "object", "properties": properties, "required": list(types)})


def _probe(tool: Tool, query: str) -> Trace:
    return Trace("probe", (tool,), (Turn("user", query), Turn("assistant", "I cannot do that yet.")))
