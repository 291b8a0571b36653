"""Distillation against a plain torch loop, in every layout, and its teacher's stored values."""

import errno
import json
import math
import random
import shutil
from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import cross_entropy

from launcher.data.storage.teacher_store import ShardWriter
from launcher.doctor.verify.first_layers import write_first_layers_of_teacher
from launcher.errors import TrainingError, UserError
from launcher.launch.preflight import prepare_inputs
from launcher.planning.plan import make_plan
from launcher.train.start.inputs import cached_data
from launcher.train.start.stored_tokens import stored_tokens
from tests.model.test_distillation_loss import plain_divergence
from tests.support.configs import losses, metrics, saved_tensors
from tests.train.test_preference import counting_references, with_first_adapters
from tests.transformers_layers.small_models import save_small_model
from tests.transformers_layers.test_features import save_remote_model
from tests.weights.huggingface.models import load_model, save_model
from tests.weights.huggingface.runs import batches_of, export, pretrained_config, samples_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]

DISTILL = "finetune.distill"
WHOLE = f"{DISTILL}.top_k=null"
TEXT = ("finetune.is_instruction_dataset=false", "dataset.seq_length=32")


def write_rows(path, seed=0):
    """Conversations of very different lengths, which serve as text too."""
    draw = random.Random(seed)

    def text(letters):
        return "".join(draw.choices(letters, k=draw.choice([2, 5, 17, 40])))

    rows = [{"prompt": text("abcdefgh"), "completion": text("abcd")} for _ in range(16)]
    path.write_text(json.dumps(rows))
    path.with_name("text.json").write_text(json.dumps([{"text": each["prompt"]} for each in rows]))


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("student"), "llama3", num_hidden_layers=4)
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, student):
    """Of another family, depth and padded vocabulary."""
    size = json.loads((student / "config.json").read_text())["vocab_size"] + 150
    folder = tmp_path_factory.mktemp("teacher")
    save_model(folder, "qwen3", num_hidden_layers=5, vocab_size=size)
    return folder


@pytest.fixture
def config_of(tmp_path, student, teacher):
    write_rows(tmp_path / "rows.json")

    def config_of(name, *overrides, base=student, teacher=teacher):
        file = tmp_path / ("text.json" if TEXT[0] in overrides else "rows.json")
        return pretrained_config(
            tmp_path / name,
            base,
            *("finetune.name=distill", f"{DISTILL}.teacher={teacher}", f"{DISTILL}.top_k=8"),
            *(f"{DISTILL}.temperature=1.5", f"{DISTILL}.weight=0.7", "dataset.name=files"),
            *(f"dataset.path={file}", f"dataset.cache_dir={tmp_path / 'cache'}"),
            *("dataset.split=[12,4,0]", "train.steps=5", "train.eval_batches=1"),
            *("optimizer.lr=1e-3", "optimizer.weight_decay=0", "optimizer.eps=1e-6", *overrides),
        )

    return config_of


def shards(tmp_path):
    return sorted((tmp_path / "cache").glob("teacher-*/*"))


def forget(tmp_path):
    for shard in shards(tmp_path):
        shard.unlink()


def plain_steps(model, teacher, config):
    """Each step's loss, KL, cross-entropy and gradient norm, from a loop that holds the teacher."""
    options, adam = config.finetune.distill, config.optimizer
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, adam.lr, tuple(adam.betas), adam.eps, weight_decay=0)

    def logits(of, samples):
        return torch.cat([of(s["input_ids"]).logits[s["labels"] != -100] for s in samples])

    found = []
    for samples in map(samples_of, batches_of(config)):
        with torch.no_grad():
            theirs = logits(teacher, samples)
        ours = logits(model, samples)
        kl = plain_divergence(theirs, ours, options.temperature, options.top_k).mean()
        entropy = cross_entropy(
            ours, torch.cat([s["labels"][s["labels"] != -100] for s in samples])
        )
        loss = options.weight * options.temperature**2 * kl + (1 - options.weight) * entropy
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, adam.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        figures = {"loss": loss, "kl": kl, "cross_entropy": entropy, "grad_norm": norm}
        found.append({name: value.item() for name, value in figures.items()})
    return found


