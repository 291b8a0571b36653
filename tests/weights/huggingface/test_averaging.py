import pytest
import torch

from launcher.errors import UserError
from tests.support.configs import small_config
from tests.weights.huggingface.models import read_tensors, save_model
from tests.weights.huggingface.runs import export

RUN = "train.steps=4 checkpoint.every=1 checkpoint.keep=4 optimizer.name=fused_ema_adamw"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("is_lora", "weights"), [(False, "raw"), (True, "ema")])
def test_the_average_is_the_mean_of_the_single_exports(train, tmp_path, is_lora, weights):
    run, settings = tmp_path / "run", [*RUN.split(), "optimizer.lr=0.01"]
    if is_lora:
        save_model(tmp_path / "base", "llama3")
        settings += [f"model.path={tmp_path / 'base'}", "model.name=hf", "finetune.name=lora"]
        settings += ["dataset.seq_length=128"]
    train(small_config(run, *settings))

    def exported(step, *flags):
        folder = tmp_path / f"{step}-{len(flags)}"
        checkpoint = next((run / "checkpoints").glob(f"step_*{step}"))
        return read_tensors(export(checkpoint, folder, "--weights", weights, *flags))

    singles = [exported(step) for step in (1, 2, 3)]
    mean = {name: torch.stack([each[name] for each in singles]).mean(0) for name in singles[0]}
    torch.testing.assert_close(exported(3, "--average", "3"), mean, atol=1e-6, rtol=0)
    assert max((mean[name] - singles[2][name]).abs().max() for name in mean) > 1e-4
    with pytest.raises(UserError, match="only 4 checkpoint"):
        export(run, tmp_path / "many", "--average", "5")
    if is_lora:
        with pytest.raises(UserError, match="Leave out --adapter"):
            export(run, tmp_path / "adapter", "--average", "2", "--adapter")
