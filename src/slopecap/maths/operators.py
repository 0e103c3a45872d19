"""What a weight does to its layer's input, which decides what its norm is."""

import math
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Matrix:
    """A matrix with `row_axis` as its rows and all other axes flattened into columns."""

    row_axis: int = 0


@dataclass(frozen=True)
class Convolution:
    """A kernel of shape (out, in / groups, *taps), or (in, out / groups, *taps) if transposed.

    `stride` and `dilation` have one entry an axis. `padding` has a (before, after) pair an axis
    and matters only when `padding_mode` is "reflect", "replicate" or "circular".
    """

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    padding: tuple[tuple[int, int], ...] = ()
    padding_mode: str = "zeros"
    transposed: bool = False

    @property
    def phases(self) -> tuple[int, ...]:
        """The stride of the undilated convolution that has the same norm.

        Taps that are equal modulo stride / gcd(stride, dilation) read the same residue of the
        input. Among those, dilation only rescales the frequency axis.
        """
        return tuple(s // math.gcd(s, d) for s, d in zip(self.stride, self.dilation, strict=True))

    def padding_gain(self, taps: tuple[int, ...]) -> float:
        """How much padding can amplify, at any input size: sqrt(most copies of one pixel)."""
        if self.padding_mode == "zeros":
            return 1.0
        copies = 1
        axes = zip(self.padding, self.stride, self.dilation, taps, strict=True)
        for (before, after), stride, dilation, count in axes:
            # No more outputs than inputs, so all lie in one period of the extended signal.
            one_period = stride == 1 and before + after <= dilation * (count - 1)
            if self.padding_mode == "replicate":
                copies *= 1 + before + after
            elif one_period and before + after:
                copies *= 2 if self.padding_mode == "reflect" else 1
            else:
                copies *= 1 + (before > 0) + (after > 0)
        return math.sqrt(copies)


@dataclass(frozen=True)
class Diagonal:
    """One gain per feature, such as a normalisation layer's gamma."""


@dataclass(frozen=True)
class Rows:
    """Directions along the last axis, each limited by itself, as in a cascade head.

    With `added_to`, the directions are this weight plus the layer's weight of that name.
    """

    added_to: str | None = None


Operator: TypeAlias = Matrix | Convolution | Diagonal | Rows


def flattened(operator: Operator) -> Operator:
    """The operator whose norm the article and torch's `spectral_norm` take in its place."""
    if isinstance(operator, Convolution):
        return Matrix(row_axis=int(operator.transposed))
    return operator
