"""MLX's attention over quantized K and V."""

from typing import Any

from qgen.arrays.libraries import view_of
from qgen.arrays.qtensor import QTensor
from qgen.ir import validate
from qgen.ops.attention import attention


def quantized_scaled_dot_product_attention(
    q: Any,
    k: Any,
    k_scales: Any,
    k_biases: Any,
    v: Any,
    v_scales: Any,
    v_biases: Any,
    *,
    scale: float,
    mask: Any = None,
    group_size: int = 64,
    bits: int = 4,
    backend: str | None = None,
) -> Any:
    """Attention over what `mlx.core.quantize` returns. `mask` is None, "causal", a bool array or an additive one."""
    format = f"affine{validate.integer('bits', bits, 2, 8)}_g{validate.integer('group_size', group_size, 16, 128)}"
    options: dict[str, Any] = {}
    if isinstance(mask, str):
        validate.one_of("mask", mask, ("causal",))
        options["causal"] = True
    elif mask is not None:
        options["mask" if view_of("mask", mask).dtype == "bool" else "bias"] = mask
    keys, values = QTensor(format, k, k_scales, k_biases), QTensor(format, v, v_scales, v_biases)
    return attention(q, keys, values, scale=scale, backend=backend, **options)
