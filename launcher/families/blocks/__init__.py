"""The kinds of block that a layer is made of, one module each."""

from launcher.families.blocks.attention import AttentionBlock
from launcher.families.blocks.base import Block, Copies, Keeping, linear
from launcher.families.blocks.experts import ExpertsBlock
from launcher.families.blocks.mlp import MlpBlock
from launcher.families.blocks.norm import NormBlock

__all__ = [
    "AttentionBlock",
    "Block",
    "Copies",
    "ExpertsBlock",
    "Keeping",
    "MlpBlock",
    "NormBlock",
    "linear",
]
