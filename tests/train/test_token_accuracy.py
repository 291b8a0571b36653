"""val_token_accuracy against the argmax of transformers' logits on the export."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.configs import metrics, small_config
from tests.weights.huggingface.models import load_model
from tests.weights.huggingface.runs import export

pytestmark = pytest.mark.engine

# Its bytes lie in both halves of the vocabulary, and so on both tensor ranks.
VALIDATION = "the cat sat über a mat, très bien"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "how",
    [
        "",
        "parallel.tensor=2 model.vocab_size=264",
        "parallel.context=2 train.loss=tests.train.test_token_accuracy:mean_loss",
    ],
)
def test_it_is_the_share_of_labels_that_are_the_likeliest_token(tmp_path, train, how):
    (tmp_path / "train.txt").write_text("the cat met über a man, très bon\n" * 20)
    (tmp_path / "val.txt").write_text(VALIDATION)
    keys = ["dataset.name=files", "dataset.seq_length=64", "model.num_layers=1", "train.steps=60"]
    keys += [f"dataset.path={tmp_path / 'train.txt'}", f"dataset.val_path={tmp_path / 'val.txt'}"]
    ended = train(small_config(tmp_path / "run", *keys, "optimizer.lr=0.01", *how.split()))
    tokenizer = AutoTokenizer.from_pretrained(folder := export(tmp_path / "run", tmp_path / "out"))
    ids = torch.tensor([*tokenizer(VALIDATION).input_ids, tokenizer.eos_token_id])
    hits = load_model(folder)(ids[None, :-1]).logits[0].argmax(dim=1) == ids[1:]
    assert 0.2 < hits.float().mean() < 0.9 and hits[ids[1:] > 160].any()
    assert ended["val_token_accuracy"] == pytest.approx(hits.float().mean().item())
    assert not any("token_accuracy" in line for line in metrics(tmp_path / "run"))


def mean_loss(losses, batch):
    return losses.sum(), (batch["labels"] != -100).sum()
