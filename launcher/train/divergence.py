"""The ways in which a run's numbers end it, and what to do about each."""

from launcher.data.batches.loader import Data
from launcher.errors import TrainingError
from launcher.files.metrics import SPIKES_NAME
from launcher.schema import Config
from launcher.train.monitor.spike_log import name_documents
from launcher.train.state.progress import Progress
from launcher.train.step.spikes import MOST_SKIPS_IN_A_ROW, Spike


class DivergedError(TrainingError):
    """Numbers that are not finite, or keep spiking, have ended the run on all ranks at one step."""


class NotFiniteError(DivergedError):
    """A step's loss or gradient is not finite, and nothing allows the run to skip it."""

    def __init__(self, spike: Spike) -> None:
        super().__init__(spike)
        self.spike = spike


def bad_batch(spike: Spike, samples: range, config: Config, data: Data) -> DivergedError:
    steps = ",".join(map(str, sorted([*(config.train.skip_steps or ()), spike.step])))
    return DivergedError(
        f"{spike} {name_documents(data, data.documents_of(samples))} Stopped, and kept the "
        f"earlier checkpoints. To skip this batch, resume with 'train.skip_steps=[{steps}]'. If "
        "its data is sound, a lower optimizer.lr or optimizer.clip_grad may help."
    )


def too_many_skips(progress: Progress) -> DivergedError:
    return DivergedError(
        f"step {progress.step}: {MOST_SKIPS_IN_A_ROW} updates in a row were skipped as "
        "spikes, so the run has stopped learning. Stopped, and kept the earlier checkpoints. "
        f"{SPIKES_NAME} names their data. If that is sound, branch from an earlier checkpoint "
        "with a lower optimizer.lr, or resume with train.skip_spikes=null "
        "'checkpoint.allow_changes=[train.skip_spikes]'."
    )


def nothing_learned(config: Config, progress: Progress) -> DivergedError:
    if progress.passed_steps + progress.skipped_spikes == progress.step:
        return DivergedError(
            "every step was skipped, by train.skip_steps or as a spike, so nothing was learned."
        )
    initial = config.train.initial_loss_scale
    is_dynamic = config.train.effective_loss_scale == "auto"
    if progress.steps_without_loss or (is_dynamic and initial and initial <= 128):
        cause, advice = "the model's values overflow in fp16", "train.precision=bf16"
        advice += " train.initial_loss_scale=null" * (initial is not None)
    elif is_dynamic:
        cause, advice = "the loss scale started too high", "train.initial_loss_scale=128"
    else:
        cause, advice = "train.loss_scale is too high", "train.loss_scale=auto"
    return DivergedError(
        f"every step overflowed and was skipped, so nothing was learned: {cause}. "
        f"Start again in another run_dir with {advice}."
    )


def not_finite(step: int, what: str, value: float) -> DivergedError:
    return DivergedError(
        f"step {step}: {what} is {value}. Stopped, and kept the earlier checkpoints. "
        "A lower optimizer.lr or optimizer.clip_grad may help."
    )
