"""The one exception for mistakes that a user can mend, and a user's text made safe to show."""

from collections.abc import Iterable, Sequence


class SlopecapError(ValueError):
    """A line or two naming the cause and the remedy; the command line shows no traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has no class for it on a CPU or under MPS."""
    signs = "can't allocate memory", "out of memory", "bad_alloc"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def check_choice(option: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise SlopecapError(f"There is no {option} {value!r}. Choose from: {', '.join(choices)}.")


def printable(text: object) -> str:
    """A user's text with its control characters spelled out, so that a terminal only shows it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def first_line(error: BaseException) -> str:
    return printable(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of a user's text as the columns of a table."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def listing(names: Iterable[str], most: int = 8) -> str:
    shown = [printable(name or "the model") for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def missing_extra(user: str, extra: str) -> str:
    """pip takes the extra from the installed slopecap, wherever that came from."""
    return f'{user} needs the {extra} extra: pip install "slopecap[{extra}]"'
