"""The calculator recipe through the agent, beside the base model with no tools and with few-shot tool use."""

import argparse
import re
from pathlib import Path
from random import Random

from huggingface_hub import try_to_load_from_cache
from langchain_core.messages import BaseMessage
from langgraph.graph.state import CompiledStateGraph

from benchmarks.common import MODEL, report
from tooltune import ChatTooltune, create_agent
from tooltune.config import ModelConfig, TargetConfig
from tooltune.data_prep.synth.calculator import expression, solve
from tooltune.evaluation.stats import wilson
from tooltune.inference import models
from tooltune.inference.adapters import ModelSpec
from tooltune.inference.batch import Row
from tooltune.inference.decoding import decode
from tooltune.tools.calculator import add, multiply
from tooltune.trace import Json

EXAMPLE = "5 x 8 + 100 + (4 + 2) x 10"


def _scored(expressions: list[str], answers: list[str]) -> Json:
    """An answer is right if the last number in it is."""
    right = 0
    for text, answer in zip(expressions, answers, strict=True):
        numbers = re.findall(r"\d+", answer.replace(",", ""))
        right += numbers[-1:] == [solve(text).turns[-1].content]
    interval = [round(100 * end) for end in wilson(right, len(expressions))]
    return {"correct": right, "total": len(expressions), "interval": interval}


def _shown(message: BaseMessage) -> list[str] | str:
    calls = [f"{call['name']}{tuple(call['args'].values())}" for call in getattr(message, "tool_calls", ())]
    return calls or message.text


def through_agent(agent: CompiledStateGraph, expressions: list[str]) -> Json:
    inputs = [{"messages": [("user", f"What is {text}?")]} for text in [*expressions, EXAMPLE]]
    *states, example = agent.batch(inputs, {"max_concurrency": len(inputs)})
    ends = [state["messages"][-1] for state in states]
    answers = [end.text if end.response_metadata["finish_reason"] == "stop" else "" for end in ends]
    return _scored(expressions, answers) | {"example": [_shown(message) for message in example["messages"]]}


def unseen_expressions(count: int) -> list[str]:
    rng = Random("test")
    distinct: dict[str, None] = {}
    while len(distinct) < count:
        distinct[expression(rng, held_out=True)] = None
    return list(distinct)


def without_tools(expressions: list[str]) -> Json:
    """In the model's own chat template, with room to work the sum out."""
    loaded = models.load(ModelSpec(ModelConfig(MODEL), TargetConfig()))
    chats = [[{"role": "user", "content": f"What is {text}?"}] for text in [*expressions, EXAMPLE]]
    rows = [Row(ids, 128) for ids in loaded.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids]
    for _ in decode(loaded.model, rows, loaded.stops, 64):
        pass
    *answers, shown = (loaded.decode(row.new) for row in rows)
    return _scored(expressions, answers) | {"example": shown}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    expressions = unseen_expressions(arguments.count)
    tools = [add, multiply]
    tuned = ChatTooltune(model=arguments.run, max_new_tokens=96)
    results = {"tuned": through_agent(create_agent(tuned, tools, max_steps=6), expressions)}
    print(results, flush=True)
    results["base_without_tools"] = without_tools(expressions)
    base = ChatTooltune(model=Path(str(try_to_load_from_cache(MODEL, "config.json"))).parent, max_new_tokens=96)
    agent = create_agent(base, tools, examples="synth:calculator:2", shots=2, max_steps=6)
    report(results | {"base_two_shots": through_agent(agent, expressions)}, arguments.output)


if __name__ == "__main__":
    main()
