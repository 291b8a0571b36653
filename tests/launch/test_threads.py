"""Other tests give each rank one thread. A user's run has several."""

import pytest

from tests.launch.commands import launch, metrics

# Wide enough for the kernels to share their work out.
RUN = (
    *("optimizer=fused_ema_adamw", "model.num_layers=2", "model.hidden_size=256"),
    *("train.steps=4", "train.eval_batches=0", "train.device=cpu"),
)


@pytest.mark.slow
@pytest.mark.engine
def test_two_threads_train_as_one_and_resume_exactly(tmp_path):
    two = {"OMP_NUM_THREADS": "2"}
    launch(tmp_path, *RUN, "run_dir=one")
    launch(tmp_path, *RUN, "run_dir=two", variables=two)
    assert metrics(tmp_path / "two") == pytest.approx(metrics(tmp_path / "one"), abs=1e-4)

    launch(tmp_path, *RUN, "run_dir=parts", "train.stop_after_steps=2", variables=two)
    launch(tmp_path, "resume", "parts", variables=two)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "two")
