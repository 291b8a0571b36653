"""Migrated scripts on the real engine, and the table against Megatron's own parser."""

import argparse

import pytest

from launcher.cli import migrate
from launcher.cli.compose import compose_config
from launcher.migrate import table
from tests.support.configs import losses, metrics

pytestmark = pytest.mark.engine

SCRIPT = """
export CUDA_DEVICE_MAX_CONNECTIONS=1
WIDTH=32
ARGS="
    --num-layers 2 --hidden-size $WIDTH --num-attention-heads $((WIDTH / 8)) \\
    --seq-length 32 --max-position-embeddings 32
    --micro-batch-size 2 --global-batch-size 4 --train-iters 20 \\
    --lr 1e-2 --min-lr 1e-3 --lr-decay-style cosine --lr-warmup-fraction 0.1 \\
    --eval-iters 1 --split 90,10,0 --use-flash-attn
"
torchrun --nproc_per_node $RANKS pretrain_gpt.py $ARGS $MORE \\
    --data-path "$1" --save "$2" | tee log
"""
EXPERTS = (
    "--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope "
    "--rotary-interleaved --apply-layernorm-1p --num-experts 4 --expert-model-parallel-size 2 "
    "--moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 1e-3 --moe-grouped-gemm "
    "--recompute-granularity full --recompute-method block --recompute-num-layers 1 "
    "--use-distributed-optimizer --optimizer-selection fused_ema_adamw --ema-decay 0.9"
)


@pytest.mark.parametrize(("ranks", "more"), [(1, ""), (2, EXPERTS)], ids=["gpt", "experts"])
@pytest.mark.slow_after(1)
def test_a_migrated_script_trains(train, tmp_path, capsys, ranks, more):
    corpus, run_dir = tmp_path / "corpus.jsonl", tmp_path / "run"
    corpus.write_text("".join(f'{{"text": "Line {n} is like the rest."}}\n' for n in range(300)))
    (tmp_path / "old.sh").write_text(SCRIPT)
    arguments = [str(path) for path in (tmp_path / "old.sh", corpus, run_dir)]
    assert migrate.main([*arguments, "--env", f"RANKS={ranks}", "--env", f"MORE={more}"]) == 0
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(capsys.readouterr().out)

    selection = ["--config-dir", str(tmp_path), "+experiment=mine", "train.device=cpu"]
    summary = train(compose_config(selection))

    assert (summary["status"], summary["step"]) == ("finished", 20)
    assert losses(run_dir)[-1] < losses(run_dir)[0] - 2
    assert max(line["lr"] for line in metrics(run_dir)) == pytest.approx(1e-2)


@pytest.mark.filterwarnings("ignore")
def test_the_table_agrees_with_megatrons_parser():
    arguments = pytest.importorskip("megatron.training.arguments", reason="not in Megatron 0.16")
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    compared = 0
    for action in parser._actions:
        entry = table.look_up(action.option_strings[0][2:].replace("_", "-"))
        if entry is None or entry.takes == "any":
            continue
        compared += 1
        assert (entry.takes == "switch") == (action.nargs == 0), entry.name
        row = entry.row
        if entry.takes != "switch" and None not in (row.default, action.default):
            theirs = row.choices[action.default] if row.choices else action.default
            assert row.default == theirs, entry.name
    assert compared > 200