def assert_follows(run_dir, expected):
    assert expected[0]["kl"] > 0.01
    for ours, theirs in zip(metrics(run_dir), expected, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-4), run_dir.name


LAYOUTS = {
    "one rank": "",
    "data": "parallel.nproc=2 dataset.workers=1",
    "sharded": "parallel.nproc=2 parallel.distributed_optimizer=true "
    "parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true",
    "tensor": "parallel.tensor=2",
    "sequence": "parallel.tensor=2 parallel.sequence=true",
    "pipeline": "parallel.pipeline=2",
    "interleaved": "parallel.pipeline=2 parallel.virtual_pipeline=2 train.micro_batch_size=1",
    "context": "parallel.context=2",
    "exchanged heads": "parallel.context=2 parallel.context_algorithm=all_to_all",
}


@pytest.mark.parametrize(
    ("settings", "layouts"),
    [
        ([WHOLE], LAYOUTS),
        ([], ["tensor", "context"]),
        (TEXT, ["one rank", "context"]),
        (["dataset.neat_pack=true", "dataset.seq_length=128"], ["sequence", "data"]),
    ],
    ids=["whole vocabulary", "top-k", "text", "packed"],
)
def test_five_steps_equal_a_plain_loop(
    train, config_of, tmp_path, student, teacher, settings, layouts
):
    expected = plain_steps(load_model(student), load_model(teacher), config_of("plain", *settings))
    for name in layouts:
        forget(tmp_path)
        train(config_of(name, *settings, *LAYOUTS[name].split()))
        assert_follows(tmp_path / name, expected)


def test_adapters_equal_those_of_peft(train, config_of, tmp_path, student, teacher):
    pytest.importorskip("peft")
    adapters = ("finetune.name=distill_lora", WHOLE)
    model = with_first_adapters(train, lambda *a: config_of(*a, *adapters), tmp_path, student)
    train(config := config_of("run", *adapters, "parallel.tensor=2"))
    assert_follows(tmp_path / "run", plain_steps(model, load_model(teacher), config))


@pytest.mark.parametrize(
    ("of_student", "of_teacher", "layout"),
    [
        ("qwen3_moe", "gemma2", "parallel.nproc=2 parallel.expert=2 model.moe.aux_loss_coeff=0"),
        ("gemma2", "qwen3_moe", "parallel.tensor=2"),
        ("llama3", "deepseek_v2", "model.implementation=transformers"),
    ],
)
def test_other_layers_and_a_teacher_with_fewer_tokens(
    train, config_of, tmp_path, of_student, of_teacher, layout
):
    teacher = save_model(tmp_path / "teacher", of_teacher)
    save_model(tmp_path / "student", of_student, vocab_size=teacher.config.vocab_size + 9)
    models = {"base": tmp_path / "student", "teacher": tmp_path / "teacher"}
    train(config_of("run", WHOLE, *layout.split(), **models))
    loaded = map(load_model, models.values())
    assert_follows(tmp_path / "run", plain_steps(*loaded, config_of("plain", WHOLE, **models)))


def test_models_that_make_their_own_logits(train, config_of, tmp_path):
    """Phi's output layer has a bias, so it stays that of transformers."""
    models = {"base": tmp_path / "student", "teacher": tmp_path / "teacher"}
    student = save_small_model(models["base"], "phi")
    teacher = save_small_model(models["teacher"], "phi", num_hidden_layers=1)
    train(config := config_of("run", "train.steps=2", **models))
    assert_follows(tmp_path / "run", plain_steps(student, teacher, config))


