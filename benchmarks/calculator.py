"""The calculator recipe through the agent, beside the base model with no tools and with few-shot tool use."""

import argparse
import re
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.common import MODEL, report
from tooltune import ChatTooltune, create_agent
from tooltune.config import ModelConfig, TargetConfig
from tooltune.data_prep.synth.calculator import expression, solve
from tooltune.generation import models
from tooltune.generation.adapters import ModelSpec
from tooltune.generation.batch import Row
from tooltune.generation.decoding import decode
from tooltune.scoring.stats import wilson
from tooltune.tools.calculator import add, multiply

EXAMPLE = "5 x 8 + 100 + (4 + 2) x 10"


def _scored(expressions: list[str], answers: list[str]) -> dict[str, Any]:
    """An answer is right if the last number in it is."""
    last = [re.findall(r"\d+", answer.replace(",", ""))[-1:] for answer in answers]
    right = sum(found == [solve(text).turns[-1].content] for text, found in zip(expressions, last, strict=True))
    return {
        "correct": right,
        "total": len(expressions),
        "interval": [round(100 * end) for end in wilson(right, len(expressions))],
    }


def through_agent(agent: Any, expressions: list[str]) -> dict[str, Any]:
    inputs = [{"messages": [("user", f"What is {text}?")]} for text in [*expressions, EXAMPLE]]
    *states, shown = agent.batch(inputs, {"max_concurrency": len(inputs)})
    ends = [state["messages"][-1] for state in states]
    answers = [end.text if end.response_metadata["finish_reason"] == "stop" else "" for end in ends]
    steps = [
        [f"{call['name']}{tuple(call['args'].values())}" for call in getattr(each, "tool_calls", ())] or each.text
        for each in shown["messages"]
    ]
    return _scored(expressions, answers) | {"example": steps}


def without_tools(expressions: list[str]) -> dict[str, Any]:
    """In the model's own chat template, with room to work the sum out."""
    loaded = models.load(ModelSpec(ModelConfig(MODEL), TargetConfig()))
    chats = [[{"role": "user", "content": f"What is {text}?"}] for text in [*expressions, EXAMPLE]]
    rows = [Row(ids, 128) for ids in loaded.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids]
    for _ in decode(loaded.model, rows, loaded.stops, 64):
        pass
    *answers, shown = (loaded.decode(row.new) for row in rows)
    return _scored(expressions, answers) | {"example": shown}


def main() -> None:
    from huggingface_hub import try_to_load_from_cache

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    rng, unseen = Random("test"), dict[str, None]()
    while len(unseen) < arguments.count:
        unseen[expression(rng, held_out=True)] = None
    expressions, tools = list(unseen), [add, multiply]
    tuned = ChatTooltune(model=arguments.run, max_new_tokens=96)
    results = {"tuned": through_agent(create_agent(tuned, tools, max_steps=6), expressions)}
    print(results, flush=True)
    results["base_without_tools"] = without_tools(expressions)
    base = ChatTooltune(model=Path(str(try_to_load_from_cache(MODEL, "config.json"))).parent, max_new_tokens=96)
    agent = create_agent(base, tools, examples="synth:calculator:2", shots=2, max_steps=6)
    report(results | {"base_two_shots": through_agent(agent, expressions)}, arguments.output)


if __name__ == "__main__":
    main()
