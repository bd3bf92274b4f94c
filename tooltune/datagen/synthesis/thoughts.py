"""Thoughts for the `hybrid` target. They are made from the plan, so they give the real reason for each step."""

from random import Random

from tooltune.datagen.synthesis.plan import Exchange, Move
from tooltune.datagen.synthesis.text import spoken


def thought_before_step(exchange: Exchange, number: int, rng: Random) -> str:
    step = exchange.steps[number]
    tools = " and ".join(dict.fromkeys(action.call.name for action in step))
    if number and exchange.steps[number - 1][0].failed:
        return rng.choice(["The error may pass, so I will try once more.", f"That failed. I will call {tools} again."])
    if any(action.call.name in wish.lookups for action in step for wish in exchange.wishes):
        wanted = exchange.wishes[0].tool
        return rng.choice([f"Before {wanted}, I need what {tools} gives.", f"I must look that up first, with {tools}."])
    if number:
        return rng.choice([f"Now I have what {tools} needs.", f"With that result I can call {tools}."])
    if len(step) > 1:
        return rng.choice(
            [f"These do not depend on each other, so I can call {tools} for both.", "I can do both at once."]
        )
    if referred := " and ".join(map(spoken, exchange.wishes[0].referred)):
        return rng.choice(
            [f"I know the {referred} from before, so I can call {tools}.", f"{tools}, with the same {referred}."]
        )
    return rng.choice([f"This is what {tools} is for.", f"I have all that {tools} needs.", f"I will call {tools}."])


def thought_before_answer(exchange: Exchange, rng: Random) -> str:
    if exchange.missing:
        label = exchange.missing.label
        return rng.choice([f"I was not given the {label}, so I must ask.", f"The {label} is missing."])
    if exchange.failure:
        return rng.choice(["The call failed, so I cannot go on.", "That gave an error, which the user should know."])
    if exchange.actions:
        return rng.choice(["That is all that was asked for.", "I can answer from the results."])
    if exchange.move is Move.OFF_TOPIC:
        return rng.choice(["None of my tools can do this.", "No tool fits this request."])
    return rng.choice(["Nothing is asked for, so no tool is needed.", "This needs only a friendly word."])
