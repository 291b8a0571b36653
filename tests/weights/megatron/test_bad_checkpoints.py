"""Whatever the files hold, the import gives a result or a clear error, and runs nothing."""

import os
import pickle
import random
import shutil
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.errors import UserError
from launcher.weights.megatron.finding import open_megatron_checkpoint
from tests.weights.megatron.checkpoints import (
    FIXTURES,
    ITERATION,
    RANK_FILE,
    copy_of,
    rank_files,
    rewrite,
    run_import,
)

LEGACY, DISTRIBUTED = "legacy_expert_2", "torch_dist_experts"
NORM = "decoder.final_layernorm.weight"
FUZZ_CASES = int(os.environ.get("FUZZ_CASES", "150"))


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def refusal(tmp_path, capsys):
    def refusal(source, *arguments):
        before = set(tmp_path.iterdir())
        assert run_import(source, tmp_path / "run", *arguments) == 2
        assert set(tmp_path.iterdir()) == before
        return capsys.readouterr().err

    return refusal


def test_a_pickle_that_would_make_a_file_makes_none(tmp_path, refusal):
    trap = MakesFile(tmp_path / "made")
    pickle.loads(pickle.dumps(trap)).close()
    trap.path.unlink()

    source = rewrite(copy_of(LEGACY, tmp_path), lambda content: setattr(content["args"], "x", trap))
    assert run_import(source, tmp_path / "imported") == 0
    folder = copy_of(DISTRIBUTED, tmp_path) / ITERATION
    torch.save(trap, folder / "common.pt")
    assert "common.pt" in refusal(folder)
    (folder / ".metadata").write_bytes(pickle.dumps(trap))
    assert ".metadata" in refusal(folder)
    assert not trap.path.exists()


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        (LEGACY, f"mp_rank_00_000/{RANK_FILE}"),
        (LEGACY, f"mp_rank_00_001/{RANK_FILE}"),
        (DISTRIBUTED, "__1_0.distcp"),
        (DISTRIBUTED, ".metadata"),
        (DISTRIBUTED, "common.pt"),
    ],
)
def test_a_missing_or_cut_file_is_named(tmp_path, refusal, name, file, is_cut):
    source = copy_of(name, tmp_path)
    path = source / ITERATION / file
    os.truncate(path, path.stat().st_size // 2) if is_cut else path.unlink()
    assert f"{path} is {'cut' if is_cut else 'missing'}" in refusal(source)


def test_a_flipped_bit_in_a_weight_is_found(tmp_path, refusal):
    path = rank_files(copy_of(LEGACY, tmp_path))[0]
    with zipfile.ZipFile(path) as zipped:
        entry = next(each for each in zipped.infolist() if each.filename.endswith("data/0"))
    data = bytearray(path.read_bytes())
    data[entry.header_offset + entry.file_size // 2] ^= 1
    path.write_bytes(data)
    assert "checksum" in refusal(path.parents[2])


def test_the_index_cannot_name_a_file_outside_its_folder(tmp_path, refusal):
    folder = copy_of(DISTRIBUTED, tmp_path) / ITERATION
    shutil.copy(folder / "__0_0.distcp", folder.parent / "00.distcp")
    index = folder / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../00.distcp"))
    assert "names the file ../00.distcp" in refusal(folder)


def setting(**arguments):
    return lambda content: vars(content["args"]).update(arguments)


def holding(name, tensor):
    return lambda content: content["model"].update({name: tensor})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting(position_embedding_type="alibi"), "--position-embedding-type"),
        (setting(squared_relu=True), "--squared-relu"),
        (setting(enable_expert_placement=True), "--enable-expert-placement"),
        (setting(enable_gpt_oss=True), "--enable-gpt-oss"),
        (setting(yarn_scaling_factor=40.0), "--yarn-scaling-factor"),
        (setting(consumed_train_samples=0), "model.path=FOLDER_OR_HUB_ID"),
        (setting(untie_embeddings_and_output_weights=False), "differs from its embedding"),
        (holding("decoder.layers.0.mlp.linear_fc1.lora_A.default.weight", torch.ones(2)), "LoRA"),
        (setting(num_layers=10**9), "model.num_layers"),
        (setting(num_layers=3), "lacks tensors of this model: decoder.layers.2"),
        (setting(hidden_size=32), "but this model needs"),
        (setting(tokenizer_type="GPT2BPETokenizer"), "tokenizer.path: give"),
        (
            holding("decoder.layers.0.odd\x1b.weight", torch.ones(2)),
            r"lacks: decoder.layers.0.odd\x1b",
        ),
        (holding(NORM, torch.ones(16).long()), "is no tensor of fp32, bf16 or fp16"),
        (holding(NORM, torch.full((16,), torch.nan)), "not finite"),
        (holding(NORM, torch.ones(1).expand(10**12)), "does not fit its storage"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, refusal, change, message):
    assert message in refusal(rewrite(copy_of(LEGACY, tmp_path), change))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps=5", "import takes only keys of"),
        ("model=llama3_8b", "has its own shape"),
        ("model.vocab_size=9999", "has only 264 tokens"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(refusal, override, message):
    assert message in refusal(FIXTURES / LEGACY, override)


def test_a_used_folder_is_left_alone(tmp_path, refusal):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("mine")
    assert "new or empty folder" in refusal(FIXTURES / LEGACY)
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


def damaged(data, choices):
    data = bytearray(data)
    for _ in range(choices.choice((1, 1, 3))):
        at, other = choices.randrange(len(data)), choices.randrange(len(data))
        new = (
            choices.randbytes(1),
            bytes([data[at] ^ 1]),
            b"\xff" * 4,
            data[other : other + 8],
            b"",
        )
        chosen = choices.choice(new)
        data[at : at + (len(chosen) or 1)] = chosen
    return bytes(data)


def damage_the_pickle_in(path, choices):
    """With a checksum to match, so that the reader gets to see it."""
    with zipfile.ZipFile(path) as zipped:
        files = {name: zipped.read(name) for name in zipped.namelist()}
    with zipfile.ZipFile(path, "w") as zipped:
        for name, data in files.items():
            zipped.writestr(name, damaged(data, choices) if name.endswith(".pkl") else data)


def damage_a_file(folder, choices):
    path = choices.choice(sorted(each for each in folder.rglob("*") if each.is_file()))
    if path.suffix == ".pt" and choices.random() < 0.8:
        damage_the_pickle_in(path, choices)
    else:
        path.write_bytes(damaged(path.read_bytes(), choices))


@pytest.mark.slow
@pytest.mark.parametrize("name", [LEGACY, DISTRIBUTED])
def test_fuzzed_files_end_in_a_result_or_a_clear_error(tmp_path, capsys, name):
    statuses = set()
    for seed in range(FUZZ_CASES):
        folder = copy_of(name, tmp_path / "case") / ITERATION
        damage_a_file(folder, random.Random(seed))
        statuses.add(status := run_import(folder, tmp_path / "case/run"))
        assert (tmp_path / "case/run").exists() == (status == 0), seed
        assert "\x1b" not in capsys.readouterr().err, seed
        shutil.rmtree(tmp_path / "case")
    assert statuses == {0, 2}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.binary(max_size=40))
def test_any_bytes_as_the_index_are_a_clear_error(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "any_index"
    folder.mkdir(exist_ok=True)
    (folder / ".metadata").write_bytes(b"\x80\x04" + data + b".")
    with pytest.raises(UserError, match="metadata is cut, damaged"):
        open_megatron_checkpoint(folder)
