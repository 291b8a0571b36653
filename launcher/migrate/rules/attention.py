"""Rules for the kinds of attention: latent, windows and the delta net."""

import re
from functools import partial
from operator import add
from typing import Any

from launcher.families.layer_lists import layers_that_share_a_choice
from launcher.migrate.draft import Migration, Missing, computed
from launcher.migrate.layer_patterns import chosen_layers, layer_count, shortest_period
from launcher.migrate.rules.model import spec_name

_LATENT_SWITCHES = ("multi-latent-attention", "multi-head-latent-attention")
_LATENT_FLAGS = ("q-lora-rank", "kv-lora-rank", "v-head-dim")
# The second name of each is that of MindSpeed-LLM 2.1 and before.
_PLAIN_SIZE = ("qk-head-dim", "qk-nope-head-dim")
_TURNED_SIZE = ("qk-pos-emb-head-dim", "qk-rope-head-dim")
# Each flag's key under `model.delta_net`, and Megatron's default.
_DELTA_NET_SIZES = {
    "linear-num-key-heads": ("num_key_heads", 16),
    "linear-num-value-heads": ("num_value_heads", 32),
    "linear-key-head-dim": ("key_head_size", 128),
    "linear-value-head-dim": ("value_head_size", 128),
}
# Each flag's key under `model.indexer`. The defaults are ours.
_INDEXER_SIZES = {
    "index-n-heads": "num_heads",
    "index-head-dim": "head_size",
    "index-topk": "top_k",
}
_SHARING = ("index-topk-pattern", "index-topk-freq", "index-skip-topk-offset")
_INDEXER_LOSS, _INDEXER_ROPE = "indexer-loss-coeff", "apply-rope-no-in-complex"
_CONVOLUTION = ("linear-conv-kernel-dim", "mamba-d-conv")
_UNREAD_BY_THE_DELTA_NET = ("mamba-expand", "mamba-chunk-size")


def fill_latent_attention(draft: Migration) -> None:
    if not draft.flag(*_LATENT_SWITCHES):
        reason = "it did nothing without --multi-latent-attention"
        draft.account("unneeded", reason, *_LATENT_FLAGS, *_PLAIN_SIZE, *_TURNED_SIZE)
        if spec_name(draft) == "deepseek_spec":
            draft.account("unsupported", "this spec needs --multi-latent-attention", "spec")
        return
    rank, value = draft.flag("kv-lora-rank", default=32), draft.flag("v-head-dim", default=128)
    plain = draft.flag(*reversed(_PLAIN_SIZE), default=128)
    turned = draft.flag(*reversed(_TURNED_SIZE), default=64)
    has_norms = draft.flag("qk-layernorm")
    draft.drop("latent attention has sizes of its own", "model.head_size.", "model.num_query_g")
    draft.drop("they are the latents' norms", "model.qk_norm.")
    draft.set("model.head_size", computed(add, plain, turned), *_PLAIN_SIZE)
    section = "model.latent_attention"
    draft.set(f"{section}.key_value_rank", rank, "kv-lora-rank", *_LATENT_SWITCHES)
    draft.set(f"{section}.rope_head_size", turned, *_TURNED_SIZE)
    draft.set(f"{section}.value_head_size", value, "v-head-dim")
    draft.set(f"{section}.norm_epsilon", draft.values["model.norm_epsilon"], "qk-layernorm")
    draft.carry(f"{section}.query_rank", "q-lora-rank")
    if not has_norms:
        reason = "our latents are always normalised, as under --qk-layernorm"
        draft.account("unsupported", reason, *_LATENT_SWITCHES)


def fill_indexer(draft: Migration) -> None:
    flags = (*_INDEXER_SIZES, *_SHARING, _INDEXER_LOSS, _INDEXER_ROPE)
    if not draft.flag("enable-dsa-indexer"):
        draft.account("unneeded", "it did nothing without --enable-dsa-indexer", *flags)
        return
    for flag, key in _INDEXER_SIZES.items():
        draft.carry(f"model.indexer.{key}", flag)
    is_lora = "finetune.lora.targets" in draft.values
    weight = 0.0 if is_lora else draft.flag(_INDEXER_LOSS, default=1.0)
    draft.set("model.indexer.loss_weight", weight, "enable-dsa-indexer", _INDEXER_LOSS)
    if draft.flag(_INDEXER_ROPE):
        draft.set("model.indexer.rope_interleaved", True, _INDEXER_ROPE)
    draft.account("unneeded", "every layer has an indexer", *_SHARING)
    if shared := computed(partial(_sharing_layers, draft), *_sharing_values(draft)):
        draft.set("model.indexer.shared_layers", shared, *_SHARING)


