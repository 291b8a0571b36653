"""Fine-tuning SmolLM2-135M-Instruct on the same rows, against each of TRL's ways to batch them."""

import json
import os
import queue
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.contenders import Step, compare, ours, race
from benchmarks.harness import SFT_DATA_VARIABLE, Result

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, ROUNDS, LENGTH = 4, 3, 1024
# All of them keep samples apart.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "one row at a time": {"per_device_train_batch_size": 1},
    "padded, 4 rows": {"per_device_train_batch_size": 4},
    "padding-free, 4 rows": {"per_device_train_batch_size": 4, "padding_free": True},
}


def sample_rows(rounds: int) -> list[dict[str, str]]:
    count = BATCH * (rounds + 1)
    if path := os.environ.get(SFT_DATA_VARIABLE):
        return json.loads(Path(path).read_text(encoding="utf-8"))[:count]
    return [
        {"instruction": f"Explain {name} in Python.", "output": text[: 200 + 331 * index % 1300]}
        for index, (name, text) in enumerate(sorted(topics.items())[:count])
    ]


@contextmanager
def trl(
    device: str, rows: list[dict[str, str]], setting: str, precision: str, keeps_freed_memory: bool
) -> Iterator[Step]:
    """TRL's own loop, on a thread that a callback holds between steps."""
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from launcher.engine.on_cpu import keep_freed_memory

    if keeps_freed_memory:
        keep_freed_memory()
    go: queue.Queue[None] = queue.Queue()
    done: queue.Queue[int | None] = queue.Queue()

    class Turns(TrainerCallback):
        def on_step_begin(self, *arguments: Any, **options: Any) -> None:
            go.get()

        def on_step_end(self, arguments: Any, state: Any, control: Any, **options: Any) -> None:
            seen = trainer.train_dataset[
                (state.global_step - 1) * BATCH : state.global_step * BATCH
            ]
            done.put(sum(map(len, seen["input_ids"])))

    def conversation(row: dict[str, str]) -> dict[str, Any]:
        question = "\n".join(filter(None, [row["instruction"], row.get("input")]))
        return {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": row["output"]}],
        }

    def train() -> None:
        try:
            trainer.train()
        finally:
            done.put(None)

    def step() -> int:
        go.put(None)
        if (tokens := done.get()) is None:
            raise RuntimeError("TRL stopped early")
        return tokens

    options = TRL_SETTINGS[setting]
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            folder,
            **options,
            gradient_accumulation_steps=BATCH // options["per_device_train_batch_size"],
            gradient_checkpointing=False,
            train_sampling_strategy="sequential",
            max_length=None if options.get("padding_free") else LENGTH,
            optim="adamw_torch_fused",
            use_cpu=device == "cpu",
            bf16=precision == "bf16",
            model_init_kwargs={"dtype": torch.float32},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = Dataset.from_list([conversation(row) for row in rows])
        trainer = SFTTrainer(MODEL, arguments, train_dataset=dataset, callbacks=[Turns()])
        threading.Thread(target=train, daemon=True).start()
        yield step


@contextmanager
def our_sections(rows: list[dict[str, str]], train: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.json").write_text(json.dumps(rows))
        dataset = {"name": "files", "path": f"{folder}/rows.json", "cache_dir": folder}
        yield {
            "model": {"name": "hf", "path": MODEL},
            "finetune": {"name": "sft"},
            "dataset": dataset | {"no_shuffle": True, "split": [1, 0, 0], "seq_length": LENGTH},
            "train": {"global_batch_size": BATCH} | train,
        }


def micro_batch(device: str) -> dict[str, int]:
    """As in TRL's best setting there."""
    return {"micro_batch_size": 1 if device == "cpu" else BATCH}


def precision(device: str) -> str:
    """What `train.precision=auto` picks for us."""
    return "fp32" if device == "cpu" else "bf16"


def cases(device: str) -> Iterator[Result]:
    rows, target = sample_rows(ROUNDS), 1.3 if device == "cpu" else None
    for setting in TRL_SETTINGS:
        with our_sections(rows, micro_batch(device)) as sections:
            peer = trl, rows, setting, precision(device), True
            costs = race(device, {"ours": (ours, sections), "peer": peer}, ROUNDS)
        yield compare("SFT, real tokens/s", f"TRL, {setting}", costs["ours"], costs["peer"], target)
