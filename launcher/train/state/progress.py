"""What a checkpoint keeps of a run beside its tensors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """How far a run has come.

    With the tensors, it is all that a resumed run needs. Dropout and data order follow from it.
    """

    data_fingerprint: str
    step: int = 0
    samples: int = 0
    # Where each source stands. See `launcher.data.batches.positions.Bookmark`.
    data_position: dict[str, Any] | None = None
    updates: int = 0
    # Steps that overflowed, were left out as spikes, or were passed over by train.skip_steps.
    skipped_steps: int = 0
    passed_steps: int = 0
    # How many of the latest steps had no finite loss.
    steps_without_loss: int = 0
    loss_scaler: dict[str, Any] | None = None
    # Under LoRA, a checksum of each base weight.
    frozen_digests: dict[str, str] = field(default_factory=dict)
    # Of the files, the tokenizer and the template. See `launcher.train.start.same_data`.
    data_digests: dict[str, str] = field(default_factory=dict)
    tokens: int = 0
    # Of the rules by which conversations were labelled. Checkpoints without it had the first.
    labels_version: int = 1
    # The module of the model's family, if a plugin defines it.
    family_plugin: str | None = None
    # Which weights are the objective's frozen model. See `launcher.train.start.reference`.
    reference: dict[str, Any] | None = None
    # The Megatron checkpoint whose weights these are. Such a run has nothing to resume.
    imported_from: str | None = None
    seconds: float = 0.0
    recent_losses: list[float] = field(default_factory=list)
    # The held-out losses and metrics before training, and of the latest evaluation.
    evaluations: dict[str, float] = field(default_factory=dict)
    # See `launcher.train.step.spikes`. The lists are of the latest steps that were taken.
    usual_losses: list[float] = field(default_factory=list)
    usual_norms: list[float] = field(default_factory=list)
    spikes: int = 0
    skipped_spikes: int = 0
    spike_skips_in_a_row: int = 0
    # The state of each of train.callbacks.
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Whether only the clock, or a best evaluation, asked for this checkpoint.
    is_temporary: bool = False
    # Whether the config or a callback had the command end at this checkpoint.
    is_planned_stop: bool = False
    # See `launcher.train.best`.
    best: dict[str, Any] | None = None
    # Of the questions and right answers of each of train.tasks.
    task_digests: dict[str, str] = field(default_factory=dict)

    def forget_usual_steps(self) -> None:
        """After a change that gives the loss or the gradient's norm another level."""
        self.usual_losses, self.usual_norms, self.spike_skips_in_a_row = [], [], 0
