"""Finds out how a model may be trained by running it, before it has its weights.

The weights are random meanwhile, so that no path through the model hides behind a zero.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from launcher.devices.kernels.blocked_attention import random_state
from launcher.errors import UserError, first_few
from launcher.families.transformers_layers.building import in_fp32, stored_tensors_of
from launcher.families.transformers_layers.describing import layers_of
from launcher.model.transformers_layers.running import PlainHead, Runner, replaced_forward
from launcher.out_of_memory import exhausted_memory

# The sample is of no round length, so that the next one starts in the middle of any block.
SHORT_ROW, SHORT_SAMPLE = 24, 7
# Relative errors, by bytes of a value: between passes of one shape, and between any two.
SAME_SHAPE_TOLERANCE, ANY_SHAPE_TOLERANCE = {4: 1e-5, 2: 1e-3}, {4: 1e-4, 2: 4e-2}
# A soft cap leaves the first as it is, and the second at the cap.
SMALL_LOGIT, HUGE_LOGIT = 2.0**-10, 2.0**14


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Relative, for each position."""
    return (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


class Prober:
    """Each `choose_` method sets the model or the runner up for the later ones."""

    def __init__(self, runner: Runner, vocab_size: int, seq_length: int) -> None:
        self.runner, self.model, self.seq_length = runner, runner.model, seq_length
        self.vocab_size, self.generator = vocab_size, torch.Generator().manual_seed(0)
        embedding = self.model.get_input_embeddings().weight
        self.device, self.value_bytes = embedding.device, embedding.itemsize
        self.ids = self._tokens(min(SHORT_ROW, seq_length))[None]
        self._draw_weights()

    def _tokens(self, count: int) -> Tensor:
        return torch.randint(self.vocab_size, (count,), generator=self.generator).to(self.device)

    @torch.no_grad()
    def _draw_weights(self) -> None:
        torch.manual_seed(0)
        for name, weight in self.model.named_parameters():
            if not weight.is_floating_point():
                weight.zero_()
            elif weight.ndim > 1:
                bound = max(1, *weight.shape[-2:]) ** -0.5
                weight.uniform_(-bound, bound)
            else:
                weight.normal_(0 if name.endswith("bias") else 0.7, 0.05)

    def refusal(self, reason: str, key: str = "model.path") -> UserError:
        return UserError(f"{key}: transformers' {type(self.model).__name__} {reason}.")

    @torch.no_grad()
    def choose_mode(self) -> bool:
        """Whether it runs in its training mode, which must draw nothing and change no tensor.

        Its evaluation mode has no dropout, and leaves running statistics alone.
        """
        self.model.train()
        state = random_state(self.device)
        if not self._changed_by_forward() and state.equal(random_state(self.device)):
            return True
        adds_loss_in_training = self._adds_loss()
        self.model.eval()
        if changed := self._changed_by_forward():
            raise self.refusal(f"changes {first_few(changed)} in its forward pass")
        if adds_loss_in_training and not self._adds_loss():
            raise self.refusal(
                "adds to its loss only in its training mode, which also has dropout or changes "
                "its buffers. Turn one of these off in config.json"
            )
        return False

    def _changed_by_forward(self) -> list[str]:
        def checksums() -> dict[str, Tensor]:
            # Of the bits, as a sum of floats would round a small change away.
            tensors = stored_tensors_of(self.model).items()
            return {name: in_fp32(each).view(torch.int32).sum() for name, each in tensors}

        before = checksums()
        self.runner.call(self.ids)
        return [name for name, after in checksums().items() if not after.equal(before[name])]

    def _adds_loss(self) -> bool:
        """Refuses a loss that is not cross-entropy, or that plus a term which we can take apart."""
        ids = self.ids
        torch.manual_seed(0)
        output = self.runner.call(ids, labels=ids)
        if output.logits.shape[:-1] != ids.shape or output.logits.shape[-1] < self.vocab_size:
            raise self.refusal("does not give one row of logits for each token")
        if output.get("loss") is None:
            return False
        torch.manual_seed(0)
        added, logits = self.runner.with_added_loss(ids)[1], output.logits[0].float()
        # Some models leave shifting the labels to their caller.
        pairs = (logits[:-1], ids[0, 1:]), (logits, ids[0])
        entropies = torch.stack([nn.functional.cross_entropy(*pair) for pair in pairs])
        tolerance = 1e-5 if self.value_bytes == 4 else 2e-2
        # One that has no use for transformers' loss function has kept its cross-entropy.
        for term in (added, torch.zeros_like(added)):
            if torch.isclose(entropies + term, output.loss.float(), rtol=tolerance).any():
                return bool(term != 0)
        raise self.refusal("has a loss that is not the cross-entropy of the next token")

    @torch.no_grad()
    def choose_head(self) -> None:
        """Ours takes the head's place, if all that follows it is a factor and a soft cap."""
        self.runner.adds_loss = self._adds_loss()
        head = self.model.get_output_embeddings()
        if self.runner.adds_loss or type(head) is not nn.Linear or head.bias is not None:
            return
        given = torch.randn(*self.ids.shape, len(head.weight), device=self.device) * 30
        given[0, 0, :2] = torch.tensor([SMALL_LOGIT, HUGE_LOGIT])
        inputs = []

        def give(hidden: Tensor) -> Tensor:
            inputs.append(hidden.shape[:-1])
            return given.clone()

        with replaced_forward(head, give):
            logits = self.runner.call(self.ids).logits
        if inputs != [self.ids.shape] or logits.shape != given.shape:
            return
        small, huge = logits[0, 0, :2].tolist()
        scale = small / SMALL_LOGIT
        for cap, expected in (None, given * scale), (huge, huge * (given * scale / huge).tanh()):
            if torch.allclose(logits.float(), expected, rtol=1e-5, atol=1e-5):
                self.runner.head = PlainHead(scale, cap)
                return

    @torch.no_grad()
    def require_causality(self) -> None:
        half = self.ids.shape[1] // 2
        other = torch.cat([self.ids[0, :half], self._tokens(self.ids.shape[1] - half)])
        first, second = (self.runner.outputs(ids)[0, :half] for ids in (self.ids, other[None]))
        # The median, as experts may round one token otherwise when their loads change.
        if half and _errors(first, second).median() > SAME_SHAPE_TOLERANCE[self.value_bytes] * 10:
            raise self.refusal(
                "lets a token see the later ones, so it cannot learn to predict them. An encoder "
                "needs is_decoder in its config.json"
            )

    @torch.no_grad()
    def choose_packing(self) -> None:
        """Short rows come first: in a long one, a model might index beyond a table."""
        if self.runner.adds_loss or self.seq_length < SHORT_ROW:
            return
        try:
            can_pack = self._packs_short_rows() and self._packs_a_whole_row()
        except Exception as error:  # Each model has its own way of not taking positions.
            if exhausted_memory(error):
                raise
            return
        self.runner.row_length = self.seq_length if can_pack else 0

    def _packs_short_rows(self) -> bool:
        """Two rows that differ only before a sample show the faintest leak into it.

        The third has other positions, as a model may look at those of the first row alone.
        """
        sample = self._tokens(SHORT_SAMPLE)
        one, other = (self._tokens(SHORT_ROW - SHORT_SAMPLE) for _ in range(2))
        found = list(self.runner.packed([[one, sample], [other, sample], [sample, one]]))
        is_sealed = _errors(found[1], found[3]).max() <= SAME_SHAPE_TOLERANCE[self.value_bytes]
        return bool(is_sealed) and all(self._is_as_alone(found[at], sample) for at in (1, 4))

    def _packs_a_whole_row(self) -> bool:
        """Windows, chunks and scaled ropes act only on long samples, or beside them."""
        lengths = SHORT_SAMPLE, self.seq_length - 2 * SHORT_SAMPLE, SHORT_SAMPLE
        row = list(map(self._tokens, lengths))
        return all(map(self._is_as_alone, list(self.runner.packed([row]))[1:], row[1:]))

    def _is_as_alone(self, found: Tensor, sample: Tensor) -> bool:
        errors = _errors(found, self.runner.outputs(sample[None])[0])
        # In 16 bits, rounding sends a few tokens of a long sample to other experts.
        worst = errors.quantile(1 if self.value_bytes == 4 else 0.95)
        return bool(worst <= ANY_SHAPE_TOLERANCE[self.value_bytes])

    def uses(self) -> tuple[Counter[Tensor], Counter[Tensor]]:
        """How often a whole row uses each parameter, and calls the layer of each linear weight."""
        ids, calls = self._tokens(self.seq_length)[None], Counter[Tensor]()
        # Only the graph is needed, and none of its values.
        keeping_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: ids)
        with keeping_nothing, self._counting(calls):
            runner = self.runner
            outputs = runner.with_added_loss(ids) if runner.adds_loss else [runner.outputs(ids)]
        uses = Counter([] if self.runner.head is None else [self._head_weight])
        waiting: list[Any] = [each.grad_fn for each in outputs if each.grad_fn is not None]
        seen = set(waiting)
        while waiting:
            for node, _ in waiting.pop().next_functions:
                if hasattr(node, "variable"):
                    uses[node.variable] += 1
                elif node is not None and node not in seen:
                    seen.add(node)
                    waiting.append(node)
        return uses, calls

    @property
    def _head_weight(self) -> Tensor:
        return self.model.get_output_embeddings().weight

    @contextmanager
    def _counting(self, calls: Counter[Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear):
                    hook = layer.register_forward_hook(lambda own, *_: calls.update([own.weight]))
                    stack.enter_context(hook)
            yield

    def with_other_experts(self, reached: Counter[Tensor]) -> set[Tensor]:
        """One row need not reach every expert, where a layer has a module for each."""
        kinds: dict[Tensor, tuple[str, str]] = {
            weight: (place, re.sub(r"\d+(?=\.)", "", name) if "expert" in name else name)
            for place, layer in layers_of(self.model).items()
            for name, weight in layer.named_parameters()
        }
        found = {kinds[weight] for weight in reached if weight in kinds}
        return {*reached, *(weight for weight, kind in kinds.items() if kind in found)}

    def require_plain_backward(self) -> None:
        """`uses` cannot see into a backward that runs layers itself, as reversible ones do."""
        self._embedding_gradient()
        if any(weight.grad is not None for weight in self.model.parameters()):
            raise self.refusal("computes its gradients in a backward pass of its own")

    def recompute_layers(self) -> None:
        """Refuses layers that compute something else when they run a second time."""
        expected = self._embedding_gradient()
        for layer in layers_of(self.model).values():
            vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            difference = float(_errors(self._embedding_gradient(), expected))
        except (IndexError, KeyError, RuntimeError) as error:
            if exhausted_memory(error):
                raise
            difference = torch.inf
        if difference > SAME_SHAPE_TOLERANCE[self.value_bytes] * 10:
            reason = "has layers that keep state between calls, so they cannot run twice"
            raise self.refusal(f"{reason}. Set it to none", "train.recompute")

    def _embedding_gradient(self) -> Tensor:
        outputs = self.runner.outputs(self.ids).flatten()
        weights = torch.arange(len(outputs), device=self.device).cos()
        embedding = self.model.get_input_embeddings().weight
        return torch.autograd.grad(outputs, embedding, weights.to(outputs.dtype))[0].flatten()
