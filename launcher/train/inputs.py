"""What a run reads and may first have to fetch or build: pretrained weights and the data cache."""

from pathlib import Path

from launcher.errors import UserError
from launcher.files.manifest import (
    Manifest,
    checkpoint_folders,
    find_checkpoint,
    holds_run_weights,
    read_manifest,
)
from launcher.planning.plan import missing_paths
from launcher.schema import Config
from launcher.weights.origin import Origin


def require_vocabulary(config: Config) -> None:
    """`plan` can do without the tokenizer. A run cannot."""
    if config.model.vocab_size is None:
        reason = next((text for text in config.warnings if "vocab_size" in text), "give it.")
        raise UserError(f"model.vocab_size: {reason}")


def build_data_cache(config: Config, trains: bool = True) -> None:
    """Tokenise what the cache lacks. The ranks warn of skipped rows, into the run's log."""
    from launcher.data import DataRequest, open_corpus

    require_vocabulary(config)
    open_corpus(DataRequest.from_config(config, trains=trains), warn=False)


def cached_length(config: Config) -> tuple[int, float] | None:
    """The run's steps, and those of an epoch, if finding them needs no tokenising or long read."""
    # Even the imports would slow `plan` down, so they are kept for when the count is of use.
    if config.train.steps is not None or config.dataset.name == "demo":
        return None
    if config.model.vocab_size is None or any(missing_paths(config)):
        return None
    from launcher.data import Data, DataRequest, open_corpus
    from launcher.data.cache import NotCachedError, looking_only

    dataset = config.dataset.model_copy(update={"workers": 0})
    request = DataRequest.from_config(config.model_copy(update={"dataset": dataset}))
    try:
        with looking_only():
            data = Data(request, *open_corpus(request, build=False))
    except (NotCachedError, UserError):
        # Faults in the data are for the run to report: it may see other files than this machine.
        return None
    return data.total_steps, data.steps_per_epoch


def check_weights_folder(config: Config) -> list[str]:
    """Refuses a folder of pickled weights. One with only a config is enough to plan with."""
    source = config.first_weights
    if source.kind != "huggingface" or not (folder := Path(source.path)).is_dir():
        return []
    from launcher.weights.huggingface.entries import weight_files

    try:
        weight_files(source.path)
    except UserError:
        if any(path.suffix in (".bin", ".pt", ".pth", ".safetensors") for path in folder.iterdir()):
            raise
        return [f"model.path: {folder} holds no weights, which the run will need."]
    return []


def fetch_weights(origin: Origin | None) -> None:
    """Download a Hugging Face model's weights, and check their names, shapes and types."""
    if origin is not None:
        from launcher.weights.huggingface.reading import HuggingFaceWeights

        HuggingFaceWeights(origin.model, origin.description)


def is_first_weights(config: Config, evaluated: Path | str) -> bool:
    """Whether `eval` was given a Hugging Face model, in place of a run or a checkpoint."""
    return str(evaluated) == config.model.path and not holds_run_weights(Path(evaluated))


def fetch_reference(config: Config, start: Manifest | None) -> None:
    """Download and check a named reference. A resumed run seldom needs it, and sees to that."""
    if config.finetune.preference is None or start is not None:
        return
    from launcher.weights import reference

    if reference.named_reference(config):
        of_reference = reference.reference_config(config)
        with reference.blaming_the_key(config):
            fetch_weights(Origin.of(of_reference).huggingface_root())


def starting_manifest(config: Config, evaluated: str | None = None) -> Manifest | None:
    """Of the checkpoint that is evaluated, or that the run goes on from."""
    if evaluated is not None and is_first_weights(config, evaluated):
        return None
    path = evaluated or config.run_dir
    if path is None or not (evaluated or checkpoint_folders(Path(path))):
        parent = config.checkpoint.branch_from
        return read_manifest(Path(parent)) if parent and Path(parent).is_dir() else None
    return find_checkpoint(Path(path), verify=False)[1]


def pretrained_model(config: Config, start: Manifest | None) -> Origin | None:
    """The Hugging Face model whose weights the ranks will read, if any.

    A checkpoint replaces it, unless that leaves frozen weights out.
    """
    if start is not None and not start.progress["frozen_digests"] and config.finetune.lora is None:
        return None
    return Origin.of(config, start).huggingface_root()
