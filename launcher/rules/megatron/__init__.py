"""The `megatron` section: which of TransformerConfig's fields a config may set, and to what end."""

from launcher.rules.megatron.checking import check_fields
from launcher.rules.megatron.consequences import inherited_fields, unexportable_fields

__all__ = ["check_fields", "inherited_fields", "unexportable_fields"]
