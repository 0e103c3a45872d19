"""Arrays of labels to class indices, and one set's classes to another's."""

from collections.abc import Sequence

import numpy as np

from slopecap.data.listing import composed
from slopecap.data.source import Labelling
from slopecap.data.stored import StoredArray
from slopecap.errors import SlopecapError, printable


def read_labels(names: list[str], labels: StoredArray, classes: StoredArray | None) -> Labelling:
    """Labels that cannot be used give a reason, not an error: a plain GAN does not need them."""
    if labels.shape[:1] != (len(names),):
        raise SlopecapError(
            f"{printable(labels.name)} has shape {labels.shape} for {len(names)} images. "
            "Give one label an image."
        )
    parts = [_one_per_row(chunk) for chunk in labels.chunks()]
    usable = [part for part in parts if part is not None]
    if len(usable) < len(parts):
        reason = f"{labels.name} must be whole numbers, strings or one-hot rows"
        return Labelling(names, None, [], reason)
    values = np.concatenate(usable)
    if classes is None or values.dtype.kind in "SU":
        distinct, indices = np.unique(values, return_inverse=True)
        found = Labelling(names, indices, _texts(distinct))
        return found if classes is None else match_classes(found, _class_names(classes))
    known = _class_names(classes)
    if values.min() < 0 or values.max() >= len(known):
        raise SlopecapError(
            f"{printable(labels.name)} spans {values.min()} to {values.max()}, but {len(known)} "
            "classes are named. Number the labels from 0, in the order of the names."
        )
    return Labelling(names, values, known)


def match_classes(found: Labelling, classes: Sequence[str]) -> Labelling:
    """Renumber the labels so that they index `classes`, matching by name."""
    if found.labels is None:
        return found
    index = {composed(name): i for i, name in enumerate(classes)}
    renumbered = np.array([index.get(name, -1) for name in found.classes])[found.labels]
    if renumbered.min() < 0:
        unknown = found.classes[found.labels[renumbered.argmin()]]
        known = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
        raise SlopecapError(
            printable(f"Class '{unknown}' is not among the known classes ({known}). ")
            + "Rename it or remove its images."
        )
    return Labelling(found.names, renumbered, list(classes))


def _one_per_row(chunk: np.ndarray) -> np.ndarray | None:
    rows = chunk.reshape(len(chunk), -1)
    if rows.dtype.kind in "SU":
        return rows[:, 0] if rows.shape[1] == 1 else None
    if rows.dtype.kind not in "buif" or not (np.isfinite(rows) & (rows == np.trunc(rows))).all():
        return None
    if rows.shape[1] == 1:
        return rows[:, 0].astype(np.int64)
    one_hot = (rows >= 0).all() and (rows.sum(axis=1) == 1).all()
    return rows.argmax(axis=1) if one_hot else None


def _class_names(classes: StoredArray) -> list[str]:
    chunks = classes.chunks() if classes.shape else ()
    names = [name for chunk in chunks for name in _texts(chunk.ravel())]
    if not names or len(set(names)) < len(names):
        raise SlopecapError(f"{printable(classes.name)} must list each class's name once.")
    return names


def _texts(values: np.ndarray) -> list[str]:
    items = values.tolist()
    return [composed(v.decode(errors="replace") if isinstance(v, bytes) else str(v)) for v in items]
