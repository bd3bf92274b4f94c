"""To be removed once the server reads through `tooltune.messages`."""

from tooltune.messages.literals import check_value

__all__ = ["check_value"]
