"""The whole model as the loop's one chunk. It answers to the same calls as `Gpt`."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

from launcher.engine.parameters import Entry
from launcher.errors import first_few
from launcher.families.tensors import adapter_names
from launcher.families.transformers_layers.building import (
    calling_transformers,
    empty_model,
    fill_from_fp32,
    in_fp32,
    stored_tensors_of,
)
from launcher.model.inputs.micro_batch import MicroBatch
from launcher.model.layers.embedding import rows_on_cpu
from launcher.model.linear.lora import with_adapter_output
from launcher.model.linear.parallel import ReplicatedLinear
from launcher.model.loss.output_layer import OutputLayer
from launcher.model.transformer_config import build_transformer_config
from launcher.model.transformers_layers.probing import Prober
from launcher.model.transformers_layers.running import Runner
from launcher.schema import Config

log = logging.getLogger(__name__)


class TransformersChunk(MegatronModule):
    """Its weights are not yet filled."""

    # Megatron's schedules and its sums of gradients ask for these.
    model_type = ModelType.encoder_or_decoder
    pre_process = post_process = True
    share_embeddings_and_output_weights = False
    compiled_layers = None

    def __init__(self, run: Config, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(build_transformer_config(run, device, dtype))
        self.described, self.model = run.description.tensors, empty_model(run.model, dtype, device)
        self.runner, self.overlaps = Runner(self.model), run.parallel.overlap_grad_reduce
        with calling_transformers(f"train {type(self.model).__name__}"), torch.enable_grad():
            prober = Prober(self.runner, run.description.vocab_size, run.dataset.seq_length)
            self.is_in_training_mode = prober.choose_mode()
            prober.choose_head()
            prober.require_causality()
            prober.require_plain_backward()
            prober.choose_packing()
            reached = self._reached_and_adapted(prober, run, dtype)
        self._freeze(reached, run)
        for layer in self.model.modules():
            if type(layer) is nn.Linear:
                vars(layer)["forward"] = partial(_linear, layer)
        table = self.model.get_input_embeddings()
        is_plain = type(table) is nn.Embedding and not (table.max_norm or table.scale_grad_by_freq)
        if is_plain and device.type == "cpu":
            vars(table)["forward"] = partial(_embedded, table)
        self.output_layer = None
        if (head := self.runner.head) is not None:
            group = parallel_state.get_tensor_model_parallel_group()
            self.output_layer = OutputLayer(None, len(self.output_weight), group, head.soft_cap)
        # Of the latest micro-batch: the model's own term of the loss, times each sample's labels.
        self.added_loss: Tensor | None = None
        self.train()
        self._say_how(run)

    def _reached_and_adapted(self, prober: Prober, run: Config, dtype: torch.dtype) -> set[Tensor]:
        """Adds any adapters. Gives the parameters that can get a gradient."""
        uses, calls = prober.uses()
        if run.train.recompute == "full":
            prober.recompute_layers()
        reached, called = map(prober.with_other_experts, (uses, calls))
        dithers = dtype != torch.float32 and run.model.rounding == "unbiased"
        for place, layer in self.model.named_modules():
            names = adapter_names(f"{place}.weight")
            if run.finetune.lora is None or names[0] not in self.described:
                continue
            if uses[layer.weight] > calls[layer.weight] > 0:
                reason = f"uses the weight of {place} in two ways, and an adapter would miss one"
                raise prober.refusal(reason, "finetune.lora")
            for name in names:
                factor = nn.Parameter(layer.weight.new_zeros(self.described[name].shape))
                layer.register_parameter(name.rpartition(".")[2], factor)
                if layer.weight in reached and layer.weight in called:
                    reached.add(factor)
            layer.tp_group = None
            layer.register_forward_hook(partial(_with_adapter, run.finetune.lora, dithers))
        return reached

    def _freeze(self, reached: set[Tensor], run: Config) -> None:
        """What gets no gradient is kept like a buffer, so that no weight decay wears it away."""
        # By name: the fp32 values that checkpoints hold of such tensors, and of buffers.
        self.fixed: dict[str, Tensor] = {}
        self.unreached = []
        for name, tensor in stored_tensors_of(self.model).items():
            is_trained = self.described[name].is_trained(run.finetune.lora)
            tensor.requires_grad_(is_trained and tensor in reached)
            if is_trained and not tensor.requires_grad:
                self.unreached.append(name)
            if self.described[name].is_buffer or is_trained != tensor.requires_grad:
                self.fixed[name] = in_fp32(tensor)
        self._has_taken_fixed = False

    def _say_how(self, run: Config) -> None:
        notes = [
            "Its layers are not compiled, so train.compile is off." * (run.train.compile == "auto"),
            "It trains in its evaluation mode: any dropout in config.json is off, and buffers stay."
            * (not self.is_in_training_mode),
            "It runs one sample at a time, as packing would change its results."
            * (not self.runner.row_length),
            f"No gradient reaches {first_few(self.unreached)}, which stay as they are."
            * bool(self.unreached),
        ]
        if any(notes) and dist.get_rank() == 0:
            log.info("%s: %s", type(self.model).__name__, " ".join(filter(None, notes)))

    def entries(self) -> Iterator[Entry]:
        """Its part of the parameter table."""
        for name, tensor in stored_tensors_of(self.model).items():
            owner, described = self.model.get_submodule(name.rpartition(".")[0]), self.described
            if name in self.fixed:
                yield Entry(replace(described[name], is_buffer=True), self.fixed[name], owner)
            else:
                yield Entry(described[name], tensor, owner)

    def train(self, mode: bool = True) -> Self:
        """The model stays in the mode that it was probed in. Only the adapters' dropout follows."""
        super().train(self.is_in_training_mode)
        self.training = mode
        for layer in self.model.modules():
            if hasattr(layer, "lora_a"):
                layer.training = mode
        return self

    def set_input_tensor(self, received: Any) -> None:
        """There is no earlier stage."""

    def forward(self, batch: MicroBatch) -> Tensor:
        """[position, 1, value]: hidden states, or logits where the model must make them itself."""
        if not self._has_taken_fixed:
            self._has_taken_fixed, own = True, stored_tensors_of(self.model)
            for name, values in self.fixed.items():
                fill_from_fp32(own[name], values)
        assert batch.segments is not None
        samples = batch.input_ids[0].split(batch.segments.lengths)
        if self.runner.adds_loss:
            logits, losses = zip(*(self.runner.with_added_loss(each[None]) for each in samples))  # noqa: B905
            outputs = torch.cat(logits, dim=1)[0]
            has_label = torch.zeros(len(outputs), device=outputs.device)
            counts = has_label.index_fill_(0, batch.labelled, 1).split(batch.segments.lengths)
            self.added_loss = torch.stack(losses).float() @ torch.stack([n.sum() for n in counts])
        else:
            outputs = torch.cat(self.runner.apart(samples))
        if self.overlaps and outputs.requires_grad:
            outputs = _Reaching.apply(outputs, *self.parameters())
        return outputs[:, None]

    @property
    def output_weight(self) -> Tensor:
        return self.model.get_output_embeddings().weight

    def token_losses(
        self, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None = None
    ) -> Tensor:
        labelled, labels = hidden[:, 0].index_select(0, batch.labelled), batch.labels
        if self.output_layer is None:
            return nn.functional.cross_entropy(labelled.float(), labels, reduction="none")
        return self.output_layer.token_losses(labelled, self.output_weight, labels, gradient_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """[row, position, vocabulary]"""
        if self.output_layer is not None:
            hidden = self.output_layer.logits(hidden, self.output_weight)
        return hidden.float().transpose(0, 1)


def _linear(layer: Any, hidden: Tensor) -> Tensor:
    """With this device's matmuls, and no tensor for the weight's gradient."""
    output, _ = ReplicatedLinear.forward(layer, hidden if hidden.ndim > 1 else hidden[None])
    output = output if layer.bias is None else output + layer.bias
    return output if hidden.ndim > 1 else output[0]


def _embedded(table: nn.Embedding, ids: Tensor) -> Tensor:
    rows = rows_on_cpu(table.weight, ids)
    if table.padding_idx is None:
        return rows
    return rows.where((ids != table.padding_idx)[..., None], rows.detach())


def _with_adapter(options: Any, dithers: bool, layer: Any, inputs: Any, output: Tensor) -> Tensor:
    return with_adapter_output(options, dithers, layer, inputs, (output, None))[0]


class _Reaching(torch.autograd.Function):
    """The identity. Megatron reduces a bucket only once backward has come to all its parameters,
    and an expert may have had no token.
    """

    @staticmethod
    def forward(context: Any, outputs: Tensor, *parameters: Tensor) -> Tensor:
        return outputs.view_as(outputs)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, *[None] * (len(context.needs_input_grad) - 1)
