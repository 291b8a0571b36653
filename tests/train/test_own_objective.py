"""A plugin's objective on unpaired, labelled rows with a frozen reference: the manual's."""

import json
import random
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch

from launcher.__main__ import main
from launcher.cli.compose import compose_config
from launcher.cli.eval import evaluation_config
from launcher.data.batches.loader import open_data
from launcher.data.request import DataRequest
from launcher.errors import ConfigError, UserError
from launcher.launch.keys import with_absolute_paths
from launcher.options.finetune import FinetuneOptions, register_objective
from launcher.options.objective import FrozenModel, Objective
from tests.data.support import json_lines
from tests.launch.commands import launch
from tests.support import manual, manuals_objective
from tests.support.configs import losses, metrics, saved_tensors, small_config
from tests.train.test_preference import counting_references, stores
from tests.weights.huggingface.models import load_model, save_model
from tests.weights.huggingface.runs import batches_of, pretrained_config, samples_of

PLUGIN = f"plugins=[{manuals_objective.__name__}]"
draw = random.Random(0)
ROWS = [
    {
        "prompt": "".join(draw.choices("abcdefgh", k=draw.choice([1, 9, 30]))),
        "completion": "".join(draw.choices("abcd" if label else "efgh", k=draw.choice([1, 5, 40]))),
        "label": label,
    }
    for label in draw.choices([True, False], k=22)
]


@pytest.fixture
def rated(tmp_path):
    (path := tmp_path / "rated.jsonl").write_text(json_lines(ROWS))
    return path


@pytest.fixture
def arguments(rated):
    return [PLUGIN, "finetune=kto", "dataset=files", f"dataset.path={rated}"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("base"), "llama3")
    return folder


@pytest.fixture
def config_of(tmp_path, base, rated):
    def config_of(name, *overrides):
        return pretrained_config(
            tmp_path / name,
            base,
            *(PLUGIN, "finetune.name=kto", "finetune.beta=0.3", "dataset.name=files"),
            *(f"dataset.path={rated}", f"dataset.cache_dir={tmp_path / 'cache'}"),
            *("dataset.split=[19,3,0]", "train.steps=5", "train.eval_batches=1"),
            *("optimizer.lr=3e-4", "optimizer.weight_decay=0", *overrides),
        )

    return config_of


def plain_losses(model, reference, config):
    """Each step's loss and then the validation's, with the labels taken from the file."""

    def log_probability(of, sample):
        logits = of(sample["input_ids"]).logits[0]
        return -torch.nn.functional.cross_entropy(logits, sample["labels"][0], reduction="sum")

    def mean_loss(batches):
        numbers = [n for batch in batches for n in batch["document_ids"].flatten() if n >= 0]
        each = []
        for number, sample in zip(numbers, samples_of(batches), strict=False):
            gain = log_probability(model, sample) - log_probability(reference, sample).detach()
            likelier = torch.sigmoid(0.3 * gain)
            each.append(1 - likelier if ROWS[number]["label"] else likelier)
        return torch.stack(each).mean()

    adam, found = config.optimizer, []
    optimizer = torch.optim.AdamW(model.parameters(), adam.lr, adam.betas, adam.eps, 0)
    for batches in batches_of(config):
        (loss := mean_loss(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), adam.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return [*found, mean_loss(validation_batches(config)).item()]


def validation_batches(config):
    ((step,),) = open_data(DataRequest.from_config(config)).evaluation_steps("validation").values()
    return step


def evaluated(config, rank, path):
    from launcher.train.session import evaluate

    return evaluate(config, rank, path)


@pytest.mark.engine
@pytest.mark.slow
def test_every_layout_equals_a_plain_loop(train, config_of, tmp_path, base):
    expected = plain_losses(load_model(base), load_model(base), config_of("plain"))
    assert abs(expected[-1] - 0.5) > 0.01
    for number, layout in enumerate(["nproc=1", "nproc=2", "tensor=2", "pipeline=2", "context=2"]):
        summary = train(config_of(name := str(number), f"parallel.{layout}"))
        found = [*losses(tmp_path / name), summary["val_loss"]]
        assert found == pytest.approx(expected, abs=1e-4), layout
        for key in ("grad_norm", "reward_margin"):
            ours, on_one = ([line[key] for line in metrics(tmp_path / run)] for run in (name, "0"))
            assert ours == pytest.approx(on_one, rel=1e-3, abs=1e-4), (layout, key)
        stores(tmp_path)[0].unlink()


@pytest.mark.engine
@pytest.mark.slow
def test_it_resumes_and_evaluates_against_a_named_reference(
    train, one_rank, config_of, tmp_path, base
):
    other = load_model(base)
    other.model.norm.weight.data *= 1.2
    other.save_pretrained(tmp_path / "other")
    keys = (f"finetune.reference={tmp_path / 'other'}", "parallel.nproc=2")
    whole = train(config_of("whole", *keys))
    expected = plain_losses(load_model(base), other, config_of("plain"))
    assert [*losses(tmp_path / "whole"), whole["val_loss"]] == pytest.approx(expected, abs=1e-4)
    assert abs(expected[0] - 0.5) > 0.01

    train(config_of("run", *keys, "train.stop_after_steps=2"))
    stores(tmp_path)[0].unlink()
    train(config_of("run", *keys))
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    ours, theirs = saved_tensors(tmp_path / "run"), saved_tensors(tmp_path / "whole")
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)

    # Picking the group again keeps the run's beta and reference.
    for overrides in ([], ["finetune=kto"]):
        config = evaluation_config(tmp_path / "run", overrides, "raw")
        (result,) = one_rank.call(evaluated, config, tmp_path / "run")
        assert result["val_loss"] == pytest.approx(expected[-1], abs=1e-4)
        assert "val_reward_margin" in result and "perplexity" not in result

    with pytest.raises(UserError, match=r"^finetune\.reference: "):
        train(config_of("refused", f"finetune.reference={tmp_path / 'nowhere'}"))