def test_a_teachers_code_runs_only_once_it_is_trusted(train, config_of, tmp_path, student):
    teacher = save_remote_model(folder := tmp_path / "remote", always_counts=False)
    with (folder / "own.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'has run')!r}, 'w').close()\n")
    with pytest.raises(UserError, match=r"add finetune\.distill\.trust_remote_code=true"):
        prepare_inputs(config_of("run", teacher=folder))
    assert not (tmp_path / "has run").exists()
    trusted = (f"{DISTILL}.trust_remote_code=true", "train.steps=2")
    train(config := config_of("run", *trusted, teacher=folder))
    assert (tmp_path / "has run").exists()
    assert_follows(tmp_path / "run", plain_steps(load_model(student), teacher, config))


def test_a_peft_adapter_teaches(train, config_of, tmp_path, student, teacher):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(teacher), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    train(config := config_of("run", WHOLE, "train.steps=2", teacher=tmp_path / "adapter"))
    assert_follows(tmp_path / "run", plain_steps(load_model(student), adapted, config))


def test_values_are_computed_once_for_the_same_rows_and_weights(
    one_rank, config_of, tmp_path, teacher
):
    def steps(name, *overrides, **options):
        config = config_of(name, "train.steps=1", *overrides, **options)
        ((count, most_models),) = one_rank.call(counting_references, config)
        assert most_models == 1
        return count

    # One step, and the validation's one.
    assert steps("first") == 2
    assert steps("three epochs", "train.steps=9") == 2
    assert steps("weight", f"{DISTILL}.weight=1", "finetune.name=distill_lora", "train.seed=3") == 0
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert steps("moved", teacher=moved) == 0
    assert steps("temperature", f"{DISTILL}.temperature=2") == 2
    assert steps("k", f"{DISTILL}.top_k=9") == 2
    assert steps("precision", "train.precision=bf16") == 2
    assert losses(tmp_path / "precision") == pytest.approx(losses(tmp_path / "first"), rel=0.02)
    model = load_model(teacher)
    model.model.norm.weight.data[0] += 1
    model.save_pretrained(moved, max_shard_size="40KB")
    assert steps("changed in place", teacher=moved) == 2
    write_rows(tmp_path / "rows.json", seed=1)
    assert steps("other rows") == 2


def test_a_pass_that_is_stopped_goes_on(one_rank, config_of):
    config = config_of("run", "train.time_limit_minutes=1000")
    with pytest.raises(TrainingError, match="teacher's log-probabilities of 8 of 16 rows are kept"):
        one_rank.call(counting_references, config, 2)
    assert one_rank.call(counting_references, config)[0][0] == 2


def with_a_full_disk_on_rank_1(config, rank):
    from launcher.train import session
    from launcher.train.ranks.stopping import StopRequest

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="cannot write in"):
        if rank.index == 1:
            patch.setattr(ShardWriter, "write", Mock(side_effect=OSError(errno.ENOSPC, "full")))
        session.train(config, rank, StopRequest())


def test_a_full_disk_ends_all_ranks_and_leaves_no_part_behind(two_ranks, config_of, tmp_path):
    two_ranks.call(with_a_full_disk_on_rank_1, config_of("run", "parallel.nproc=2"))
    assert not shards(tmp_path)


def test_verify_takes_the_teachers_first_layers(config_of, tmp_path):
    assert write_first_layers_of_teacher(config_of("run"), 2, str(tmp_path / "cut")) == 2
    prepare_inputs(config_of("run", teacher=tmp_path / "cut"))
    assert len(load_model(tmp_path / "cut").model.layers) == 2


