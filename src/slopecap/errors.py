"""The one exception for mistakes that a user can mend."""


class SlopecapError(ValueError):
    """A line or two naming the cause and the remedy; the command line shows no traceback."""


def printable(text: object) -> str:
    """A user's text with its control characters spelled out, so that a terminal only shows it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def first_line(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}")
