"""How long a short request to `serve` takes alone, and while a reply of 1,000 tokens is being written."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from threading import Event, Thread

from openai import OpenAI

from benchmarks.common import MODEL, report
from tooltune.data_prep.synth.calculator import TOOLS

_LONG_TOKENS = 1000
_SHORT_TOKENS = 24
_ALONE_REPEATS = 5
_QUESTION = [{"role": "user", "content": "What is 12 + 30?"}]
# A list that cannot end within the limit, so that any model writes the whole 1,000 tokens.
_ENDLESS = {"type": "array", "items": {"type": "boolean"}, "minItems": 900}


def short_request(client: OpenAI) -> float:
    tools = [tool.to_json() for tool in TOOLS]
    started = time.perf_counter()
    client.chat.completions.create(model="", messages=_QUESTION, tools=tools, max_tokens=_SHORT_TOKENS)
    return time.perf_counter() - started


def long_request(client: OpenAI, writing: Event, tokens: list[int]) -> None:
    chunks = client.chat.completions.create(
        model="",
        messages=_QUESTION,
        max_tokens=_LONG_TOKENS,
        response_format={"type": "json_schema", "json_schema": {"name": "flags", "schema": _ENDLESS}},
        stream=True,
        stream_options={"include_usage": True},
    )
    for chunk in chunks:
        if chunk.usage:
            tokens.append(chunk.usage.completion_tokens)
        elif chunk.choices[0].delta.content:
            writing.set()


def measure(client: OpenAI) -> dict[str, object]:
    short_request(client)
    alone = median(short_request(client) for _ in range(_ALONE_REPEATS))
    writing = Event()
    tokens: list[int] = []
    long = Thread(target=long_request, args=(client, writing, tokens))
    started = time.perf_counter()
    long.start()
    assert writing.wait(60)
    behind = []
    while long.is_alive():  # All along the long reply, since its cache grows.
        behind.append(short_request(client))
        long.join(4 * alone)
    return {
        "long_reply": {"tokens": tokens[0], "seconds": round(time.perf_counter() - started, 1)},
        "seconds_alone": round(alone, 2),
        "seconds_behind": [round(seconds, 2) for seconds in behind],
        "median_ratio": round(median(behind) / alone, 2),
        "worst_ratio": round(max(behind) / alone, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", default=MODEL, help="a run folder, an adapter or a model")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "tooltune", "serve", arguments.run, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            report(measure(OpenAI(base_url=url, api_key="none")), arguments.output)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