def test_a_resume_is_exact_whatever_became_of_the_store(train, config_of, tmp_path, teacher):
    own = shutil.copytree(teacher, tmp_path / "own")
    train(config_of("whole", "train.steps=7", teacher=own))

    def resume(*overrides):
        train(config_of("run", "train.steps=7", *overrides, teacher=own))

    resume("train.stop_after_steps=2")
    own.rename(tmp_path / "away")
    resume("train.stop_after_steps=4")
    (shard,) = shards(tmp_path)
    shard.write_bytes(bytes(8) + shard.read_bytes()[8:])
    with pytest.raises(UserError, match="teacher's weights are needed"):
        resume()
    save_model(own, "qwen3")
    with pytest.raises(UserError, match=r"distill\.teacher: .* no longer gives the weights"):
        resume()
    shutil.rmtree(own)
    (tmp_path / "away").rename(own)
    resume()
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")
    torch.testing.assert_close(
        *(saved_tensors(tmp_path / n) for n in ("run", "whole")), atol=0, rtol=0
    )


def test_a_run_teaches_and_text_resumes_in_other_layouts(train, config_of, tmp_path, student):
    def earlier(steps):
        keys = ("finetune.name=lora", f"train.steps={steps}", "optimizer.lr=3e-2")
        train(pretrained_config(tmp_path / "earlier", student, *keys))

    earlier(2)
    teacher = load_model(export(tmp_path / "earlier", tmp_path / "exported"))

    def resume(*overrides):
        train(config := config_of("run", *TEXT, *overrides, teacher=tmp_path / "earlier"))
        return config

    config = resume("train.stop_after_steps=1")
    resume("train.stop_after_steps=3", "parallel.context=2")
    # The teacher stays the step that it was, though its run goes on.
    earlier(3)
    forget(tmp_path)
    resume("parallel.nproc=2")
    assert_follows(tmp_path / "run", plain_steps(load_model(student), teacher, config))


def on_a_node_of_its_own(config, rank):
    from dataclasses import replace

    from launcher.train import session
    from launcher.train.ranks.stopping import StopRequest

    folder = f"{config.dataset.cache_dir}/node{rank.index}"
    dataset = config.dataset.model_copy(update={"cache_dir": folder})
    config = config.model_copy(update={"dataset": dataset})
    session.train(config, replace(rank, local_index=0), StopRequest())


def test_nodes_without_shared_storage_each_get_all_values(
    two_ranks, config_of, tmp_path, student, teacher
):
    config = config_of("run", "parallel.nproc=2", "dataset.no_shared_storage=true")
    two_ranks.call(on_a_node_of_its_own, config)
    expected = plain_steps(load_model(student), load_model(teacher), config_of("plain"))
    assert_follows(tmp_path / "run", expected)


@pytest.mark.parametrize("settings", [(), TEXT], ids=["conversations", "text"])
def test_plan_gives_the_size_on_disk(train, config_of, tmp_path, settings):
    config = config_of("run", WHOLE, "train.steps=null", "train.epochs=3", *settings)
    train(config)
    planned = stored_tokens(cached_data(config)) * make_plan(config, "cpu").teacher.bytes_per_token
    assert planned == pytest.approx(sum(each.stat().st_size for each in shards(tmp_path)), rel=0.1)


def evaluated(config, rank):
    from launcher.train.session import evaluate

    return evaluate(config, rank, config.run_dir)


def test_eval_gives_the_runs_loss_and_the_students_perplexity(one_rank, config_of, tmp_path):
    summary = one_rank.train(config := config_of("run", "train.steps=1"))
    forget(tmp_path)
    (result,) = one_rank.call(evaluated, config)
    assert result["val_loss"] == pytest.approx(summary["val_loss"], abs=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(summary["val_cross_entropy"]))


def test_another_tokenizer_is_refused_before_a_rank_starts(config_of, tmp_path, teacher):
    own = shutil.copytree(teacher, tmp_path / "own")
    prepare_inputs(config_of("run", teacher=own))
    document = json.loads((own / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (own / "tokenizer.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"distill\.teacher: .* another vocabulary.* 'a' here"):
        prepare_inputs(config_of("run", teacher=own))
    for file in own.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match=r"distill\.teacher: the teacher needs its tokenizer"):
        prepare_inputs(config_of("run", teacher=own))