def _sharing_values(draft: Migration) -> list[Any]:
    """Nothing depends on the number of layers if the script shares no choice."""
    layers = layer_count(draft) if any(flag in draft.flags for flag in _SHARING) else 0
    defaults = zip(_SHARING, (None, 1, 2), strict=True)
    return [layers, *(draft.flag(flag, default=default) for flag, default in defaults)]


def _sharing_layers(
    draft: Migration, layers: int, pattern: str | None, period: int, offset: int
) -> list[int]:
    if pattern is None:
        return layers_that_share_a_choice(layers, max(period, 1), max(offset, 1))
    letters = re.findall("[CFS]", pattern.upper())
    if len(letters) != layers:
        draft.account(
            "unsupported", f"it needs a C or an S for each of {layers} layers", _SHARING[0]
        )
        return []
    return [number for number, letter in enumerate(letters) if letter == "S"]


def fill_scores(draft: Migration) -> None:
    if (scalar := draft.flag("query-pre-attn-scalar")) is not None:
        scale = computed(lambda width: abs(width) ** -0.5 if width else None, scalar)
        draft.set("model.attention_scale", scale, "query-pre-attn-scalar")
    is_flash = draft.is_mindspeed and "use-flash-attn" in draft.outcomes
    if draft.flag("attn-logit-softcapping") and is_flash:
        draft.notes.append("MindSpeed-LLM's flash attention left out --attn-logit-softcapping")


def fill_windows(draft: Migration) -> None:
    alternating, sides = draft.flag("interleave-sliding-window"), draft.flag("window-size")
    draft.account("unneeded", "there is no --window-size", "window-attn-skip-freq")
    if alternating is not None and spec_name(draft) != "gemma2_spec":
        draft.account("unneeded", "only Gemma 2's spec read it", "interleave-sliding-window")
    elif alternating is not None:
        draft.set("model.sliding_window", alternating, "interleave-sliding-window")
        draft.values["model.layer_types"] = ["sliding", "full"]
    if sides is None:
        return
    if isinstance(sides, Missing):
        draft.set("model.sliding_window", sides, "window-size")
    elif earlier := re.fullmatch(r"\(?([0-9]{1,9}), ?0\)?", sides):
        draft.set("model.sliding_window", int(earlier[1]) + 1, "window-size")
    else:
        draft.account("unsupported", "a causal window is written EARLIER_TOKENS,0", "window-size")
        return
    if "window-attn-skip-freq" in draft.flags:
        _set_layer_types(draft, "window-attn-skip-freq", "sliding")
        if draft.values.get("model.mtp.num_layers"):
            draft.notes.append(
                "Multi-token prediction has a window if the last layer has. In Megatron its own "
                "layer number decides, so its loss may differ. The logits do not"
            )


def fill_delta_net(draft: Migration) -> None:
    is_qwen3_next = spec_name(draft) == "qwen3_next_spec"
    is_megatrons = draft.flag("experimental-attention-variant") == "gated_delta_net"
    if is_qwen3_next:
        draft.set("model.attention_gate", True, "spec")
    interval = "linear-attention-freq" if is_megatrons else "full-attention-interval"
    draft.account("unneeded", "the delta net does not read it", *_UNREAD_BY_THE_DELTA_NET)
    if not draft.flag(interval):
        flags = ("linear-attention-freq", "full-attention-interval", *_CONVOLUTION)
        draft.account("unneeded", "no layer is a delta net", *flags, *_DELTA_NET_SIZES)
        return
    if not (is_qwen3_next or is_megatrons):
        draft.account("unsupported", "it needs Qwen3-Next's --spec", interval)
        return
    _set_layer_types(draft, interval, "linear")
    draft.account("carried", "model.layer_types", "experimental-attention-variant")
    for flag, (key, default) in _DELTA_NET_SIZES.items():
        draft.set(f"model.delta_net.{key}", draft.flag(flag, default=default), flag)
    convolution = draft.flag(_CONVOLUTION[not is_megatrons], default=4)
    draft.set("model.delta_net.conv_size", convolution, *_CONVOLUTION)


def _set_layer_types(draft: Migration, flag: str, kind: str) -> None:
    """An interval makes the last layer of each so many a full one, and the others of `kind`."""
    chosen = chosen_layers(draft, flag, lambda layer, interval: (layer + 1) % interval != 0)
    earlier, layers = draft.values.get("model.layer_types"), layer_count(draft)
    if isinstance(chosen, Missing) or isinstance(layers, Missing):
        draft.set("model.layer_types", chosen, flag)
        return
    if not isinstance(earlier, list):
        earlier = [
            "sliding" if kind == "linear" and "model.sliding_window" in draft.values else "full"
        ]
    types = [kind if chosen[layer] else earlier[layer % len(earlier)] for layer in range(layers)]
    draft.set("model.layer_types", shortest_period(types), flag)
