"""Draws argument values, each with its schema and the way a user would say it."""

import datetime
import string
from collections.abc import Callable
from random import Random
from typing import Any

from tooltune.trace import Json
from tooltune.utils.similarity import NUMBER_WORDS

# The value in the call, and its wording in the query.
Drawn = tuple[Any, Any]

_LISTS = {
    "city": "Lisbon,Oslo,Nairobi,Osaka,Łódź,Cape Town,Denver,Buenos Aires,Hanoi,Tallinn,San Diego,Kraków,Perth,Quito,"
    "Marseille,New Orleans,Mumbai,Glasgow,Salt Lake City,Zürich,Montreal,Seoul,Cairo,Houston,Naples,Kuala Lumpur",
    "country": (
        "Portugal,Kenya,Japan,Chile,New Zealand,Canada,Vietnam,Poland,Morocco,South Korea,Norway,India,Peru,Spain"
    ),
    "state": "Oregon,Ohio,New Mexico,Vermont,Georgia,North Dakota,Nevada,Maine",
    "place": "Tucson, AZ/Boise, ID/Leeds, UK/Lyon, France/Portland/Raleigh, NC/San Antonio/Madison, WI/Turin/Santa Fe",
    "landmark": (
        "Old Town Square,Central Station,Riverside Park,the harbor,Maple Street,North Beach,City Hall,Elm Bridge"
    ),
    "animal": "red fox,snow leopard,puffin,sea otter,Grey Heron,lynx,humpback whale,barn owl",
    "colour": "teal,crimson,yellow,navy blue,white,olive green,orange,violet",
    "language": "French,Swahili,Japanese,German,Portuguese,Korean,Italian,Dutch",
    "currency": "EUR,USD,JPY,GBP,CHF,CAD,INR,BRL",
    "goods": "flour,olive oil,printer paper,AA batteries,green tea,light bulbs,oat milk,duct tape,brown rice,lemons",
    "dish": "mushroom risotto,pad thai,lentil soup,Apple Crumble,fish tacos,shakshuka,beef stew,banana bread",
    "sentence": "The river is high today/We leave at dawn/Where is my umbrella?/Thanks for the light, see you soon/"
    "My train is late again/Lunch is on the table/Good morning, everyone!",
    "first": "Amara,Jonas,Mei,Tomás,Priya,Oliver,Fatima,Kenji,Ingrid,Samuel,Lucia,Noah,Zoë,Mateo,Hannah,Idris",
    "last": "Okafor,Lindqvist,Tanaka,Reyes,Patel,O'Neill,Haddad,Novak,Fischer,Moreau,Walker,van Dijk,Rossi,Kim",
    "adjective": "Silent,Golden,Northern,Broken,Hidden,Blue,Last,Wild,Iron,Little,Distant,Bright",
    "noun": "Harbor,Orchard,Lantern,Summit,Meadow,Compass,River,Falcon,Garden,Winter,Anchor,Mirror",
}
_WORDS = {name: text.split("/" if "/" in text else ",") for name, text in _LISTS.items()}


def _pick(rng: Random, *names: str) -> str:
    return " ".join(rng.choice(_WORDS[name]) for name in names)


def _code(rng: Random) -> str:
    letters = "".join(rng.choices(string.ascii_uppercase, k=rng.randint(1, 3)))
    return rng.choice([f"{letters}-", letters, "00", ""]) + str(rng.randint(100, 999999))


_TEXTS: dict[str, Callable[[Random], str]] = {
    "person": lambda rng: _pick(rng, "first", "last"),
    "title": lambda rng: rng.choice(["The ", "", ""]) + _pick(rng, "adjective", "noun"),
    "business": lambda rng: _pick(rng, "adjective", "noun"),
    "company": lambda rng: _pick(rng, "noun") + rng.choice([" Labs", " Inc.", "tech", " Motors", " Group", "soft"]),
    "team": lambda rng: _pick(rng, "city") + rng.choice([" Rovers", " United", " Falcons", " FC", " Comets"]),
    "ticker": lambda rng: "".join(rng.choices(string.ascii_uppercase, k=rng.randint(3, 4))),
    "dna": lambda rng: "".join(rng.choices("ACGT", k=rng.randint(8, 18))),
    "email": lambda rng: f"{_pick(rng, 'noun').lower()}{rng.randint(1, 99)}@example.org",
    "path": lambda rng: "/" + _pick(rng, "adjective", "noun").lower().replace(" ", "/"),
    "file": lambda rng: _pick(rng, "adjective", "noun").lower().replace(" ", "_") + rng.choice([".csv", ".parquet"]),
    "time": lambda rng: f"{rng.randint(7, 19):02}:{rng.choice(['00', '15', '30', '45'])}",
    "code": _code,
    "ref": _code,
}


def _integer(rng: Random, low: int, high: int) -> Drawn:
    value = rng.randint(low, high)
    rounded = round(value, 1 - len(str(abs(value))))
    value = rounded if rng.random() < 0.4 and low <= rounded <= high else value
    if 2 <= value <= 10 and rng.random() < 0.2:
        return value, NUMBER_WORDS[value]
    return value, f"{value:,}" if value > 9999 and rng.random() < 0.5 else str(value)


def _decimal(rng: Random, low: int, high: int) -> Drawn:
    if high - low > 5 and rng.random() < 0.3:
        value = rng.randint(low, high)
        return float(value), str(value)
    decimal = round(rng.uniform(low, high), rng.choice([1, 2, 2, 4] if low < 0 else [1, 2])) or 0.5
    return decimal, str(decimal)


