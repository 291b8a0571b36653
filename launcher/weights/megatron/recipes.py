"""How each of our tensors is made from those of a checkpoint. Most are one of them, as it is."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from launcher.families.stored import grouped
from launcher.families.tensors import TensorSpec
from launcher.options.model import ModelOptions

_DELTA_NET_PARTS = ("query", "key", "value", "z", "beta", "alpha")


class Ingredient(NamedTuple):
    """A tensor of the checkpoint, with its shape once the tensor ranks' shards are joined."""

    name: str
    shape: tuple[int, ...]
    # The rows of each section of which every rank has a share, such as the gate's and up's.
    sections: tuple[int, ...] = ()


class Recipe(NamedTuple):
    ingredients: Sequence[Ingredient]
    combine: Callable[..., Tensor] = lambda tensor: tensor


def recipe_for(tensor: TensorSpec, model: ModelOptions, saved: Collection[str]) -> Recipe:
    """`saved` are the checkpoint's names, which tell whose layers wrote it."""
    layer, _, own_name = tensor.name.partition(".self_attention.")
    attention = _Attention(tensor, f"{layer}.self_attention.", saved)
    recipe = None
    if own_name:
        recipe = (
            attention.latent(own_name, model)
            or attention.gated(own_name, model)
            or attention.delta_net(own_name, model)
        )
    sections = tensor.split.sections if tensor.split else 1
    rows = (tensor.shape[0] // sections,) * sections if sections > 1 else ()
    return recipe or Recipe([Ingredient(tensor.name, tensor.shape, rows)])


class _Attention(NamedTuple):
    """The recipes for one tensor of an attention layer. None: it is saved as we have it."""

    tensor: TensorSpec
    prefix: str
    saved: Collection[str]

    def _has(self, name: str) -> bool:
        return self.prefix + name in self.saved

    def _rows(self, name: str, rows: int, sections: tuple[int, ...] = ()) -> Ingredient:
        return Ingredient(self.prefix + name, (rows, *self.tensor.shape[1:]), sections)

    def latent(self, name: str, model: ModelOptions) -> Recipe | None:
        """MindSpeed-LLM fuses the two down projections, and may split the up projections."""
        if (latent := model.latent_attention) is None:
            return None
        heads, turned, own_rows = model.num_heads, latent.rope_head_size, self.tensor.shape[0]
        plain = heads * (model.head_size - turned)
        is_query = name in ("linear_q_down_proj.weight", "linear_q_proj.weight")
        if (is_query or name == "linear_kv_down_proj.weight") and self._has("linear_qkv.weight"):
            rows = (latent.query_rank or heads * model.head_size) + latent.key_value_rank + turned
            own = slice(own_rows) if is_query else slice(-own_rows, None)
            return Recipe([self._rows("linear_qkv.weight", rows)], lambda fused: fused[own])
        if name == "kv_layernorm.weight" and self._has("k_layernorm.weight"):
            return Recipe([self._rows("k_layernorm.weight", own_rows)])
        halves = {
            "linear_q_up_proj.weight": ("linear_qk_nope.weight", "linear_qk_rope.weight"),
            "linear_kv_up_proj.weight": ("linear_kv_nope.weight", "linear_v.weight"),
        }.get(name)
        if halves is None or not self._has(halves[0]):
            return None
        parts = [self._rows(halves[0], plain), self._rows(halves[1], own_rows - plain)]
        return Recipe(parts, partial(grouped, heads))

    def gated(self, name: str, model: ModelOptions) -> Recipe | None:
        """MindSpeed-LLM's Qwen3-Next has three layers, and a gate after each query head."""
        module, _, kind = name.partition(".")
        if module != "linear_qkv" or not (model.attention_gate and self._has(f"q_proj.{kind}")):
            return None
        heads, groups, size = model.num_heads, model.num_query_groups, model.head_size

        def combine(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            by_head = query.unflatten(0, (heads, 2, size))
            return grouped(groups, *(each.flatten(0, 1) for each in by_head.unbind(1)), key, value)

        rows = {"q": 2 * heads * size, "k": groups * size, "v": groups * size}
        return Recipe([self._rows(f"{each}_proj.{kind}", n) for each, n in rows.items()], combine)

    def delta_net(self, name: str, model: ModelOptions) -> Recipe | None:
        """We group its rows by key head. Megatron has all queries, then all keys, and so on."""
        if name == "out_norm.weight":
            if self._has("norm.weight"):
                return Recipe([self._rows("norm.weight", self.tensor.shape[0])])
            # Megatron's follows the model's other norms, and ours is never zero-centred.
            ingredient = self._rows(name, self.tensor.shape[0])
            return Recipe([ingredient], lambda gain: gain + int(model.norm_zero_centered))
        if name not in ("in_proj.weight", "conv1d.weight") or self.tensor.fusion is None:
            return None
        groups = self.tensor.fusion.groups
        rows, combine = (
            tuple(groups * n for n in self.tensor.fusion.rows),
            partial(grouped, groups),
        )
        if name == "in_proj.weight" and self._has("in_proj_qkvz.weight"):
            saved = {"in_proj_qkvz.weight": sum(rows[:4]), "in_proj_ba.weight": sum(rows[4:])}
            return Recipe([self._rows(*each) for each in saved.items()], combine)
        if self._has(f"{name}.query"):
            parts = zip(_DELTA_NET_PARTS, rows, strict=False)
            return Recipe([self._rows(f"{name}.{part}", n) for part, n in parts], combine)
        return Recipe(
            [self._rows(name, sum(rows), rows)], lambda whole: combine(*whole.split(rows))
        )
