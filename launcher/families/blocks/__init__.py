"""The kinds of block that a layer is made of, one module each."""

from launcher.families.blocks.attention import AttentionBlock
from launcher.families.blocks.base import Block
from launcher.families.blocks.delta_net import DeltaNetBlock
from launcher.families.blocks.experts import ExpertsBlock
from launcher.families.blocks.latent_attention import LatentAttentionBlock
from launcher.families.blocks.mlp import MlpBlock
from launcher.families.blocks.norm import NormBlock

__all__ = [
    "AttentionBlock",
    "Block",
    "DeltaNetBlock",
    "ExpertsBlock",
    "LatentAttentionBlock",
    "MlpBlock",
    "NormBlock",
]
