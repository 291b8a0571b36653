"""What is trained. The sizes suit a GPU of 80 GB."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.harness import named_shape

WARM_UP_STEPS, TIMED_STEPS = 3, 7
# The first step compiles.
STEPS = 1 + WARM_UP_STEPS + TIMED_STEPS
SHRUNKEN_SHAPE = {
    "num_layers": 2,
    "hidden_size": 64,
    "num_heads": 4,
    "num_query_groups": 2,
    "head_size": 16,
    "ffn_hidden_size": 128,
    "vocab_size": 512,
}


@dataclass(frozen=True)
class Workload:
    name: str
    model: dict[str, Any]
    length: int
    rows_in_pass: int
    rows_in_step: int
    precision: str = "bf16"
    finetune: dict[str, Any] = field(default_factory=dict)
    # Whether we and the peer can take a step at the same time.
    two_fit: bool = True

    @property
    def suits_megatron(self) -> bool:
        """Our stock Megatron trains all weights of a dense model, in bf16."""
        return self.precision == "bf16" and not self.finetune and "moe" not in self.model

    def sections(self, tokens: Path) -> dict[str, Any]:
        dataset = {"name": "indexed", "path": str(tokens), "cache_dir": str(tokens.parent)}
        return {
            "model": self.model,
            "finetune": self.finetune,
            "dataset": dataset | {"seq_length": self.length, "split": [1, 0, 0]},
            "train": {
                "steps": STEPS,
                "micro_batch_size": self.rows_in_pass,
                "global_batch_size": self.rows_in_step,
                "precision": self.precision,
            },
        }

    def shrunken(self) -> "Workload":
        model = self.model | SHRUNKEN_SHAPE
        if "moe" in model:
            model["moe"] = {"num_experts": 8, "top_k": 2, "ffn_hidden_size": 32}
        return replace(self, model=model, length=32, rows_in_pass=1, rows_in_step=2)


# A model that is cut to a few layers has its vocabulary cut too, or that would be most of its work.
WORKLOADS = (
    Workload(
        "Llama 3 8B, LoRA of rank 16",
        named_shape("llama3_8b"),
        length=4096,
        rows_in_pass=1,
        rows_in_step=2,
        finetune={"name": "lora", "is_instruction_dataset": False, "lora": {"rank": 16}},
        two_fit=False,
    ),
    Workload(
        "Qwen3 0.6B, pretraining",
        named_shape("qwen3_600m"),
        length=4096,
        rows_in_pass=2,
        rows_in_step=8,
    ),
    Workload(
        "SmolLM2-135M, pretraining",
        named_shape("smollm2_135m"),
        length=2048,
        rows_in_pass=8,
        rows_in_step=32,
    ),
    Workload(
        "3 layers of Qwen3-30B-A3B, with 128 experts",
        named_shape("qwen3_30b_a3b") | {"num_layers": 3, "vocab_size": 8192},
        length=4096,
        rows_in_pass=2,
        rows_in_step=8,
    ),
    Workload(
        "4 layers of Llama 3 8B, in FP8",
        named_shape("llama3_8b") | {"num_layers": 4, "vocab_size": 16384},
        length=4096,
        rows_in_pass=2,
        rows_in_step=8,
        precision="fp8",
    ),
)
