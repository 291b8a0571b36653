import codecs
import logging

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.cli.compose import compose_config
from launcher.cli.hydra.overrides import parse_override, quote_override
from launcher.errors import ConfigError, UserError

EXPERIMENT = """# @package _global_
defaults:
  - override /optimizer: sgd

# Größe: 中文
run_dir: runs/中文
optimizer:
  lr: 2e-5
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("launcher"), "propagate", True)


@pytest.fixture
def experiment(tmp_path):
    """Writes conf/experiment/mine.yaml, and gives the arguments that pick it."""

    def write(content, name="mine.yaml"):
        path = tmp_path / "conf/experiment" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ["--config-dir", "conf", "experiment=mine"]

    return write


def refusal(*arguments):
    with pytest.raises(UserError) as caught:
        compose_config(list(arguments))
    return str(caught.value)


def test_a_mistyped_key_is_refused_however_it_is_given(experiment):
    expected = "optimizer.learnig_rate: unknown key. Did you mean optimizer.lr?"
    assert refusal(*experiment("optimizer: {learnig_rate: 1}")) == expected
    for prefix in ("", "+", "++"):
        assert refusal(f"{prefix}optimizer.learnig_rate=1") == expected


def test_hydras_problems_and_the_schemas_come_together():
    wrong = ("optimizer=sdg", "optimizer.momentum=0.5", "train.setps=3", "model.dropout=2")
    more = ("run_dir=${nowhere}", "train.seed=???", "logging.every=[1", "checkpoint.keep=1,2")
    lines = refusal(*wrong, *more).splitlines()
    assert sorted(line.partition(":")[0] for line in lines) == [
        *("checkpoint.keep", "logging.every", "model.dropout", "optimizer"),
        *("run_dir", "train.seed", "train.setps"),
    ]
    assert any("Did you mean sgd?" in line for line in lines)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("optimizer.beta=0.9", "unknown key. Did you mean optimizer.betas?"),
        ("optimizer=sgd optimizer.beta2=0.9", "optimizer.betas is a key of optimizer=adamw or"),
        ("optimizer.momentun=0.9", "optimizer.momentum is a key of optimizer=sgd or"),
        ("optimizer.momentum=0.9", "this is a key of optimizer=sgd or"),
    ],
)
def test_a_slip_in_an_optimizers_key_leads_to_an_optimizers_key(typed, words):
    assert words in refusal(*typed.split())


def test_an_experiment_that_is_not_found_names_the_flag_that_finds_it(experiment):
    *flag, choice = experiment("train: {steps: 7}")
    assert "--config-dir DIR" in refusal(choice)
    assert compose_config([*flag, choice]).train.steps == 7


@pytest.mark.parametrize(
    "key", ["sequence=true", "virtual_pipeline=2", "overlap_param_gather=true"]
)
def test_the_advice_on_a_layouts_leftover_key_works(key):
    advice = refusal(f"parallel.{key}").rpartition(" or set ")[2].rstrip(".")
    assert compose_config([f"parallel.{key}", advice]).parallel == compose_config([]).parallel


@pytest.mark.parametrize("text", ["2e-5", "2.0e-5", "0.00002"])
def test_a_rate_is_the_same_float_in_any_spelling(experiment, text):
    assert compose_config([f"optimizer.lr={text}"]).optimizer.lr == 2e-5
    assert compose_config(experiment(f"optimizer: {{lr: {text}}}")).optimizer.lr == 2e-5


@pytest.mark.parametrize("text", ["1e-4x", ".nan", "nan", "true"])
def test_what_is_no_rate_is_refused(experiment, text):
    assert refusal(f"optimizer.lr={text}").startswith("optimizer.lr:")
    assert refusal(*experiment(f"optimizer: {{lr: {text}}}")).startswith("optimizer.lr:")


@pytest.mark.parametrize("word", ["no", "off", "none", "None", "null", "false"])
@pytest.mark.slow_after(2)
def test_words_for_nothing_turn_a_choice_off_and_never_name_a_folder(experiment, word):
    config = compose_config(
        [f"{key}={word}" for key in ("finetune", "experiment", "train.recompute")]
    )
    assert (config.finetune.name, config.train.recompute) == ("none", "none")
    assert refusal(f"optimizer={word}").startswith("optimizer: there is no choice")
    for arguments in ([f"run_dir={word}"], experiment(f"run_dir: {word}")):
        if word == "null":
            assert compose_config(arguments).run_dir is None
        else:
            assert "is not a path" in refusal(*arguments)


@pytest.mark.parametrize(
    "path",
    [
        *("/data/中文.json", "/data/lang=zh/a.json", "my files/a (1).txt", "20240101_1200", "1e3"),
        *("a,b.txt", "it's.txt", "data/part-[0-9]*.jsonl", "a:b{c}", "back\\", "true.txt"),
    ],
)
def test_a_path_is_taken_as_typed(path):
    config = compose_config(["dataset=files", f"dataset.path={path}", f"run_dir={path}"])
    assert config.dataset.path == config.run_dir == path


def test_lists_and_hydras_own_quoting_still_work():
    def paths(value):
        return compose_config(["dataset=files", f"dataset.path={value}"]).dataset.paths

    assert paths("[a=1.txt, 中文 2.txt,'x,y']") == ("a=1.txt", "中文 2.txt", "x,y")
    assert paths("'a=1.txt'") == paths('"a=1.txt"') == paths(r"a\=1.txt") == ("a=1.txt",)
    assert compose_config(["dataset.split=90,5,5"]).dataset.split == (90, 5, 5)


@settings(max_examples=150)
@given(st.text(st.characters(exclude_categories=("C",), exclude_characters="\\"), min_size=1))
def test_any_text_survives_as_a_path(text):
    path = f"/x{text}x"
    assert parse_override(quote_override(f"run_dir={path}", sweep=False)).value() == path


def test_a_sweep_splits_paths_at_commas_but_not_the_split():
    def choices(line):
        return list(parse_override(quote_override(line, sweep=True)).sweep_string_iterator())

    assert choices("dataset.path=l=zh/a.txt,[b.txt,c.txt]") == ["'l=zh/a.txt'", "['b.txt','c.txt']"]
    assert quote_override("dataset.split=98,2,0", sweep=True) == "dataset.split=[98,2,0]"


def test_a_template_and_open_maps_need_no_plus_and_no_quotes():
    template = "{% for m in messages %}{{ m['content'] }}, {% endfor %}"
    config = compose_config(
        [
            *(f"tokenizer.chat_template={template}", "env.CUDA_VISIBLE_DEVICES=0,1", "env.N=007"),
            *(
                "dataset=files",
                "dataset.path=a",
                "dataset.columns.text=正文",
                "model.moe.num_experts=4",
            ),
        ]
    )
    assert config.tokenizer.chat_template == template
    assert config.env == {"CUDA_VISIBLE_DEVICES": "0,1", "N": "007"}
    assert config.dataset.columns == {"text": "正文"} and config.model.moe.num_experts == 4


def test_interpolations_see_defaults_that_no_file_sets():
    config = compose_config(["optimizer=lars", "run_dir=runs/${optimizer.name}-${train.seed}"])
    assert config.run_dir == "runs/lars-1234"


def test_an_experiment_is_picked_with_or_without_plus_header_or_a(experiment):
    plain = compose_config(experiment(EXPERIMENT))
    assert (plain.optimizer.name, plain.optimizer.lr) == ("sgd", 2e-5)
    assert compose_config(["+experiment=mine", "-cd", "conf"]) == plain
    assert compose_config(experiment(EXPERIMENT.partition("\n")[2])) == plain
    experiment(EXPERIMENT, "other.yml")
    assert compose_config(["-cd", "conf", "experiment=other"]) == plain


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + EXPERIMENT.encode(),
        *(EXPERIMENT.encode(name) for name in ("utf-16", "utf-32")),
        *(EXPERIMENT.replace("\n", ending).encode() for ending in ("\r\n", "\r")),
    ],
    ids=range(5),
)
def test_a_file_saved_by_another_editor_means_the_same(experiment, content):
    config = compose_config(experiment(content))
    assert (config.run_dir, config.optimizer.name) == ("runs/中文", "sgd")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("train:\n\tsteps: 3\n", "mine.yaml, line 2: YAML does not allow a tab"),
        ("train:\n  steps: 3\n seed: 1\n", "mine.yaml, line 3:"),
        ("train:\n  steps: 3\n  steps: 4\n", "mine.yaml, line 3: found duplicate key steps"),
        ("\n# Größe\n".encode("cp1252"), "mine.yaml, line 2: this is not UTF-8"),
        ("seed: 1\n".encode("utf-16-le"), "mine.yaml, line 1: this is not UTF-8"),
        ("run_dir: !!python/object/apply:os.mkdir [made]", "mine.yaml, line 1:"),
        ("a: 1\nb:\u00a02\nc: 3\n", "mine.yaml, line 2: it holds a no-break space"),
        ("", "mine.yaml: the file is empty"),
        ("- a\n- b\n", "mine.yaml: a config holds keys"),
        ("run_dir: ${oops\n", "mine.yaml:"),
        ("defaults:\n  - override /optimizer: sdg\n", "no choice 'sdg'"),
        ("optimizer:\n  lr: ???\n", "optimizer.lr: a value is needed"),
        ("run_dir: ${oc.env:NOT_SET_ANYWHERE}\n", "NOT_SET_ANYWHERE"),
    ],
)
def test_a_wrong_file_gets_a_short_message(experiment, tmp_path, content, expected):
    message = refusal(*experiment(content))
    assert expected in message and len(message) < 400
    assert not (tmp_path / "made").exists()


def test_a_length_on_the_line_replaces_the_files(experiment):
    config = compose_config([*experiment("train: {steps: 5}"), "train.epochs=2"])
    assert (config.train.steps, config.train.epochs) == (None, 2)
    assert "train.epochs" in refusal("train.steps=5", "train.epochs=2")


def test_an_experiment_cannot_quietly_outlive_a_switched_group(experiment, caplog):
    assert compose_config([*experiment(EXPERIMENT), "optimizer=lars"]).optimizer.lr == 2e-5
    assert "sets optimizer.lr, also under optimizer=lars" in caplog.text
    named = experiment("optimizer: {name: fused_ema_adamw}")
    assert "override /optimizer: fused_ema_adamw" in refusal(*named, "optimizer=adamw")


def test_a_rate_that_follows_the_optimizer_is_not_warned_of(caplog):
    assert compose_config(["experiment=gpt2_8gpu"]).optimizer.lr == 6e-4
    assert compose_config(["experiment=gpt2_8gpu", "optimizer=lars"]).optimizer.lr != 6e-4
    assert "also under" not in caplog.text


def test_a_file_named_like_a_shipped_one_is_warned_of_or_put_first(tmp_path, caplog):
    (tmp_path / "conf/optimizer").mkdir(parents=True)
    (tmp_path / "conf/optimizer/adamw.yaml").write_text("name: adamw\neps: 0.5")
    assert compose_config(["--config-dir", "conf"]).optimizer.eps != 0.5
    assert "adamw.yaml is ignored" in caplog.text
    assert compose_config(["--config-path", "conf"]).optimizer.eps == 0.5


def test_a_saved_config_runs_as_a_file_and_takes_group_choices(tmp_path):
    config = compose_config(["optimizer=lars", "train.seed=5"])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert compose_config(["--config-name", "config.yaml"]) == config
    changed = compose_config(["--config-name", "config.yaml", "optimizer=adamw"])
    assert changed == compose_config(["train.seed=5"])


def test_a_plugins_choice_needs_no_file():
    arguments = ["plugins=[json]", "optimizer=of_a_plugin"]
    with pytest.raises(ConfigError, match=r"optimizer\.name: 'of_a_plugin' is not one of"):
        compose_config(arguments)


def test_words_that_are_no_overrides_get_a_hint():
    assert "Did you mean plan?" in refusal("pln")
    assert "--config-name mine.yaml" in refusal("mine.yaml")
    assert "without dashes" in refusal("--lr", "3")
    assert "nowhere is not a folder" in refusal("--config-dir", "nowhere")
    assert "--multirun" in refusal("-m")
