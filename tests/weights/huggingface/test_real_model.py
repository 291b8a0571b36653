import json

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.support.configs import losses
from tests.weights.huggingface.models import load_model
from tests.weights.huggingface.runs import batches_of, export, plain_adamw_losses, pretrained_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"Peru": "Lima", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo", "Spain": "Madrid"}


@pytest.mark.slow
def test_the_real_model_trains_as_in_transformers_and_its_export_answers(tmp_path, one_rank):
    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{MODEL} can't be downloaded: {error}")
    rows = [
        {"system": "Be brief.", "instruction": f"Capital of {land}?", "output": f"Aye, {city}!"}
        for land, city in CAPITALS.items()
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    config = pretrained_config(
        tmp_path / "run",
        MODEL,
        "dataset.name=files",
        f"dataset.path={tmp_path / 'rows.json'}",
        "dataset.split=[1,0,0]",
        "train.steps=5",
        "train.global_batch_size=2",
        "optimizer.lr=1e-4",
    )
    one_rank.train(config)
    expected = plain_adamw_losses(load_model(MODEL), config, batches_of(config))
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-3)

    folder = export(tmp_path / "run", tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Capital of France?"},
    ]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    output = load_model(folder).generate(**prompt, max_new_tokens=12)
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "Aye, Paris!<|im_end|>"
