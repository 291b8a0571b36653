"""The model that a checkpoint holds, for `export` and `generate`. Its data need not be here."""

from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.migration import StoredConfig
from launcher.checkpoint.run_folder import run_folder_of
from launcher.errors import UserError
from launcher.families.describing import describe
from launcher.options.finetune import FinetuneOptions
from launcher.options.model import TokenizerOptions
from launcher.store.manifest import Manifest
from launcher.store.tensors import CheckpointReader
from launcher.weights.huggingface import export
from launcher.weights.origin import Origin, earlier_manifest
from launcher.weights.source import RunWeights


class SavedModel:
    """One that transformers can compute. `weights` and `base_path` are --weights and --base."""

    def __init__(
        self, checkpoint: Path, manifest: Manifest, weights: str, base_path: str | None
    ) -> None:
        self.weights, self.base_path = weights, base_path
        self.run_dir = run_folder_of(checkpoint)
        self.config = config = StoredConfig.of(manifest.config).values
        self.origin = origin = Origin.of_checkpoint(manifest, base_path)
        self.tokenizer = TokenizerOptions(**config["tokenizer"])
        # Only these, so that a plugin's objective need not be here.
        needed = ("lora", "is_instruction_dataset")
        self.finetune = FinetuneOptions(**{key: config["finetune"][key] for key in needed})
        longest = origin.model.max_positions or config["dataset"]["seq_length"]
        self.model = origin.model.model_copy(update={"max_positions": longest})
        self.description = describe(self.model, self.finetune.lora, origin.megatron)
        export.check_exportable(self.model, config["megatron"])
        export.check_standard_layers(self.description, manifest)
        self.reader = CheckpointReader(checkpoint, manifest)

    def open_weights(self) -> RunWeights:
        try:
            return RunWeights(self.reader, self.weights, "--weights", self.base_path)
        except UserError as error:
            has_base = self.origin.source.is_pretrained
            hint = " If its model.path has moved, give --base." if has_base else ""
            raise UserError(f"{error}\nMerging needs the run's base model.{hint}") from None


def has_base_tokenizer(manifest: Manifest) -> bool:
    """Whether it is that of `model.path`, also if `checkpoint.init_from` has handed it on."""
    seen = set()
    with suppress(UserError):
        while not manifest.config["model"]["path"] and (base := manifest.base) and base not in seen:
            handed_on = Path(manifest.config["checkpoint"]["init_from"]).parent.parent / "tokenizer"
            if manifest.config["tokenizer"]["path"] != str(handed_on):
                break
            seen.add(base)
            manifest = earlier_manifest(base)
    return bool(manifest.config["tokenizer"]["path"] == manifest.config["model"]["path"])
