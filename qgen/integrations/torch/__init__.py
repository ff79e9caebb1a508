"""Attention as a PyTorch operator, in FlexAttention's form, and over a cache that is split between processes."""

from qgen.integrations.torch.custom_op import attention
from qgen.integrations.torch.flex import flex_attention
from qgen.integrations.torch.sharded import sharded_attention

__all__ = ["attention", "flex_attention", "sharded_attention"]
