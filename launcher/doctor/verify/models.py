"""The model alone on one rank, under plain cross-entropy: ours, and transformers'."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from launcher.checkpoint.finding import open_checkpoint
from launcher.doctor.verify.cutting import LAYER
from launcher.doctor.verify.recording import LayerTraces
from launcher.engine.rank import Rank
from launcher.families.config_json import config_from_shape
from launcher.families.mup import folded_factors
from launcher.families.registry import choose_family
from launcher.model.inputs.micro_batch import IGNORED_LABEL
from launcher.schema import Config
from launcher.train.session import open_rank_data
from launcher.train.state.local_model import LocalModel
from launcher.train.step.passes import Passes
from launcher.weights.huggingface.folding import by_row
from launcher.weights.huggingface.loading import load_in_transformers

Batch = Mapping[str, Tensor]


def _first_batches(config: Config, rank: Rank) -> list[Batch]:
    with closing(open_rank_data(config, rank)) as data:
        return list(next(data.train_steps(0)))


def _samples(batches: list[Batch]) -> Iterator[Batch]:
    """Each as a batch of its own, without padding."""
    for batch in batches:
        for row, length in enumerate(batch["lengths"].tolist()):
            numbers = batch.get("segment_ids", torch.ones_like(batch["labels"]))[row, :length]
            for number in numbers.unique().tolist():
                own = {
                    key: batch[key][row, :length][numbers == number][None]
                    for key in ("input_ids", "labels", "position_ids")
                }
                yield own | {"lengths": (numbers == number).sum()[None]}


def _ours(state: LocalModel, batches: list[Batch]) -> dict[str, Any]:
    """The mean loss. Where gradients are enabled, that of its sum is left in the buffers."""
    arranger, (chunk,), traces = Passes(state).arranger, state.chunks, LayerTraces()
    traces.watch(chunk)
    # As in an evaluation, a router adds no losses of its own.
    chunk.eval()
    state.replicas.zero_gradients()
    total, count = 0.0, 0
    for batch in map(arranger.arrange, batches):
        loss = chunk.token_losses(chunk(batch), batch).sum()
        if torch.is_grad_enabled():
            loss.backward()
        total, count = total + float(loss.detach()), count + len(batch.labels)
    return {"loss": total / max(count, 1), "layers": traces.by_layer, "gradients": {}}


def _theirs(model: Any, batches: list[Batch]) -> dict[str, Any]:
    traces, total, count = LayerTraces(), 0.0, 0

    def record(number: int, output: Any) -> None:
        traces.add(number, (output if isinstance(output, Tensor) else output[0])[0])

    for name, layer in model.named_modules():
        if (found := LAYER.search(f"{name}.")) and found.end() > len(name) and "vis" not in name:
            layer.register_forward_hook(lambda _, __, output, n=int(found[1]): record(n, output))
    for sample in _samples(batches):
        ids, labels, positions = (
            sample[key].to(model.device) for key in ("input_ids", "labels", "position_ids")
        )
        logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits.float(), labels[0], reduction="sum")
        if torch.is_grad_enabled():
            loss.backward()
        total, count = total + float(loss.detach()), count + int((labels != IGNORED_LABEL).sum())
    return {"loss": total / max(count, 1), "layers": traces.by_layer, "gradients": {}}


def _from_folder(config: Config, folder: str, device: torch.device) -> Any:
    options = {"dtype": torch.float32, "trust_remote_code": config.model.trust_remote_code}
    settings = transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=config.model.trust_remote_code
    )
    # Our layers follow the wrapper, whose word on tying its language model alone would not hear.
    is_wrapper = type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_text = config.model.is_on_transformers or not is_wrapper
    loader = (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )
    # Its fused attention leaves out a soft cap and sinks.
    return loader.from_pretrained(folder, attn_implementation="eager", **options).to(device).eval()


def _in_transformers(state: LocalModel, of_gradients: bool) -> Any:
    """Its model, holding our weights or their gradients, which is how they get its names."""
    whole = {name: torch.zeros(shape) for name, shape in state.full_shapes.items()}
    for entry in state.table:
        values = (
            getattr(entry.parameter, "main_grad", None) if of_gradients else entry.parameter.data
        )
        for piece in () if values is None else entry.pieces(values):
            whole[entry.name][piece.box] = piece.values.cpu()
    longest = state.config.model.max_positions or state.config.dataset.seq_length
    model = state.config.model.model_copy(update={"max_positions": longest})
    if of_gradients:
        for name, factors in folded_factors(model, state.config.description.tensors).items():
            whole[name] /= by_row(factors, whole[name])
        model = model.model_copy(update={"mup": None})
    settings = {}
    if not model.is_on_transformers:
        settings = config_from_shape(model)
        # A wrapper's language model may have no class of its own type.
        settings["model_type"] = choose_family(model).type_alone or settings["model_type"]
    return load_in_transformers(model, lambda each: whole[each.name], (settings, {}), torch.float32)


def _by_plain_name(model: Any) -> dict[str, Any]:
    """A wrapper's language model has the names that it has on its own."""
    return {
        name.replace("language_model.", "").removeprefix("model."): parameter
        for name, parameter in model.named_parameters()
    }


def against_transformers(config: Config, rank: Rank, folder: str | None) -> list[dict[str, Any]]:
    """`folder` is what transformers loads. Without one, it is given our weights and settings."""
    batches = _first_batches(config, rank)
    # All of the base is trained here, so that every tensor has a gradient.
    finetune = config.finetune.model_copy(update={"lora": None})
    state = LocalModel(config.model_copy(update={"finetune": finetune}), rank)
    found = _ours(state, batches)
    if folder is None:
        model = _in_transformers(state, of_gradients=False).to(rank.device)
        model.set_attn_implementation("eager")
    else:
        model = _from_folder(config, folder, rank.device)
    if not config.model.is_on_transformers:
        # transformers does not train the padding token's row of any table, and our layers do.
        for table in model.modules():
            if isinstance(table, torch.nn.Embedding):
                table.padding_idx = None
    expected, theirs = _theirs(model, batches), _by_plain_name(model)
    for name, ours in _by_plain_name(_in_transformers(state, of_gradients=True)).items():
        if (gradient := theirs[name].grad) is not None:
            sums = (ours.data - gradient.cpu()).square().sum(), gradient.square().sum()
            found["gradients"][name] = list(map(float, sums))
    return [found, expected]


def packed_and_singly(config: Config, rank: Rank) -> list[dict[str, Any]] | None:
    batches, state = _first_batches(config, rank), LocalModel(config, rank)
    if not config.finetune.variable_seq_lengths and "segment_ids" not in batches[0]:
        return None
    # The first one's hooks go on recording, so its traces are copied.
    with torch.no_grad():
        return [deepcopy(_ours(state, each)) for each in (batches, list(_samples(batches)))]


def run_and_export(config: Config, rank: Rank, run: str, folder: str) -> list[dict[str, Any]]:
    batches = _first_batches(config, rank)
    state = LocalModel(config, rank, open_checkpoint(Path(run), rank))
    exported = _from_folder(config, folder, rank.device)
    with torch.no_grad():
        return [_theirs(exported, batches), _ours(state, batches)]
