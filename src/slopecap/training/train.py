"""Starts or resumes a GAN run."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path

import torch

from slopecap.config import resolve
from slopecap.config.settings import DataFacts, Recipe, Settings
from slopecap.data import SAMPLE, ImageSet, load_images
from slopecap.errors import SlopecapError, printable
from slopecap.training import plan
from slopecap.training.checkpoints import Checkpoint
from slopecap.training.extras import Evaluation, TensorBoard
from slopecap.training.folder import RunFolder
from slopecap.training.gan import GanTask
from slopecap.training.hardware import choose_device
from slopecap.training.loop import NotFinite, Outcome, Position, run_steps
from slopecap.training.ranks import Ranks, join_ranks
from slopecap.training.recorder import Display, Recorder
from slopecap.training.sampling import open_checkpoint


def train(data_path: Path | None, out: Path, given: resolve.Given, display: Display) -> Outcome:
    """`given` holds the settings that the user chose. Nothing is written until all are checked."""
    folder = RunFolder(out)
    if data_path and data_path.expanduser().resolve() == folder.path.resolve():
        raise SlopecapError("--out is DATA itself. Give the run a folder of its own.")
    with join_ranks(choose_device(given.get("device", "auto"))) as ranks:
        found = folder.contents() if ranks.leads else None
        earlier = _share(folder.latest(display.say) if ranks.leads else None, ranks)
        settings, source = _choose_settings(given, earlier, out, display)
        data = _load(data_path, settings, source, ranks.device, display)
        facts = plan.describe_data(data)
        if earlier:
            _refuse_other_data(facts, earlier.facts, out)
        settings = plan.complete(settings, facts, ranks.device)
        plan.refuse_uneven_batch(settings, ranks.count)

        task = GanTask(settings, facts, data, ranks)
        start = Position(earlier.step, earlier.seconds) if earlier else Position(0, 0.0)
        display.say(plan.summary(settings, facts, ranks.count))
        if earlier and earlier.step:
            task.load_state_dict(earlier.tensors)
            display.say(f"Resuming from the checkpoint at step {start.step:,}.")
        elif source:
            task.start_from(source)
        if not ranks.leads:
            return run_steps(task, start, settings, ranks, None)

        recorder = Recorder(task, folder, settings, facts, start.step, display)
        with contextlib.ExitStack() as stack:
            if settings.evaluate_every:
                recorder.measures.append(Evaluation(recorder, task, data))
            if settings.tensorboard:
                recorder.mirrors.append(TensorBoard(recorder, stack))
            stack.enter_context(_explaining_failure(recorder, out))
            stack.enter_context(folder.locked())
            if folder.contents() != found:
                raise SlopecapError(f"Another run has just written to {printable(out)}. Try again.")
            folder.write_config(settings, facts)
            folder.cut_back(start.step)
            outcome = run_steps(task, start, settings, ranks, recorder)
            if outcome.at == start:  # a kill may have come between a checkpoint and its report
                recorder.illustrate(start.step)
            return outcome


def _share(checkpoint: Checkpoint | None, ranks: Ranks) -> Checkpoint | None:
    """The other ranks may be on machines that cannot see the run folder."""
    if ranks.count == 1:
        return checkpoint
    content = ranks.from_leader(checkpoint.to_bytes() if checkpoint else b"")
    return Checkpoint.from_bytes(content) if content else None


def _choose_settings(
    given: resolve.Given, earlier: Checkpoint | None, out: Path, display: Display
) -> tuple[Settings, Checkpoint | None]:
    """With the checkpoint to fine-tune from, if training is to begin from one."""
    source = None
    if earlier:
        settings = resolve.for_resumed_run(given, earlier.settings, out)
        if settings.start_from and not earlier.step:
            source = open_checkpoint(settings.start_from, display.say)
    elif "start_from" in given:
        source = open_checkpoint(given["start_from"], display.say)
        names = {"size", "conditional", "width"}
        if given.get("recipe", source.settings.recipe) == source.settings.recipe:
            names |= {"recipe", *(field.name for field in fields(Recipe))} - {"augment"}
        inherited = {k: v for k, v in asdict(source.settings).items() if k in names}
        settings = resolve.for_new_run(given, inherited)
    else:
        settings = resolve.for_new_run(given)
    resolve.refuse_conflicts(settings)
    return settings, source or (earlier if settings.start_from else None)


def _load(
    path: Path | None,
    settings: Settings,
    source: Checkpoint | None,
    device: torch.device,
    display: Display,
) -> ImageSet:
    if path is None:
        display.say("No DATA given: using the bundled sample of Fashion-MNIST (Zalando Research).")
    data = load_images(
        path or SAMPLE,
        resolve.parse_size(settings.size) if settings.size else None,
        channels=source.facts.channels if source else None,
        default_size=plan.default_side(device),
        progress=lambda done, total: display.progress("reading", done / max(total, 1)),
    )
    for entry in data.skipped:
        display.say(f"Skipped {printable(entry.name)}: {printable(entry.reason)}")
    if settings.conditional and data.labels is None:
        raise SlopecapError(f"--conditional needs classes. {data.why_unlabelled}")
    return data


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
        "resume it, or choose another --out (with --start-from to keep what it has learned)."
    )


@contextlib.contextmanager
def _explaining_failure(recorder: Recorder, out: Path) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SlopecapError(
            "The device ran out of memory. Add --accumulate 2, or more, and run this again."
        ) from error
    except (NotFinite, OSError) as error:
        step = recorder.saved_step
        kept = f"The checkpoint at step {step:,} is kept" if step else "No checkpoint was saved"
        if isinstance(error, OSError):
            cause = printable(f"Cannot write to {out}: {error.strerror or error}.")
            raise SlopecapError(f"{cause}\n{kept}; mend that and run this again.") from error
        raise SlopecapError(
            f"{error}\n{kept}. Try a lower --critic-rate and --generator-rate in a new run."
        ) from error
