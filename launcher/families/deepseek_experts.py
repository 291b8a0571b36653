"""The experts as DeepSeek and GLM have them: dense layers first, and a shared expert."""

from launcher.errors import UserError
from launcher.families.family import Json
from launcher.families.layer_lists import count_in, layers_listed_as
from launcher.families.llama import EXPERT_NAMES, LlamaLike
from launcher.options.model import ModelOptions

SHARED = "mlp.shared_experts"


class WithDeepSeekExperts(LlamaLike):
    """Its shared expert is a whole number of experts wide."""

    # The defaults of transformers for `first_k_dense_replace` and `n_shared_experts`.
    usual_dense_layers: int
    usual_shared_experts: int
    shared_experts_key = "n_shared_experts"
    # Whether transformers reads `mlp_layer_types`, and whether it reads `first_k_dense_replace`.
    lists_dense_layers, counts_dense_layers = False, True

    translated = {"moe.dense_layers", "moe.shared_ffn_hidden_size"}
    names_in_layer = {
        **LlamaLike.names_in_layer,
        **EXPERT_NAMES,
        "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
        f"{SHARED}.linear_fc1": (f"{SHARED}.gate_proj", f"{SHARED}.up_proj"),
        f"{SHARED}.linear_fc2": f"{SHARED}.down_proj",
    }

    def read_config(self, config: Json, shape: Json) -> Json:
        shared = count_in(config, self.shared_experts_key, self.usual_shared_experts, least=1)
        if type(weight := config.get("aux_loss_alpha", 0.0)) not in (int, float):
            raise UserError(f"aux_loss_alpha={weight!r} is not a number")
        is_by_sample = config.get("seq_aux", True)
        return {
            "moe.dense_layers": self._dense_layers(config, shape["num_layers"]),
            "moe.shared_ffn_hidden_size": shared * shape["moe"]["ffn_hidden_size"],
            "moe.aux_loss_coeff": 0.0 if is_by_sample else weight,
            "moe.sequence_aux_loss_coeff": weight if is_by_sample else 0.0,
        }

    def _dense_layers(self, config: Json, layers: int) -> list[int]:
        if self.lists_dense_layers and config.get("mlp_layer_types") is not None:
            return layers_listed_as(config, "mlp_layer_types", layers, "dense", "sparse")
        count = self.usual_dense_layers
        if self.counts_dense_layers:
            count = count_in(config, "first_k_dense_replace", count)
        return list(range(min(count, layers)))

    def write_config(self, model: ModelOptions) -> Json:
        if (moe := model.moe) is None:
            return {}
        # They have one weight for both losses. Without it, a later run would balance nothing.
        weight = moe.sequence_aux_loss_coeff or moe.aux_loss_coeff
        balancing = {"aux_loss_alpha": weight, "seq_aux": bool(moe.sequence_aux_loss_coeff)}
        config: Json = {
            "first_k_dense_replace": len(set(moe.dense_layers)),
            self.shared_experts_key: (moe.shared_ffn_hidden_size or 0) // moe.ffn_hidden_size,
        }
        if self.lists_dense_layers:
            config["mlp_layer_types"] = [
                "dense" if number in moe.dense_layers else "sparse"
                for number in range(model.num_layers)
            ]
        return (balancing if weight else {}) | config

    def other_misfits(self, model: ModelOptions) -> list[str]:
        if (moe := model.moe) is None:
            return []
        reasons, dense, shared = [], set(moe.dense_layers), moe.shared_ffn_hidden_size
        if dense != set(range(len(dense))):
            reasons.append(f"model.moe.dense_layers={sorted(dense)} (needs the first layers)")
        if shared is None or shared % moe.ffn_hidden_size:
            wanted = f"a multiple of {moe.ffn_hidden_size}"
            reasons.append(f"model.moe.shared_ffn_hidden_size={shared} (needs {wanted})")
        return reasons


# DeepSeek-V3's router, which GLM shares.
BIASED_SIGMOID_ROUTER = {
    "moe.score_function": "sigmoid",
    "moe.balancing_bias": True,
    "moe.group_score_experts": 2,
}
