"""LoRA on SmolLM2-135M-Instruct in bf16 with an nf4 base, against a bf16 base and PEFT's QLoRA."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from benchmarks import sft
from benchmarks.contenders import Step, compare, compare_memory, ours, peak_gigabytes, race
from benchmarks.harness import Result

ROUNDS, RANK = 3, 8


@contextmanager
def qlora(device: str, sections: dict[str, Any]) -> Iterator[Step]:
    """A plain loop on our micro-batches. Weights outside the linear layers stay in bf16."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from launcher import Config
    from launcher.data.batches.loader import open_data
    from launcher.data.request import DataRequest
    from launcher.devices.kernels.nf4 import library

    library()  # Imported by transformers first, it would ask the hub for a kernel.
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    base = AutoModelForCausalLM.from_pretrained(
        sft.MODEL, quantization_config=four_bits, dtype=torch.bfloat16, device_map=device
    )
    model = get_peft_model(base, LoraConfig(r=RANK, target_modules="all-linear")).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step() -> int:
        for batch in (batches := list(next(steps))):
            ids, labels = (batch[key].to(device) for key in ("input_ids", "labels"))
            logits = model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
            torch.nn.functional.cross_entropy(logits.float(), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return sum(int(batch["lengths"].sum()) for batch in batches)

    with closing(open_data(DataRequest.from_config(Config(**sections)))) as data:
        steps = iter(data.train_steps())
        yield step


def _with_base(sections: dict[str, Any], precision: str | None) -> dict[str, Any]:
    lora = {"rank": RANK, "separate_parts": True, "base_precision": precision}
    return sections | {"finetune": {"name": "lora", "lora": lora}}


def cases(device: str) -> Iterator[Result]:
    train = sft.micro_batch(device) | {"precision": "bf16"}
    with sft.our_sections(sft.sample_rows(ROUNDS), train) as sections:
        entrants: dict[str, Any] = {
            "nf4": (ours, _with_base(sections, "nf4")),
            "a bf16 base": (ours, _with_base(sections, None)),
            "PEFT's QLoRA": (qlora, sections),
        }
        costs = race(device, entrants, ROUNDS)
        peaks = {name: peak_gigabytes(device, each, 2) for name, each in entrants.items()}
    for peer in list(entrants)[1:]:
        yield compare("LoRA on nf4, real tokens/s", peer, costs["nf4"], costs[peer], None)
        yield compare_memory("LoRA on nf4, memory", peer, peaks["nf4"], peaks[peer], None)
