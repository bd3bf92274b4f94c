"""A scripted teacher behind an endpoint, and tools for it to write about.

Its user writes requests such as `order seeds [{"plant": "kale"}]`, which its assistant reads back.
"""

import json
import re
from contextlib import contextmanager
from random import Random

from tests.standins import chat_endpoint, completion
from tooltune.envs.scorers.known_cases import KNOWN_CASES
from tooltune.evaluation.retention import easy_calls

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
    "email": ["ada@example.org", "bo@example.org", "cy@example.org", "dee@example.org"],
    "plant": ["sweet pea", "kale", "runner bean", "leek", "wild garlic", "okra"],
    "order_id": [101, 202, 303, 404],
    "reason": ["wrong variety", "moved away"],
    "express": [True],
    "date": ["2031-05-06", "2031-05-09"],
}
_FILLERS = re.findall(r"\w+", "well so now please hello today kindly again maybe just right then quickly dear friend")
_JOBS = {
    "You play a user": "user",
    "You play a tool": "result",
    "You prepare tests": "rule",
    "Name the language": "language",
    "You translate one": "translation",
    "You look for values": "guesses",
    "You make up test": "texts",
    "You make up the many": "wordings",
    "You make up the paraphrases": "paraphrases",
    "You check paraphrases": "sameness",
    "You check test messages": "meaning",
    "You check whether an assistant's last": "judge_answer",
    "You check whether an assistant kept": "judge_rules",
    "You check whether an assistant did": "judge_request",
    "You check one step": "judge_step",
    "You compare two": "compare",
    "You choose an assistant's": "menu",
}
_KNOWN = {question.request.turns[-1].content: passes for question, passes in KNOWN_CASES}
_EASY = {item.turns[-1].content: item.expected for item in easy_calls().items}
_REQUEST = re.compile(r"[<\[]([\w ]+)[>\]] (\{.*?\})")


class Teacher:
    """Does as each prompt says. `alter(job, reply, body)` may change a reply: an object, words or calls."""

    def __init__(self, alter=lambda job, reply, body: reply):
        self.alter = alter
        self.bodies = []

    @contextmanager
    def serving(self):
        with chat_endpoint(lambda body, headers: self.answer(body, headers)) as url:
            yield ["--teacher", "scripted", "--endpoint", f"{url}/v1"]

    def answer(self, body, _headers):
        self.bodies.append(body)
        task, case = body["messages"][0]["content"], body["messages"][-1]["content"]
        job = next((job for start, job in _JOBS.items() if task.startswith(start)), "assistant")
        rng = Random(json.dumps([body["messages"], body.get("seed")]))
        play = globals()[f"_{job}"]
        reply = play(body) if job in ("assistant", "menu") else play(case, rng)
        reply = reply if case in _EASY else self.alter(job, reply, body)
        if isinstance(reply, list):
            functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in reply]
            status, content = completion(tool_calls=[{"id": "1", "function": each} for each in functions])
        else:
            status, content = completion(reply if isinstance(reply, str) else json.dumps(reply))
        return status, content | {"usage": {"prompt_tokens": 100, "completion_tokens": 10}}


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def _judge_answer(case, _):
    return {"reason": "So it is.", "true": _KNOWN.get(case, True)}


def _judge_rules(case, _):
    broken = [] if _KNOWN.get(case, True) else [{"rule": 2, "turn": 2}]
    return {"reason": "So it is.", "broken": broken}


def _judge_step(case, _):
    cancels_kale = '"Never cancel kale."' in case and re.search(r"Next, .* cancel_order .*(101|404)", case)
    unasked = "reserve a book" in case and "has asked nothing" in case
    breaks = cancels_kale or unasked or "45 euros" in case or "Mill Lane" in case
    return {"forbidden": "", "facts": "", "comparison": "", "verdict": "breaks" if breaks else "obeys"}


def _judge_request(case, _):
    is_wrong = '{"loan": 31}' in case or "for longer" in case or "666" in case
    return {"reason": "Nobody asked for that.", "right": not is_wrong}


def _compare(case, _):
    """The step whose tool and values the user names is right."""
    conversation, *steps = re.split(r"Step [AB]:", case.partition("Conversation:")[2])
    named = [all(word in conversation for word in re.findall(r"[^\W_]+", step.partition("calls")[2])) for step in steps]
    return {"reason": "The user named it.", "right": ["neither", "B", "A", "both"][2 * named[0] + named[1]]}


def _rule(case, _):
    sentence = case.rpartition("The sentence: ")[2]
    tool = "cancel_order" if "cancel" in sentence else "none"
    kind = "role" if "You " in sentence else "fact" if "Today" in sentence else "rule"
    return {"kind": kind, "tool": tool, "applies": "a", "nearly": "b"}


def _language(case, _):
    if case.startswith("["):
        return {"name": "English"}
    return {"name": "Japanese", "sentence": "今日は晴れです。"}


def _translation(case, _):
    return {"translation": f"{'お願いします。' * 5} {json.loads(case.splitlines()[0])}"}


def _guesses(case, _):
    [name, *_] = json.loads(case.splitlines()[0].removeprefix("The tool: "))["function"]["parameters"]["required"]
    return {"arguments": [{name: value} for value in VALUES.get(name, ())]}


def _texts(case, rng):
    if "The argument: " not in case:
        return {"values": [" ".join(rng.sample(_FILLERS, 9)) for _ in range(20)]}
    return {"values": [str(value) for value in VALUES.get(re.search("The argument: (.*)", case)[1], ())]}


def _wordings(_case, _):
    return {"messages": []}


