"""Starts or resumes a run of any kind."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from slopecap.config import resolve
from slopecap.config.settings import DataFacts, Settings
from slopecap.data import SAMPLE, ImageSet, load_images
from slopecap.errors import SlopecapError, is_out_of_memory, printable
from slopecap.training import plan
from slopecap.training.checkpoints import Checkpoint
from slopecap.training.folder import RunFolder
from slopecap.training.hardware import choose_device
from slopecap.training.loop import NotFinite, Outcome, Position, Task, run_steps, share_done
from slopecap.training.ranks import Ranks, join_ranks
from slopecap.training.recorder import Display, Measure, Recorder
from slopecap.training.tensorboard import TensorBoard


class Job(NamedTuple):
    """A task with untrained weights, and what the leading rank does around it."""

    settings: Settings
    facts: DataFacts
    task: Task
    measures: Sequence[Callable[[Recorder], Measure]]
    finish: Callable[[Recorder, Position], None] | None = None  # once the budget is spent


def run(
    prepare: Callable[[Checkpoint | None, Ranks], Job],
    data_path: Path | None,
    out: Path,
    given: resolve.Given,
    display: Display,
) -> Outcome:
    """`prepare` is told of the run that `out` holds. Nothing is written until all is checked."""
    folder = RunFolder(out)
    if data_path and data_path.expanduser().resolve() == folder.path.resolve():
        raise SlopecapError("--out is DATA itself. Give the run a folder of its own.")
    with join_ranks(choose_device(given.get("device", "auto"))) as ranks:
        found = folder.contents() if ranks.leads else None
        earlier = _share(folder.latest(display.say) if ranks.leads else None, ranks)
        settings, facts, task, measures, finish = prepare(earlier, ranks)
        if earlier:
            _refuse_other_data(facts, earlier.facts, out)
        plan.refuse_unsuitable_batch(settings, facts, ranks.count)
        start = Position(earlier.step, earlier.seconds) if earlier else Position(0, 0.0)
        display.say(plan.summary(settings, facts, ranks.count))
        if earlier and earlier.step:
            task.load_state_dict(earlier.tensors)
            display.say(f"Resuming from the checkpoint at step {start.step:,}.")
        if not ranks.leads:
            return run_steps(task, start, settings, ranks, None)

        recorder = Recorder(task, folder, settings, facts, start.step, display)
        recorder.measures += [measure(recorder) for measure in measures]
        with contextlib.ExitStack() as stack:
            if settings.tensorboard:
                recorder.mirrors.append(TensorBoard(recorder, stack))
            stack.enter_context(_explaining_failure(recorder, out))
            stack.enter_context(folder.locked())
            if folder.contents() != found:
                raise SlopecapError(f"Another run has just written to {printable(out)}. Try again.")
            folder.write_config(settings, facts)
            folder.cut_back(start.step)
            if share_done(start, settings) < 1:
                folder.summary.unlink(missing_ok=True)
            outcome = run_steps(task, start, settings, ranks, recorder)
            if finish and not outcome.signal:
                finish(recorder, outcome.at)
            if finish or outcome.at == start:  # or a kill came between a checkpoint and its report
                recorder.illustrate(outcome.at.step)
            return outcome


def load_training_images(
    path: Path | None,
    settings: Settings,
    device: torch.device,
    display: Display,
    channels: int | None = None,
) -> ImageSet:
    if path is None:
        display.say("No DATA given: using the bundled sample of Fashion-MNIST (Zalando Research).")
    size = resolve.parse_size(settings.size) if settings.size else None
    side = plan.default_side(device)
    return load_shown(path or SAMPLE, size, display, channels=channels, default_size=side)


def load_shown(
    path: Path, size: Sequence[int] | None, display: Display, **options: Any
) -> ImageSet:
    """`load_images` with progress, and word of each file that was skipped."""
    data = load_images(
        path,
        size,
        progress=lambda done, total: display.progress("reading", done / max(total, 1)),
        **options,
    )
    for entry in data.skipped:
        display.say(f"Skipped {printable(entry.name)}: {printable(entry.reason)}")
    return data


def _share(checkpoint: Checkpoint | None, ranks: Ranks) -> Checkpoint | None:
    """The other ranks may be on machines that cannot see the run folder."""
    if ranks.count == 1:
        return checkpoint
    content = ranks.from_leader(checkpoint.to_bytes() if checkpoint else b"")
    return Checkpoint.from_bytes(content) if content else None


def _refuse_other_data(facts: DataFacts, stored: DataFacts, out: Path) -> None:
    if facts.digest == stored.digest:
        return
    difference = "the pixels or labels differ"
    if facts.count != stored.count:
        difference = f"it had {stored.count:,} images, not {facts.count:,}"
    elif facts.classes != stored.classes:
        difference = "the classes differ"
    raise SlopecapError(
        f"{printable(out)} holds a run on other data: {difference}.\nGive the same DATA to "
        "resume it, or choose another --out."
    )


@contextlib.contextmanager
def _explaining_failure(recorder: Recorder, out: Path) -> Iterator[None]:
    try:
        yield
    except (NotFinite, OSError) as error:
        step = recorder.saved_step
        kept = f"The checkpoint at step {step:,} is kept" if step else "No checkpoint was saved"
        if isinstance(error, OSError):
            cause = printable(f"Cannot write to {out}: {error.strerror or error}.")
            raise SlopecapError(f"{cause}\n{kept}; mend that and run this again.") from error
        raise NotFinite(f"{error}\n{kept}. Try a lower learning rate in a new run.") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise SlopecapError(
            "The device ran out of memory. Add --accumulate 2, or more, and run this again."
        ) from error
