"""The entries of a comparison: a recipe's name, perhaps with options of its own."""

import contextlib
import re
import tomllib
from collections.abc import Sequence
from typing import Any, NamedTuple

from slopecap.config import resolve
from slopecap.config.settings import Settings
from slopecap.errors import SlopecapError

_THE_SAME_FOR_ALL = ("steps", "minutes", "seed", "size", "recipe", "extractor")


class Variant(NamedTuple):
    name: str
    folder: str
    given: resolve.Given


def variants(kind: type[Settings], entries: Sequence[str], shared: resolve.Given) -> list[Variant]:
    """Each entry is NAME or NAME:option=value,option=value. All are checked before any trains."""
    if not entries:
        raise SlopecapError(f"--recipes names none. Choose from: {', '.join(kind.recipes)}.")
    found = [_variant(kind, entry, shared) for entry in entries]
    if len({variant.folder.lower() for variant in found}) < len(found):
        raise SlopecapError("--recipes names an entry twice. Keep one of each.")
    return found


def _variant(kind: type[Settings], entry: str, shared: resolve.Given) -> Variant:
    name, _, options = entry.partition(":")
    pairs = [option.partition("=") for option in options.split(",") if option]
    if not all(equals for _, equals, _ in pairs):
        raise SlopecapError(f"Write {entry!r} as NAME:option=value, such as default:scores=4.")
    own = resolve.checked(kind, {key.strip(): _value(value) for key, _, value in pairs})
    if unequal := [key for key in own if key in _THE_SAME_FOR_ALL]:
        raise SlopecapError(
            f"{unequal[0]} is the same for every entry, so {entry!r} cannot set it."
        )
    given = shared | resolve.checked(kind, {"recipe": name}) | own
    resolve.for_new_run(kind, given)
    return Variant(entry, re.sub(r"[^\w.=,+-]", "_", entry)[:200], given)


def _value(text: str) -> Any:
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    return text.strip()
