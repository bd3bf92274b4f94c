"""The Agent Trajectory Interchange Format, which Harbor's agents write."""

from typing import Any

from tooltune.messages.faults import BadRecord
from tooltune.messages.keys import refuse_unknown
from tooltune.trace import Json

_KNOWN = {
    *("step_id", "timestamp", "source", "model_name", "message", "reasoning_content", "reasoning_effort"),
    *("tool_calls", "observation", "metrics", "extra", "is_copied_context", "llm_call_count"),
}


def is_entry(row: Json) -> bool:
    return False


def matches(log: Any) -> bool:
    return "schema_version" in log and str(log["schema_version"]).startswith("ATIF")


def conversations(log: Json, repairs: set[str]) -> list[Json]:
    """The trajectory, begun anew where its context was replaced, and those of its subagents."""
    parts: list[list[Json]] = [[]]
    has_context = True
    for step in log["steps"]:
        refuse_unknown(step, _KNOWN, "a step")
        results = (step.get("observation") or {}).get("results") or []
        if step["source"] == "agent":
            parts[-1] += _agent_step(step, results, has_context, repairs)
        elif ((step.get("extra") or {}).get("context_management") or {}).get("boundary") == "replace":
            parts.append([message for message in parts[0][:1] if message["role"] == "system"] + _shown(results))
            has_context = True
        else:
            # Before ATIF 1.7, a handoff to a summary shows only so. What the model saw afterwards is in other files.
            has_context &= not any(result.get("subagent_trajectory_ref") for result in results)
            parts[-1] += [{"role": step["source"], "content": step.get("message")}, *_shown(results)]
    said = [step for step in log["steps"] if step["source"] == "agent" and not step.get("is_copied_context")]
    if said and all(step.get("observation") and not step.get("tool_calls") for step in said):
        raise BadRecord("call_as_text", "the agent acts by its words, and no step has tool_calls")
    tools = (log.get("agent") or {}).get("tool_definitions")
    own = [{"tools": tools, "messages": messages} for messages in parts]
    return own + [row for inner in log.get("subagent_trajectories") or () for row in conversations(inner, repairs)]


def _shown(results: list[Json]) -> list[Json]:
    """What the model was shown without having called for it."""
    return [{"role": "user", "content": result["content"]} for result in results if result.get("content")]


def _agent_step(step: Json, results: list[Json], has_context: bool, repairs: set[str]) -> list[Json]:
    calls = [
        {"id": call.get("tool_call_id"), "name": call["function_name"], "arguments": call.get("arguments")}
        for call in step.get("tool_calls") or ()
    ]
    # Words that the environment answers were an action in the agent's own notation, and no answer to the user.
    is_the_models = not step.get("is_copied_context") and step.get("llm_call_count") != 0
    is_learned = has_context and is_the_models and bool(calls or not results)
    if not is_learned:
        repairs.add("step_not_trained")
    said = {"content": step.get("message"), "reasoning_content": step.get("reasoning_content"), "tool_calls": calls}
    message = {"role": "assistant", **said, "weight": int(is_learned)}
    if not calls:
        return [message, *_shown(results)]
    if len(results) == 1 < len(calls) and not results[0].get("source_call_id"):  # A terminal, after all the commands.
        repairs.add("result_given_to_last_call")
        results = [{}] * (len(calls) - 1) + results
    answers = ({"tool_call_id": each.get("source_call_id"), "content": each.get("content")} for each in results)
    return [message, *({"role": "tool", **answer} for answer in answers)]
