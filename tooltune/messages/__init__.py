"""Reads and writes turns, tools and calls as the vendors' APIs spell them. What cannot be read whole is refused."""

from tooltune.messages.faults import BadRecord
from tooltune.messages.literals import check_value
from tooltune.messages.requests import chat_turns, request_tools, responses_turns
from tooltune.messages.writing import to_api_messages

__all__ = ["BadRecord", "chat_turns", "check_value", "request_tools", "responses_turns", "to_api_messages"]
