"""The page of recipes and named shapes, from the files in conf/."""

import re

import yaml

from launcher.cli.hydra.config_files import shipped_folder
from launcher.cli.recipes import shipped_recipes
from launcher.planning.plan import make_plan
from launcher.reference.markdown import shell_block, table, with_code
from launcher.schema import Config

INTRODUCTION = """\
# Recipes

A recipe is a ready config for one job. Name it, give it your data, and override any key:

```sh
python -m launcher experiment=lora_cpu dataset.path=my.json train.epochs=1 run_dir=out
python -m launcher plan experiment=moe_64gpu --device-memory 80GB
```

To make your own, copy a file of `conf/experiment/` [under a new name](../guides/configs.md).
This page is generated from those files by `python -m launcher.reference`.

"Fits" means that [`plan`](../guides/planning.md) estimates at most 90% of that memory on each
device. No recipe has run on a GPU or an NPU, and no learning rate was tuned for its recipe, so try
a short run first. A recipe that pretrains takes the model's shape with new weights."""
COMMANDS_INTRODUCTION = """\
## Each recipe's command

Those with `hydra/launcher=slurm` need the `slurm` extra. [Clusters](../guides/clusters.md) shows
other ways to start on several nodes."""
SHAPES_INTRODUCTION = """\
## Named shapes

`model=NAME` gives the shape of a published model, with new weights. It needs `tokenizer.path`, or
it trains on bytes. `model.vocab_size=null` fits the embedding to your tokenizer:

```sh
python -m launcher plan model=qwen3_600m model.vocab_size=null tokenizer.path=my-tokenizer
```

Rope is the published model's after its context was extended, and `model.rope_scaling=null` removes
the scaling. Multi-token prediction is off until you add `model.mtp.num_layers=1`. The counts
include the embedding and the output layer, which some publishers leave out."""
SHAPE_COMMENT = re.compile(r"# The shape of (.+), with new weights\.")


def _shapes() -> str:
    shapes = []
    for path in shipped_folder().glob("model/*.yaml"):
        text = path.read_text(encoding="utf-8")
        if published := SHAPE_COMMENT.match(text):
            plan = make_plan(Config(model=yaml.safe_load(text)), "cpu")
            shapes.append((plan.parameters, path.stem, published[1]))
    rows = [(f"`model={name}`", model, f"{count:,}") for count, name, model in sorted(shapes)]
    return table(("Choice", "Published model", "Parameters"), rows)


def recipes_page() -> str:
    recipes = shipped_recipes()
    rows = [
        (f"[`{each.name}`](#{each.name})", each.purpose, each.hardware, each.status)
        for each in recipes
    ]
    parts = [INTRODUCTION, table(("`experiment=`", "What it does", "Fits", "Status"), rows)]
    parts += [SHAPES_INTRODUCTION, _shapes(), COMMANDS_INTRODUCTION]
    for each in recipes:
        notes = with_code("\n".join([f"{each.purpose}.", *each.notes]))
        parts += [f"### {each.name}", notes, shell_block(each.commands)]
    return "\n\n".join(parts) + "\n"
