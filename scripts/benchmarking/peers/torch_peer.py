from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from qgen.runtime import host

torch.set_num_threads(host.thread_count())


def materialised(q, k, v, scale, hidden=None):
    """With the group folded into the query length, so that K and V are read once."""
    scores = (q * scale).reshape(*k.shape[:2], -1, q.shape[-1]) @ k.mT
    return torch.softmax(scores if hidden is None else scores.masked_fill_(hidden, -torch.inf), -1) @ v


def attention(race, work):
    for name in work.dtypes:
        dtype = getattr(torch, name)
        q, k, v = (torch.from_numpy(values).to(dtype) for values in (work.q, work.k, work.v))
        folded = q.reshape(1, work.kv_heads, -1, work.dim)
        hidden = torch.ones(work.queries, work.tokens, dtype=torch.bool).triu(1).repeat(work.gqa, 1)
        forms = {"matmul": partial(materialised, q, scale=work.scale, hidden=hidden if work.causal else None)}
        if work.causal:
            forms["SDPA"] = partial(sdpa, q, is_causal=True, enable_gqa=True)
        elif work.latent_dim:  # Its flash kernel needs a V as wide as K.
            forms["SDPA, folded"] = lambda k, v, folded=folded: sdpa(folded, k, k)
        else:
            forms["SDPA, folded"] = partial(sdpa, folded)
        for form, call in forms.items():
            make = partial(lambda call, k, v: partial(call, *work.copy_of(k, v, torch.clone)), call, k, v)
            work.enter_peer(race, f"PyTorch {name} {form}", make, 8 * dtype.itemsize)


def quantize(race, work):
    if work.bits == 8:
        x = torch.from_numpy(work.x.view("i2")).view(torch.bfloat16)
        codes = x.to(torch.float8_e4m3fn)
        call = partial(codes.copy_, x) if work.encodes else partial(torch.empty_like(x).copy_, codes)
        work.enter_peer(race, "PyTorch fp8_e4m3", call, lambda result: result)
