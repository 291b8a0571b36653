"""A plugin whose Llama has the fault that FAULT names."""

import os

from launcher.families import register_family
from launcher.families.llama import Llama

FAULTS = {"rope": {"rope_theta": 50000.0}, "dropped key": {"norm_epsilon": 1e-6}}


@register_family
class FaultyLlama(Llama):
    model_type = "llama"
    architecture = "LlamaForCausalLM"

    def read_config(self, config, shape):
        return FAULTS[os.environ["FAULT"]]
