"""Settings as command-line options."""

from collections.abc import Iterable
from dataclasses import asdict, field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Optional

from cyclopts import Group, Parameter

from slopecap.config.resolve import Given, flag, gather
from slopecap.config.settings import Settings

_TITLES = (
    "The run",
    "Budget, device and records (these may change on resume)",
    "Recipe options (these override the recipe)",
)
_HEADING = "Parameters\n    ----------\n"
_NEGATABLE = ("augment", "reuse_fakes")


def flag_groups(kind: type[Settings], without: Iterable[str] = ()) -> list[Any]:
    """The same fields, None unless given, so that a recipe or a stored run can supply the rest."""
    groups = []
    for settings, title in zip(kind.groups, _TITLES, strict=True):
        flags = []
        for original in (f for f in fields(settings) if f.name not in without):
            name = original.name
            values = Literal[tuple(kind.recipes)] if name == "recipe" else original.type
            switch = Parameter(negative=flag(f"no_{name}") if name in _NEGATABLE else ())
            flags.append((name, Annotated[Optional[values], switch], field(default=None)))  # noqa: UP045
        described = [(base.__doc__ or "").partition(_HEADING)[2] for base in settings.__mro__]
        doc = f"{title}\n\n    {_HEADING}" + "\n".join(part.rstrip() for part in described if part)
        optional = make_dataclass(settings.__name__, flags, namespace={"__doc__": doc})
        optional.__module__ = __name__  # or cyclopts takes it for a built-in type
        group = Group.create_ordered(title)
        groups.append(Annotated[optional | None, Parameter(name="*", group=group)])
    return groups


def given_by(kind: type[Settings], config: Path | None, *groups: Any) -> Given:
    return gather(
        kind, {k: v for flags in groups if flags for k, v in asdict(flags).items()}, config
    )
