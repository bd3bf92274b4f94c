"""The instructions that public sets put around their tool lists. Each format brings its own, so these are cut.

Whatever else a system prompt says, such as the date, stays.
"""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


TOOLBENCH = _any_of(
    r"You are AutoGPT, you can use many tools[^.\n]*\.?",
    r"You are AutoGPT\b\.?",
    r"First I will give you the task description.*",
    r"At each step, you need to give your thought.*(?:\s*Thought:\s*Action:?\s*Action Input:)?",
    r"After the call, you will get the call result.*",
    r"Then you will analyze your status now.*",
    r"After many \(Thought-call\) pairs.*",
    r"Remember:\s*\d\.the state change is irreversible.*",
    r"\d\.(?:All the thought is short|You can do more then one trys|ALWAYS call \"Finish\"|Do not use origin tool).*",
    r"Let's Begin!",
    r"Task description: You should use functions to help handle.*",
    # The overview of the APIs, from which the tools take what they need.
    r"You have access of the following tools:(?s:.*)",
    # What `synth` writes in this format.
    r"Use the functions to do the task\.",
)
TOOLACE = _any_of(
    r"You are an expert in composing functions\.",
    r"You are given a question and a set of possible functions\.",
    r"Based on the question, you will need to make one or more function/tool calls to achieve the purpose\.",
    r"If none of the functions? can be used, point it out\.",
    r"If the given question lacks the parameters required by the function,\s*also point it out\.",
    r"You should only return the function calls? in tools call sections\.",
    r"Should you decide to return the function call\(s\)[.,]?",
    r"Put it in the format of \[func1\(.*\)\]",
    r"NO other text MUST be included\.",
)
HERMES = _any_of(
    r"You are a function calling AI model\.",
    r"# Tools\b",
    r"You may call one or more functions to assist with the user query\.",
    r"(?:If available tools are not relevant in assisting with user query, just respond)[^.]*\.",
    r"Don't make assumptions about what values to plug into functions\.",
    r"Here are the available tools:",
    r"Use the following pydantic model json schema for each tool call you will make:\s*\{.*?\}(?=\s*(?:For each|\n|$))",
    r"<tool_call>(?:\s|\\n)*\{(?s:.*?)</tool_call>",
    # A sentence that explains the tags.
    r"(?<![^.\n:])[^.\n]{0,200}?<(?P<tag>tools|tool_call|tool_response)>\s*</(?P=tag)>[^.:\n]*[.:]?",
)
GLAIVE = _any_of(
    r"^\s*SYSTEM:",
    r"You are a helpful assistant with access to the following functions\.",
    r"Use them if required\s*-?",
    r"You are a helpful assistant, with no access to external functions\.",
)


def without(boilerplate: re.Pattern[str], repairs: set[str], *texts: str) -> str:
    """What the texts say besides the boilerplate."""
    repairs.add("boilerplate_removed")
    lines = [line.strip() for text in texts for line in boilerplate.sub("", text).splitlines()]
    return "\n".join(line for line in lines if re.search(r"\w", line.replace("\\n", "")))