@pytest.mark.engine
@pytest.mark.slow
def test_other_keys_and_adapters_use_the_same_tokens_and_values(one_rank, config_of, tmp_path):
    assert one_rank.call(counting_references, config_of("first")) == [(6, 1)]
    again = config_of("again", "finetune.beta=1", "finetune.name=kto_lora")
    assert one_rank.call(counting_references, again) == [(0, 1)]
    assert len(list((tmp_path / "cache").glob("conversations-*/"))) == 1
    assert losses(tmp_path / "again")[0] == pytest.approx(0.5, abs=1e-5)


@pytest.mark.engine
@pytest.mark.slow
def test_the_manuals_commands_run_and_the_export_needs_no_plugin(tmp_path, rated):
    (tmp_path / "kto.py").write_text(manuals_objective.SOURCE)
    short = 'ARGS="train.steps=4 train.device=cpu model.num_layers=1 dataset.split=[19,3,0] '
    script = manual.example("objectives.md", "plugins=[kto]").replace('ARGS="', short)
    script = script.replace("python ", f"{sys.executable} ")
    shown = launch(tmp_path, "-ec", script, program=["bash"]).stdout
    assert ", label 0" in shown and ", label 1" in shown and "val_reward_margin" in shown
    assert len(losses(tmp_path / "out")) == 4
    assert (
        "perplexity"
        in launch(tmp_path, "eval", "out", "finetune=sft", "dataset.split=[1,1,0]").stdout
    )
    (tmp_path / "kto.py").unlink()
    launch(tmp_path, "export", "out", "exported")


def previewed(capsys, *overrides):
    capsys.readouterr()
    assert main(["preview", "--json", *overrides]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_preview_and_prepare_keep_bad_answers_and_their_labels(arguments, tmp_path, capsys):
    shown = previewed(capsys, *arguments)
    assert [row["label"] for row in shown] == [row["label"] for row in ROWS]
    answers = [bytes(each for each in row["labels"] if 0 <= each < 256).decode() for row in shown]
    assert answers == [row["completion"] for row in ROWS]
    assert main(["prepare", str(tmp_path / "out"), *arguments]) == 0
    advice = capsys.readouterr().out.partition("Train on them with: ")[2].replace("'", "").split()
    assert previewed(capsys, *advice) == shown


def test_a_row_without_its_column_is_bad(arguments, rated, capsys):
    rated.write_text(json_lines([ROWS[0], {"prompt": "q", "completion": "a"}]))
    assert main(["preview", *arguments]) == 2
    assert "line 2: field label: is missing, but finetune=kto" in capsys.readouterr().err


@pytest.mark.parametrize(
    "override",
    [
        "finetune.beta=-1",
        "finetune.betta=1",
        "finetune.dataset_additional_keys=[weight]",
        "finetune.is_instruction_dataset=false",
        "dataset.pack=true",
        "model.dropout=0.1",
        "train.loss=a:b",
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(arguments, override):
    with pytest.raises(ConfigError) as caught:
        compose_config([*arguments, override])
    assert caught.value.problems[0].partition(":")[0] == override.partition("=")[0]


def test_a_name_needs_its_plugin_and_a_key_its_objective():
    for overrides in (["finetune=absent"], [PLUGIN, "finetune=absent"]):
        with pytest.raises(ConfigError, match=r"finetune.*absent"):
            compose_config(overrides)
    with pytest.raises(ConfigError, match=r"finetune\.beta: unknown key"):
        compose_config([PLUGIN, "finetune=sft", "finetune.beta=1"])


def test_the_reference_is_found_from_another_directory(arguments, base, monkeypatch):
    monkeypatch.chdir(base.parent)
    config = with_absolute_paths(compose_config([*arguments, f"finetune.reference={base.name}"]))
    assert Path(config.finetune.frozen.path) == base
    on_hub = compose_config([*arguments, "finetune.reference=some/model"])
    assert with_absolute_paths(on_hub).finetune.reference == "some/model"


def test_a_class_that_would_train_as_sft_is_not_registered():
    class Silent(FinetuneOptions):
        name: Literal["silent", "silent_lora"] = "silent"

    class Taken(manuals_objective.Kto):
        name: Literal["dpo", "dpo_lora"] = "dpo"

    with pytest.raises(TypeError, match="@property objective"):
        register_objective(Silent)
    with pytest.raises(ValueError, match="built in"):
        register_objective(Taken)


@register_objective
class Faulty(FinetuneOptions):
    name: Literal["faulty", "faulty_lora"] = "faulty"
    returns: str = ""

    @property
    def objective(self):
        return Objective(
            lambda answers: eval(self.returns, {"each": answers.log_probability}),
            frozen=FrozenModel(),
        )


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    ("returns", "problem"),
    [
        ("each", r"must return \(losses, metrics\)"),
        ("each.mean(), dict()", "the losses as a tensor with one value for each row"),
        ("each, dict(wide=each[:, None])", "wide as a tensor with one value for each row"),
        ("each, dict(lr=each)", "cannot name a metric 'lr'"),
    ],
)
def test_a_loss_of_the_wrong_form_is_named(train, tmp_path, returns, problem):
    keys = ("finetune.name=faulty", f"finetune.returns='{returns}'", "dataset.seq_length=128")
    with pytest.raises(UserError, match=f"finetune=faulty: its loss .*{problem}"):
        train(small_config(tmp_path, f"plugins=[{__name__}]", "train.steps=1", *keys))
