"""The tools of the calculator recipe: `tooltune chat RUN --tools calculator`."""


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b
