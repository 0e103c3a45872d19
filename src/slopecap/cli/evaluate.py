"""slopecap evaluate"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter
from cyclopts.validators import Number

from slopecap.config.gan import GanSettings
from slopecap.config.resolve import parse_size
from slopecap.errors import SlopecapError, printable

if TYPE_CHECKING:
    import torch

    from slopecap.cli.terminal import Terminal
    from slopecap.data import ImageSet
    from slopecap.metrics import Scores

    Inputs = tuple[ImageSet, int, Iterator[torch.Tensor]]  # real images, a count, those samples

_USUAL_COUNT = 5000
_SIDE_OF_LARGE_PICTURES = 64
_SAMPLES_A_ROW = 4


def evaluate(
    samples: Path,
    data: Path,
    /,
    *,
    extractor: str = GanSettings.extractor,
    count: Annotated[int | None, Parameter(validator=Number(gte=2, lte=1_000_000))] = None,
    size: str | None = None,
    neighbours: Path | None = None,
    seed: Annotated[int, Parameter(validator=Number(gte=0))] = 0,
    precision: Literal["auto", "fp32", "bf16"] = "auto",
    device: str = "auto",
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> None:
    """Score a generator, or a set of images, against real images.

    Parameters
    ----------
    samples
        A run folder, a checkpoint file, or a set of images.
    data
        The real images.
    extractor
        A Hugging Face name or folder, a TorchScript or exported file, or a classifier's run.
    count
        How many samples, and the most real images to use. Without it, up to 5,000 of each set;
        a run draws as many samples as there are real images.
    size
        For two sets of images: compare at this size, such as 128 or 48x80. Without it, the
        samples' own size up to 64 pixels, and otherwise 64.
    neighbours
        A picture file for the likeliest copies beside their nearest real images. For a run
        folder, neighbours.png in it.
    seed
        For a run's samples.
    precision
        Of a Hugging Face extractor. auto is bf16 where the hardware is fast at it.
    device
        auto, cpu, cuda, cuda:N or mps.
    as_json
        Print one JSON object.
    """
    from slopecap.cli.terminal import Terminal
    from slopecap.metrics import Evaluator
    from slopecap.training import hardware
    from slopecap.training.evaluation import as_extractor
    from slopecap.training.folder import RunFolder

    hardware.tune_process()
    chosen, folder = hardware.choose_device(device), RunFolder(samples)
    bf16 = precision == "bf16" or (precision == "auto" and hardware.is_fast_at_bf16(chosen))
    is_run = folder.config.is_file() or samples.suffix == ".safetensors"
    if is_run and size is not None:
        raise SlopecapError("A run is scored at its own size. Leave out --size.")
    with Terminal() as terminal:
        if is_run:
            real, total, batches = _from_run(samples, data, count, seed, chosen, terminal)
        else:
            real, total, batches = _from_images(samples, data, count, size, terminal)
        terminal.say(f"Loading {printable(extractor)}")
        evaluator = Evaluator(
            real,
            as_extractor(extractor, chosen),
            real_count=count or _USUAL_COUNT,
            device=chosen,
            bf16=bf16,
            progress=lambda done, of: terminal.progress("real features", done / of),
        )
        scores = evaluator(batches, lambda done: terminal.progress("sample features", done / total))
    # Before the picture, so that a path that cannot be written loses no result.
    print(json.dumps(scores.record()) if as_json else _table(scores), flush=True)
    if neighbours is not None or folder.config.is_file():
        _save_neighbours(scores, neighbours or folder.path / "neighbours.png", terminal)


def _from_run(
    run: Path,
    data: Path,
    count: int | None,
    seed: int,
    device: "torch.device",
    terminal: "Terminal",
) -> "Inputs":
    from slopecap.training import sampling
    from slopecap.training.saved import load_generator

    generator = load_generator(run, terminal.say).to(device)
    channels, *size = generator.image_shape
    real = _load(data, size, channels, terminal)
    total = count or min(len(real), _USUAL_COUNT)
    return real, total, sampling.draw(generator, total, seed)


def _from_images(
    path: Path, data: Path, count: int | None, size: str | None, terminal: "Terminal"
) -> "Inputs":
    from slopecap.metrics.evaluator import in_batches, subset

    images = _load(path, None if size is None else parse_size(size), None, terminal).images
    real = _load(data, images.shape[2:], 3 if images.shape[1] == 3 else None, terminal)
    chosen = subset(len(images), count or _USUAL_COUNT)
    return real, len(chosen), in_batches(images.expand(-1, *real.images.shape[1:]), chosen)


def _load(
    path: Path, size: Sequence[int] | None, channels: int | None, terminal: "Terminal"
) -> "ImageSet":
    from slopecap.training.run import load_shown

    return load_shown(path, size, terminal, channels=channels, default_size=_SIDE_OF_LARGE_PICTURES)


def _table(scores: "Scores") -> str:
    _, height, width = scores.image_shape
    rows = {
        "FID" if scores.is_inception else "Frechet distance": f"{scores.frechet:.6g}",
        "KID": f"{scores.kid:.4g}",
        "Precision": f"{scores.precision:.3f}",
        "Recall": f"{scores.recall:.3f}",
        "Copies": f"{scores.copied:.1%} of samples, among {scores.searched_count:,} real images",
        "Extractor": f"{printable(scores.extractor)} ({scores.arithmetic})",
        "Compared": f"{scores.sample_count:,} samples with {scores.real_count:,} real images, "
        f"at {height}x{width}",
    }
    return "\n".join(f"{name:<18}{value}" for name, value in rows.items())


def _save_neighbours(scores: "Scores", path: Path, terminal: "Terminal") -> None:
    import torch

    from slopecap.data import save_images

    gaps = torch.full_like(scores.neighbours[:, :1], 255)
    tiles = torch.cat([scores.neighbours, gaps], 1).flatten(0, 1)
    written = save_images([tiles], len(tiles), path, columns=4 * _SAMPLES_A_ROW)
    terminal.say(
        f"Wrote {printable(written)}: the likeliest copies, each followed by its nearest real "
        "image by pixels and by features."
    )
