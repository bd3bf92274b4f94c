"""A tiny shop with a state, as tasks, as a Python file of tools and as an MCP server."""

import json
import sys
from contextlib import nullcontext

from tests import tiny
from tests.tiny import calls, user
from tooltune.trace import Call, Reply, Turn

TOOLS_FILE = '''
import os
import subprocess
import sys
import time
from pathlib import Path

READ_ONLY = ["stock"]
orders = []


def _note(pid):
    with Path(__file__).with_name("pids").open("a") as file:
        print(pid, file=file)


def stock(item: str) -> dict:
    """Count an item."""
    _note(os.getpid())
    if item == "hang":
        _note(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid)
        time.sleep(60)
    if item == "die":
        os._exit(1)
    if item == "bad":
        raise ValueError("no such item")
    return {"left": 3}


def order(item: str, count: int = 1) -> dict:
    """Order an item."""
    _note(os.getpid())
    orders.append(item)
    return {"order_id": 100 + len(orders)}


def pay(order_id: int) -> dict:
    """Pay for an order."""
    return {"paid": order_id - 100 in range(1, len(orders) + 1)}
'''
SERVER_FILE = """
import sys

import shop_tools
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("shop")
server.tool(annotations=ToolAnnotations(read_only_hint=True))(shop_tools.stock)
server.tool()(shop_tools.order)
server.tool()(shop_tools.pay)

if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
"""

TOOLS = [
    tiny.tool("stock", item="string"),
    tiny.tool("order", ["item"], item="string", count={"type": "integer", "default": 1}),
    tiny.tool("pay", order_id="integer"),
]
BUY = tiny.trace(
    TOOLS,
    user("Buy tea."),
    calls(("order", {"item": "tea"})),
    Turn("tool", '{"order_id": 7}'),
    calls(("pay", {"order_id": 7})),
    Turn("tool", '{"paid": true}'),
    Turn("assistant", "Bought."),
    user("How much is left?"),
    calls(("stock", {"item": "tea"})),
    Turn("tool", '{"left": 3}'),
    Turn("assistant", "Three."),
    name="buy",
)


def asking_for(item):
    turns = user(f"Count {item}."), calls(("stock", {"item": item})), Turn("tool", "3"), Turn("assistant", "Three.")
    return tiny.trace(TOOLS, *turns, name=item)


def write_files(folder):
    (folder / "shop_tools.py").write_text(TOOLS_FILE)
    (folder / "shop_server.py").write_text(SERVER_FILE)
    entry = {"command": sys.executable, "args": [str(folder / "shop_server.py")]}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"shop": entry}}))
    return folder


def call(name, **arguments):
    return Reply("call", (Call(name, arguments),))


def say(words):
    return Reply(words, (), words)


def right_reply(last_words, last_call=None):
    """What a good model does after this message. `last_call` is the tool whose result it is."""
    if last_call == "order" and "order_id" in last_words:
        return call("pay", order_id=json.loads(last_words)["order_id"])
    if last_call:
        return say("Done.")
    if last_words == "Buy tea.":
        return call("order", item="tea")
    return call("stock", item=last_words.split()[-1][:-1] if last_words.startswith("Count") else "tea")


class Scripted:
    """Gives these replies in turn, and then the last one again and again."""

    collective = False

    def __init__(self, *replies):
        self.script = replies
        self.requests = []

    def open(self):
        return nullcontext(self)

    def replies(self, requests):
        self.requests += requests
        for index, request in enumerate(requests):
            step = sum(turn.role == "assistant" for turn in request.turns)
            yield index, self.script[min(step, len(self.script) - 1)]
