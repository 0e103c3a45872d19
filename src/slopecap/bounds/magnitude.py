"""Products of many bounds, as decimals that cannot overflow and are always rounded up."""

import decimal
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from decimal import Decimal

INFINITE = Decimal("Infinity")

_UPWARDS = decimal.Context(
    prec=24, rounding=decimal.ROUND_CEILING, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[]
)
# Covers the few float operations in a rule's own formula.
_FORMULA_ROUNDING = Decimal("1.00000000000001")


def rounding_up() -> AbstractContextManager[decimal.Context]:
    return decimal.localcontext(_UPWARDS)


def times(bound: Decimal, gain: float) -> Decimal:
    if bound.is_infinite():
        return bound
    return _UPWARDS.multiply(bound, _UPWARDS.multiply(Decimal.from_float(gain), _FORMULA_ROUNDING))


def root_of_sum(squares: Iterable[Decimal]) -> Decimal:
    with rounding_up():
        total = sum(squares, Decimal(0))
        return total.sqrt().next_plus() if total else total  # sqrt alone rounds to nearest


def as_float(bound: Decimal) -> float:
    """Rounded up: infinite if too large, and never zero if merely small."""
    value = float(bound)
    return value if Decimal.from_float(value) >= bound else math.nextafter(value, math.inf)


def log10(bound: Decimal) -> float:
    return float(_UPWARDS.log10(bound))
