"""`plan`'s time, against arithmetic by hand."""

import json

import pytest

from launcher.cli.plan import main
from launcher.errors import UserError
from launcher.planning.accelerators import accelerator_of

RUN = [
    *("model=llama3_8b", "parallel.nproc=8", "dataset.seq_length=8192"),
    *("train.global_batch_size=128", "train.steps=1000"),
]
TOKENS = 1000 * 128 * 8192
# Six for each weight that multiplies, and causal attention's 6 x length x width in each layer.
FLOPS = TOKENS * (6 * (8_030_261_248 - 128256 * 4096) + 32 * 6 * 8192 * 4096)


@pytest.fixture
def time_of(capsys):
    def of(*arguments):
        assert main(["--json", *RUN, *arguments]) == 0
        return json.loads(capsys.readouterr().out)["time"]

    return of


@pytest.mark.parametrize(
    ("name", "peak"),
    [("A100", 312), ("h100", 989), ("H200", 989), ("B200", 2250), ("Ascend 910B", 354)],
)
def test_time_is_the_arithmetic_over_the_devices_assumed_speed(time_of, name, peak):
    time = time_of("--accelerator", name)
    assert (time["peak_teraflops"], time["mfu"], time["is_measured"]) == (peak, [0.3, 0.5], False)
    hours = [FLOPS / (mfu * peak * 1e12) / 3600 for mfu in (0.5, 0.3)]
    assert time["device_hours"] == pytest.approx(hours, rel=1e-3)
    assert time["seconds"] == pytest.approx([each * 3600 / 8 for each in hours], rel=1e-3)


def test_a_measured_speed_or_mfu_takes_the_assumptions_place(time_of):
    alone = time_of("--tokens-per-s=64000", "train.device=cpu")
    assert alone["seconds"] == [TOKENS / 64000] * 2 and alone["mfu"] is None
    named = time_of("--tokens-per-s=64000", "--accelerator=H100")
    assert named["mfu"] == pytest.approx([FLOPS / TOKENS * 8000 / 989e12] * 2, rel=1e-3)
    again = time_of(f"--mfu={named['mfu'][0]}", "train.device=cuda")
    assert again["seconds"] == pytest.approx(alone["seconds"]) and again["is_measured"]


@pytest.mark.parametrize(
    ("overrides", "factor"),
    [
        (["train.recompute=full"], 4 / 3),
        (["train.precision=fp8"], 1 / 1.3),
        # 64 micro-batches, and 3 turns to fill the pipeline.
        (["parallel.pipeline=4", "train.micro_batch_size=1"], 67 / 64),
    ],
)
def test_the_layout_and_the_precision_move_it(time_of, overrides, factor):
    plain, changed = (time_of("train.device=cuda", *each)["seconds"] for each in ([], overrides))
    assert changed == pytest.approx([factor * each for each in plain])


def test_what_is_unknown_is_null(time_of):
    assert time_of("train.device=cpu") is None
    assert time_of("train.device=cuda", "train.precision=fp32") is None
    files = "dataset=files", "dataset.path=elsewhere.txt", "train.steps=null", "train.epochs=1"
    time = time_of("train.device=cuda", *files)
    assert time["seconds"] is time["device_hours"] is None and min(time["seconds_per_step"]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--accelerator=910B train.device=cuda", "needs train.device=npu"),
        ("--accelerator=A100 train.precision=fp8", "has no FP8"),
        ("--accelerator=H100 train.precision=fp32", "only for bf16, fp16 and FP8"),
        ("--mfu=0.4 train.device=cpu", "no peak is known"),
        ("--accelerator=H100 --tokens-per-s=1e12", "1 x H100 can reach at most"),
        ("--mfu=0.4 --sbatch", "only the script"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        main(arguments.split())


@pytest.mark.parametrize(
    "arguments", ["--mfu=40", "--tokens-per-s=0", "--tokens-per-s=nan", "--accelerator=V100"]
)
def test_a_bad_value_names_its_flag(arguments, capsys):
    with pytest.raises(SystemExit):
        main([arguments])
    assert f"argument {arguments.partition('=')[0]}" in capsys.readouterr().err


def test_the_text_gives_the_range_and_what_it_assumes(capsys):
    main([*RUN, "train.device=cuda"])
    text = " ".join(capsys.readouterr().out.split())
    assert "3h 47m to 6h 18m; 30 to 51 device-hours" in text
    assert "an assumed MFU of 30% to 50% of the H100's 989 TFLOP/s" in text


def test_a_drivers_name_finds_its_own_peak():
    products = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA GB200", "NVIDIA B200"
    assert [accelerator_of(each).teraflops for each in products] == [989, 756, 2500, 2250]
    assert accelerator_of("NVIDIA H20") is accelerator_of("NVIDIA RTX A1000") is None
