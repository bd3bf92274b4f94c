"""A scripted teacher behind an endpoint, and tools for it to write about."""

import json
import re
from contextlib import contextmanager
from random import Random

from tests.standins import chat_endpoint, completion
from tooltune.datagen.synthesis.prompts import PROMPTS

TOOLS_FILE = '''
from pathlib import Path
from typing import Literal

READ_ONLY = ["find_gardener", "list_plots", "forecast"]
_GARDENERS = {"ada@example.org": "G-17", "bo@example.org": "G-58", "cy@example.org": "G-93"}


def _note(name):
    with Path(__file__).with_name("ran").open("a") as file:
        print(name, file=file)


def find_gardener(email: str) -> dict:
    """Find a gardener by email."""
    _note("find_gardener")
    return {"gardener_id": _GARDENERS[email]} if email in _GARDENERS else {"error": "no such gardener"}


def list_plots(gardener_id: str) -> dict:
    """List the plots of a gardener."""
    _note("list_plots")
    return {"plots": [f"P{gardener_id[2:]}"]} if gardener_id in _GARDENERS.values() else {"error": "unknown gardener"}


def forecast(day: Literal["friday", "saturday", "sunday"]) -> dict:
    """Get the weather forecast."""
    _note("forecast")
    return {"sky": "clear" if day == "friday" else "rainy"}


def order_seeds(plant: str, size: Literal["s", "m", "xl"] = "m", express: bool = False) -> dict:
    """Order seeds. xl is huge."""
    _note("order_seeds")
    return {"order_id": 500 + len(plant)}


def cancel_order(order_id: int, reason: str | None = None) -> dict:
    """Cancel an order."""
    _note("cancel_order")
    return {"ok": True}
'''
VALUES = {
    "email": ["ada@example.org", "bo@example.org", "cy@example.org", "dee@example.org", "eve@example.org"],
    "gardener_id": ["1", "2", "3", "4"],
    "plant": ["sweet pea", "kale", "runner bean", "leek", "wild garlic", "okra"],
    "order_id": [101, 202, 303, 404],
    "reason": ["wrong variety", "moved away", "bought elsewhere", "frost came"],
}
_OPENERS = ["", "Please", "Can you", "I need you to", "Hey, quickly", "Would you", "Go ahead and", "Kindly", "Just"]
_CLOSERS = ["", "for me", "thanks", "right now", "if possible", "today please", "when you can"]


class Teacher:
    """Does as each brief says. `alter(job, text)` may spoil a reply, and `judges` is whether it can judge."""

    def __init__(self, alter=lambda job, text: text, judges=False):
        self.alter = alter
        self.judges = judges
        self.bodies = []

    @contextmanager
    def serving(self):
        with chat_endpoint(self.answer) as url:
            yield ["--teacher", "scripted", "--endpoint", f"{url}/v1"]

    def answer(self, body, headers):
        self.bodies.append(body)
        system = body["messages"][0]["content"]
        job = next(name for name, prompt in PROMPTS.items() if system.startswith(prompt.get("system", "\0")))
        reply = self.alter(job, self.reply(job, body["messages"][-1]["content"], system, Random(body.get("seed"))))
        status, answer = completion(reply if isinstance(reply, str) else json.dumps(reply))
        return status, answer | {"usage": {"prompt_tokens": 100, "completion_tokens": 10}}

    def reply(self, job, brief, system, rng):
        if job in ("request", "follow_up", "off_topic", "supply", "correct", "chat"):
            return f"{rng.choice(_OPENERS)} {_as_message(brief, job)} {rng.choice(_CLOSERS)}".strip()
        if job == "answer":
            results = " ".join(re.findall(r"Result: (.*)", brief))
            deeds = " and ".join(re.findall(r"Done: ([^(]*) \(", brief))
            return f"{deeds}: that gave " + " and ".join(re.findall(r'[:\[] ?"?([\w-]+)', results)) + "."
        if job == "question":
            return f"What is the {re.search(r'Missing: ([a-z ]+)', brief)[1].strip()}?"
        if job == "values":
            return {"value": VALUES.get(re.search(r"examples of the ([a-z ]+)", brief)[1].replace(" ", "_"), [])}
        if job == "result":
            return {"value": {"order_id": rng.randrange(700, 799)} if "order_seeds" in brief else {"ok": True}}
        if job == "judge":
            return {"value": dict(PROMPTS["judge"]["trials"]).get(brief, True) if self.judges else True}
        if job == "near_misses":
            return {
                "value": [
                    f"Hire a {what}" for what in ["van", "mower", "goat", "tiller", "crane", "barrow", "ladder", "tent"]
                ]
            }
        fixed = {"failure": "I could not do that.", "refusal": "I can't do that.", "chat_reply": "Sure, hello!"}
        return fixed.get(job, {"value": "none"})


def _as_message(brief, job):
    if job == "chat":
        return "thanks" if "hank" in brief else "hello"
    brief = re.sub(r"\n\(Do not give.*", "", brief)
    brief = re.sub(r"\nfor: .*", " for that one", brief)
    brief = re.sub(r"\n([a-z ]+): yes", r" \1", brief)
    return re.sub(r"(^|\n)[a-z ]+: ", " ", brief.replace("\nThen ask to: ", " and ").replace("Ask to: ", ""))
