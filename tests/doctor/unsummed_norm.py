"""A `model.spec` whose norm forgets that each tensor rank sees only some positions."""

from launcher.model.layers.norms import Norm
from launcher.model.spec import layer_spec


class UnsummedNorm(Norm):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.weight.sequence_parallel = False


def spec(config):
    found = layer_spec(config)
    found.submodules.pre_mlp_layernorm = UnsummedNorm
    return found