def _percent(rng: Random) -> Drawn:
    points = rng.choice([rng.randint(1, 9), rng.randint(1, 40), rng.randint(1, 9) + 0.5])
    return round(points / 100, 4), f"{points}{rng.choice(['%', '%', ' percent'])}"


def _money(rng: Random) -> Drawn:
    value = rng.choice([rng.randint(1, 99), rng.randint(1, 9)]) * 10 ** rng.randint(2, 5)
    if value >= 10**6 and rng.random() < 0.7:
        return value, f"${value / 10**6:g} million"
    return value, rng.choice([f"${value:,}", f"${value}", f"{value} dollars"])


def _date(rng: Random) -> Drawn:
    day = datetime.date(2019, 1, 1) + datetime.timedelta(rng.randint(0, 5000))
    month = day.strftime("%B")
    return str(day), rng.choice([str(day), f"{month} {day.day}, {day.year}", f"{day.day} {month} {day.year}"])


def _expression(rng: Random) -> Drawn:
    a, b, c, power = (rng.randint(2, 9) for _ in range(4))
    sign = rng.choice("+-")
    return rng.choice(
        [
            (f"{a}*x**{power} {sign} {b}*x + {c}", f"{a}x^{power} {sign} {b}x + {c}"),
            (f"x**{power} {sign} {c}", f"x^{power} {sign} {c}"),
            (f"{a}*x {sign} {b}", f"{a}x {sign} {b}"),
            (f"{a}*x**2", f"{a}*x**2"),
        ]
    )


def _lambda(rng: Random) -> Drawn:
    code, said = _expression(rng)
    return f"lambda x: {code}", said


def _predicate(rng: Random) -> Drawn:
    n = rng.randint(2, 500)
    tests = {f"x > {n}": "above", f"x < {n}": "below", f"x % {n} == 0": "divisible by", f"x >= {n}": "at least"}
    code = rng.choice(list(tests))
    return f"lambda x: {code}", f"{tests[code]} {n}"


def _scientific(rng: Random) -> Drawn:
    said = f"{rng.choice([1, 2, 5, 2.5, 7.1])}e-{rng.randint(3, 12)}"
    return float(said), said


def _pair(rng: Random) -> Drawn:
    x = rng.randint(-20, 40)
    y = rng.randint(-20, 40)
    return [x, y], f"({x}, {y})"


_SPECIAL: dict[str, tuple[Json, Callable[[Random], Drawn]]] = {
    "percent": ({"type": "number"}, _percent),
    "money": ({"type": "integer"}, _money),
    "year": ({"type": "integer"}, lambda rng: (year := rng.randint(1850, 2030), str(year))),
    "date": ({"type": "string"}, _date),
    "expr": ({"type": "string"}, _expression),
    "lambda": ({"type": "string"}, _lambda),
    "predicate": ({"type": "string"}, _predicate),
    "sci": ({"type": "number"}, _scientific),
    "pair": ({"type": "array", "items": {"type": "integer"}}, _pair),
    "bool": ({"type": "boolean"}, lambda rng: (rng.random() < 0.7, "")),
}


def _fields(detail: str) -> dict[str, str]:
    return {name: kind.replace("/", ",") for name, _, kind in (each.partition("=") for each in detail.split(","))}


def schema_of(kind: str) -> Json:
    """The JSON Schema for one of the catalogue's kinds of parameter."""
    head, _, detail = kind.partition(":")
    if head in _SPECIAL:
        return dict(_SPECIAL[head][0])
    if head == "list":
        return {"type": "array", "items": schema_of(detail)}
    if head == "object":
        fields = _fields(detail)
        properties = {name: schema_of(each) for name, each in fields.items()}
        return {"type": "object", "properties": properties, "required": list(fields)}
    if head == "enum":
        return {"type": "string", "enum": detail.split(",")}
    return {
        "type": "integer" if head == "int" else "number" if head == "float" or kind.startswith("of:0.") else "string"
    }


def draw(kind: str, rng: Random) -> Drawn:
    """A random value of this kind, and the user's wording of it."""
    head, _, detail = kind.partition(":")
    if head in _SPECIAL:
        return _SPECIAL[head][1](rng)
    if head in ("int", "float"):
        return (_integer if head == "int" else _decimal)(rng, *map(int, detail.split(":")))
    if head == "list":
        return _several(detail, rng)
    if head == "object":
        drawn = {name: draw(each, rng) for name, each in _fields(detail).items()}
        return {name: value for name, (value, _) in drawn.items()}, {name: said for name, (_, said) in drawn.items()}
    if head in ("enum", "of"):
        choice = rng.choice(detail.split(","))
        if head == "enum":  # Users do not keep to an enum's spelling.
            return choice, rng.choice([choice, choice.lower()]).replace("_", " ")
        return (float(choice) if kind.startswith("of:0.") else choice), choice
    text = _TEXTS[head](rng) if head in _TEXTS else _pick(rng, head)
    return text, text


def _several(kind: str, rng: Random) -> Drawn:
    if kind.startswith(("int", "float")):
        numbers = [draw(kind, rng)[0] for _ in range(rng.randint(3, 6))]
        return numbers, rng.choice([str(numbers), str(numbers)[1:-1]])
    drawn = dict(draw(kind, rng) for _ in range(rng.randint(1, 3)))
    *start, last = drawn.values()
    return list(drawn), f"{', '.join(start)} and {last}" if start else last
