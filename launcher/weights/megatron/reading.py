"""A Megatron checkpoint's weights, by our names and in our shapes."""

import re
from pathlib import Path

import torch
from torch import Tensor

from launcher.errors import UserError, first_few
from launcher.families.description import EMBEDDING, OUTPUT, Description
from launcher.families.tensors import TensorSpec
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.naming import mtp_depth
from launcher.weights.megatron.pickles import printable
from launcher.weights.megatron.recipes import Ingredient, Recipe, recipe_for
from launcher.weights.megatron.saved import Shards

_ADAPTER = re.compile(r"\.(lora_[AB]|adapter)\.")
# Two pipeline stages' copies of a tied matrix can drift apart by rounding.
_COPY_TOLERANCE = 1e-2


def vocabulary_rows(folder: Path, shards: Shards) -> int:
    """With Megatron's padding, which took part in its softmax."""
    if adapters := [printable(name) for name in shards if _ADAPTER.search(name)]:
        raise UserError(
            f"{folder} holds LoRA adapters, such as {adapters[0]}. Merge them into the base "
            "weights with the program that trained them, and import the result."
        )
    if not all(shard.shape for shard in shards.get(EMBEDDING, ())) or EMBEDDING not in shards:
        raise UserError(f"{folder} has no {EMBEDDING}, so it is no GPT model.")
    return sum(shard.shape[0] for shard in shards[EMBEDDING])


class MegatronWeights:
    """Making it checks that the checkpoint has each of the model's tensors, and no other."""

    def __init__(
        self, folder: Path, shards: Shards, model: ModelOptions, description: Description
    ) -> None:
        self._folder, self._shards = folder, shards
        self._vocabulary_rows = vocabulary_rows(folder, shards)
        if description.vocab_size > self._vocabulary_rows:
            raise UserError(f"model.vocab_size: {folder} has only {self._vocabulary_rows} tokens.")
        self._recipes = {
            name: self._recipe(tensor, model) for name, tensor in description.tensors.items()
        }
        needed = {
            each.name: each for recipe in self._recipes.values() for each in recipe.ingredients
        }
        unused = [
            printable(name)
            for name in shards
            if name not in needed and not (name == OUTPUT and model.tie_embeddings)
            # model.mtp.num_layers may leave some out.
            if (depth := mtp_depth(name)) is None or depth < model.num_mtp_layers
        ]
        if unused:
            raise UserError(f"{folder} has tensors that this model lacks: {first_few(unused)}.")
        if missing := [name for name in needed if name not in shards]:
            raise UserError(f"{folder} lacks tensors of this model: {first_few(missing)}.")
        self._split_dims = {name: self._split_dim(each) for name, each in needed.items()}
        if model.tie_embeddings and OUTPUT in shards and not self._output_is_a_copy():
            raise UserError(
                f"model.tie_embeddings: {folder} has an {OUTPUT} that differs from its embedding."
            )

    def _output_is_a_copy(self) -> bool:
        embedding, output = self._shards[EMBEDDING], self._shards[OUTPUT]
        if [shard.shape for shard in embedding] != [shard.shape for shard in output]:
            return False
        for first, second in zip(embedding, output, strict=True):
            values = first.read().float()
            size = values.norm()
            if not values.sub_(second.read()).norm() <= _COPY_TOLERANCE * size:
                return False
        return True

    def _recipe(self, tensor: TensorSpec, model: ModelOptions) -> Recipe:
        if tensor.split is None or not tensor.split.is_vocabulary:
            return recipe_for(tensor, model, self._shards)
        padded = Ingredient(tensor.name, (self._vocabulary_rows, *tensor.shape[1:]))
        return Recipe([padded], lambda rows: rows[: tensor.shape[0]])

    def _split_dim(self, ingredient: Ingredient) -> int | None:
        """The shapes tell, since layer specs differ in which tensors the ranks share out."""
        shards, whole = self._shards[ingredient.name], ingredient.shape
        shapes, ranks = {shard.shape for shard in shards}, len(shards)
        if shapes == {whole}:
            return None
        for dim, size in enumerate(whole):
            is_even = not any(rows % ranks for rows in (size, *ingredient.sections))
            if is_even and shapes == {(*whole[:dim], size // ranks, *whole[dim + 1 :])}:
                return dim
        found = " and ".join(str(list(shape)) for shape in sorted(shapes))
        raise UserError(
            f"{self._folder}: {ingredient.name} is {found}{f' on {ranks} ranks' * (ranks > 1)}, "
            f"but this model needs {list(whole)}."
        )

    def _joined(self, ingredient: Ingredient) -> Tensor:
        shards, dim = self._shards[ingredient.name], self._split_dims[ingredient.name]
        if dim is None:
            return shards[0].read().float()
        parts = [shard.read() for shard in shards]
        if dim == 0 and ingredient.sections:
            shares = [rows // len(parts) for rows in ingredient.sections]
            by_section = zip(*(part.split(shares) for part in parts), strict=True)
            parts = [share for section in by_section for share in section]
        return torch.cat(parts, dim).float()

    def read(self, name: str) -> Tensor:
        recipe = self._recipes[name]
        values = recipe.combine(*map(self._joined, recipe.ingredients))
        if not torch.stack(values.aminmax()).isfinite().all():
            raise UserError(f"{self._folder}: {name} has values that are not finite.")
        return values