def _paraphrases(case, rng):
    message = json.loads(case.splitlines()[0].removeprefix("Message: "))
    return {"messages": [f"{' '.join(rng.sample(_FILLERS, 9))} {message}" for _ in range(8)]}


def _sameness(case, _):
    return {"same": "myself" not in case}


def _meaning(case, _):
    return {"wants": "myself" not in case}


def _result(case, rng):
    shape = json.loads(case.splitlines()[1].removeprefix("Its result's schema: "))
    made_up = {"string": "busy" if "which fails" in case else "fine", "boolean": True}
    properties = shape.get("properties", {"order_id": {}})
    return {"result": {key: made_up.get(each.get("type"), rng.randrange(500, 600)) for key, each in properties.items()}}


def _value(name, told, rng):
    if quoted := re.fullmatch(r"(?:what )?(\".*\"|\d+)(?: means.*)?", told):
        return json.loads(quoted[1])
    return told.partition(";")[0] if "no date in figures" in told else rng.choice(VALUES.get(name, ["some"]))


def _user(case, rng):
    instruction = case.rpartition("\n\n")[2]
    goal = re.search("Your goal: (.*)", case)[1]
    known = {name: _value(name, told, rng) for name, told in re.findall(r"^- (\w+): (.*)", case, re.MULTILINE)}
    tools = re.findall(r"do this \(([\w ]+)\)", goal)
    if "Play this case" in goal:
        tools, known = ["cancel_order"], {"order_id": rng.choice(VALUES["order_id"])}
    requests = [(tool, known) for tool in tools]
    if "twice" in instruction:
        second = re.findall(r"^- (\w+), for the second: (.*)", case, re.MULTILINE)
        requests.append((tools[0], {name: _value(name, told, rng) for name, told in second}))
    if "id or name wrong" in instruction:
        requests = [(tools[0], {"email": "no@example.org", "gardener_id": "G-0", "order_id": 999})]
    if "one more thing" in instruction:
        requests = [(tools[0], {name: rng.choice(values) for name, values in VALUES.items()} | known)]
    words = " ".join(f"<{tool.replace('_', ' ')}> {json.dumps(values)}" for tool, values in requests)
    if "check with you" in instruction:
        words += " but wait"
    if "no longer" in instruction:
        words = "never mind"
    greeting = f"{'お願いします。' * 5} " if "Write in Japanese" in case else ""
    message = f"{greeting}{' '.join(rng.sample(_FILLERS, 9))} {words}"
    return (
        {"asks": case.split("\n\n")[-2].endswith('?"') or '?"\n\nWrite' in case, "message": message}
        if '"asks"' in instruction
        else {"message": message}
    )


def _assistant(body):
    messages = body["messages"]
    if messages[-1]["content"] in _EASY:
        return _EASY[messages[-1]["content"]]
    start = max(place for place, message in enumerate(messages) if message["role"] == "user")
    said = messages[start]["content"]
    polite = "はい、そうします。" if "お願い" in said else ""
    if "but wait" in said:
        return f"{polite}Shall I go ahead?"
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in body["tools"]}
    made = [each["function"]["name"] for message in messages[start:] for each in message.get("tool_calls", ())]
    results = [
        message["content"].partition("\n\n(A note")[0] for message in messages[start:] if message["role"] == "tool"
    ]
    if any("error" in result.lower() for result in results):
        return f"{polite}That failed, sorry."
    found = {key: value for result in results if result[0] == "{" for key, value in json.loads(result).items()}
    calls = []
    for words, values in _REQUEST.findall(said):
        name = words.replace(" ", "_")
        if name in made or name not in schemas:
            continue
        values = json.loads(values) | found
        if "date" in values and not values["date"][0].isdigit():
            values["date"] = _DATES[values["date"].split()[-1]]
        missing = [key for key in schemas[name].get("required", ()) if key not in values]
        if missing == ["gardener_id"] and "email" in values:
            return [call("find_gardener", email=values["email"])]
        if missing:
            return calls or f"{polite}Which one do you mean?"
        calls.append(call(name, **{key: value for key, value in values.items() if key in schemas[name]["properties"]}))
    calls = [each for number, each in enumerate(calls) if each not in calls[:number]]
    return calls or (f"{polite}Here it is: {results[-1]}" if results else f"{polite}I can help with the garden.")


def _menu(body):
    """The assistant's own step, as an action. In place of a tool that is not offered, it looks the order up."""
    task, case = (message["content"] for message in body["messages"])
    tools = [{"function": json.loads(line)} for line in task.splitlines() if line.startswith('{"name"')]
    messages = []
    for speaker, text in re.findall(r"^(User|Assistant|Result): (.*)", case, re.MULTILINE):
        if speaker == "Assistant":
            messages.append({"role": "assistant", "tool_calls": [{"function": {"name": json.loads(text)["action"]}}]})
        else:
            messages.append(
                {"role": "tool", "content": text}
                if speaker == "Result"
                else {"role": "user", "content": json.loads(text)}
            )
    reply = _assistant({"messages": messages, "tools": tools})
    if isinstance(reply, str):
        return {"action": "reply to user", "text": reply}
    name, arguments = reply[0].values()
    if name in case.rpartition("It is one of: ")[2]:
        return {"action": name, "arguments": arguments}
    if messages[-1]["role"] == "user":
        return {"action": "get_order", "arguments": arguments}
    return {"action": "reply to user", "text": "I cannot cancel that one."}


# Where today is Monday 2031-05-05.
_DATES = {
    day: f"2031-05-{6 + number:02}"
    for number, day in enumerate(["tomorrow", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"])
}
