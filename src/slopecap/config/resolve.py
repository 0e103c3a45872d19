"""From flags, a TOML file and a run's stored settings to one checked `Settings`."""

import difflib
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

from slopecap.config.classifier import ClassifierSettings
from slopecap.config.gan import GanSettings
from slopecap.config.settings import Settings
from slopecap.errors import SlopecapError, printable

Given = dict[str, Any]
Kind = TypeVar("Kind", bound=Settings)

SIDES = range(8, 257)
KINDS = {kind.task: kind for kind in (GanSettings, ClassifierSettings)}
_BUDGET = ("steps", "minutes")
# Other numbers only have to be positive.
_RANGES = {
    "seed": (0, 2**63 - 1),
    "evaluate_every": (0, math.inf),
    "cap": (0, math.inf),
    "margin": (0, math.inf),
    "decay_after": (0, math.inf),
    "beta1": (0, 0.9999),
    "beta2": (0, 0.999999),
    "average": (0, 1),
    "width": (4, 1024),
    "latent_size": (1, 4096),
    "scores": (1, 256),
    "batch": (1, 65536),
    "critic_steps": (1, 1000),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise SlopecapError(printable(f"Cannot read {path} as UTF-8 TOML: {reason}.")) from error


def gather(kind: type[Settings], flags: Given, config: Path | None) -> Given:
    """What the user asked for. Flags win over the file, whose keys are the flags' names."""
    from_file = read_toml(config) if config else {}
    if isinstance(from_file.get("run"), dict):  # a run's own config.toml serves as well
        del from_file["run"]
    return overlay(checked(kind, from_file), checked(kind, flags))


def checked(kind: type[Settings], values: Mapping[str, Any]) -> Given:
    given, types = {}, {field.name: field.type for field in fields(kind)}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in types:
            close = difflib.get_close_matches(name.lower(), types, n=1)
            listed = f"`slopecap {kind.command} --help` lists them."
            hint = f"Did you mean {close[0]}?" if close else listed
            raise SlopecapError(f"There is no setting {key!r}. {hint}")
        if name in given:
            raise SlopecapError(f"{name} is set twice. Keep one.")
        if value is not None and name == "size":
            given[name] = format_size(*parse_size(value))
        elif value is not None:
            given[name] = _typed(name, types[name], value)
    if all(name in given for name in _BUDGET):
        raise SlopecapError("Give --steps or --minutes, not both.")
    if given.get("recipe", "default") not in kind.recipes:
        raise SlopecapError(
            f"There is no recipe {given['recipe']!r}. Choose from: {', '.join(kind.recipes)}."
        )
    return given


def parse_size(size: object) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})(?:x([0-9]{1,4}))?", str(size).lower())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if height not in SIDES or width not in SIDES:
        raise SlopecapError(
            f"The size must be a side such as 64, or height by width such as 48x80, from "
            f"{SIDES[0]} to {SIDES[-1]} pixels; got {size!r}. Set it with --size."
        )
    return height, width


def format_size(height: int, width: int) -> str:
    return f"{height}x{width}"


def _typed(name: str, kind: Any, value: Any) -> Any:
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
    if get_origin(kind) is Literal:
        wanted, fits = f"one of {', '.join(get_args(kind))}", value in get_args(kind)
    elif kind in (bool, str):
        wanted, fits = "true or false" if kind is bool else "text", type(value) is kind
    else:
        low, high = _RANGES.get(name, (math.ulp(0), math.inf))
        span = "above 0" if name not in _RANGES else f"from {low} to {high}"
        wanted = f"a {'whole' if kind is int else 'finite'} number {span}"
        fits = type(value) in (int, kind) and low <= value <= high and value < 1e30
        value = kind(value) if fits else value
    if not fits:
        raise SlopecapError(f"{flag(name)} must be {wanted}; got {value!r}.")
    return value


def overlay(base: Given, given: Given) -> Given:
    """A budget of either kind replaces one of the other."""
    replaced = _BUDGET if any(name in given for name in _BUDGET) else ()
    return {name: value for name, value in base.items() if name not in replaced} | given


def for_new_run(kind: type[Kind], given: Given, inherited: Given | None = None) -> Kind:
    recipe = dict(kind.recipes[given.get("recipe", "default")])
    settings = kind(**recipe | (inherited or {}) | given)
    for reason, applies in settings.conflicts().items():
        if applies:
            raise SlopecapError(reason)
    return settings


def for_resumed_run(kind: type[Kind], given: Given, stored: Settings, where: Path) -> Kind:
    """What is not given stays as it was, but for the device, which is chosen afresh."""
    if stored.task != kind.task:
        raise SlopecapError(
            printable(f"{where} holds a run of `slopecap {stored.command}`.")
            + " Choose another --out."
        )
    if given.get("precision") == "auto":
        given = given | {"precision": stored.precision}
    settings = kind(**overlay(asdict(stored) | {"device": "auto"}, given))
    refuse_differences(settings, stored, where)
    return settings


def refuse_differences(settings: Settings, stored: Settings, where: Path) -> None:
    may_change = {field.name for field in fields(stored.groups[1])}
    differences = [
        f"{flag(name)} is {was} there, not {getattr(settings, name, None)}"
        for name, was in asdict(stored).items()
        if name not in may_change and was != getattr(settings, name, None)
    ]
    if differences:
        raise SlopecapError(
            printable(f"{where} holds a run with other settings: {'; '.join(differences)}.")
            + "\nRepeat its settings to resume it, or choose another --out."
        )
