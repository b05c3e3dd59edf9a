"""A stand-in for the compiled launcher of TRT-LLM's attention, under FlashInfer's real function.

The kernel's source isn't published. Like it, this reads whole tiles of keys, through the page
table, and only gives no weight to those past a row's end. So a NaN there spreads.
"""

from types import SimpleNamespace

import torch
from flashinfer.mla._batch_mla._backends import trtllm_gen_backend

from tests.baton.kernels.cuda.simulator.graphs import launch

TILE = 128


def decode(out, _out_scales, query, keys, values, _workspace, counters, pages, lengths, *options):
    width, longest, score_scale, value_scale, _, _, _, rows, window, top_k, processors, *_ = options
    _, kv_heads, page_size, dim = keys.shape
    heads, rank = query.shape[1], out.shape[-1]
    assert keys is values
    assert (kv_heads, window, top_k) == (1, -1, 0)
    assert (dim, rank) in ((576, 512), (320, 256))
    assert query.dtype == keys.dtype in (torch.bfloat16, torch.float8_e4m3fn)
    assert query.shape == (rows * width, heads, dim)
    assert heads & (heads - 1) == 0  # Any number of heads in a block then divides them.
    assert pages.dtype == lengths.dtype == torch.int32
    assert all(one.is_contiguous() for one in (out, query, pages, lengths, keys[0]))
    assert keys.data_ptr() % 16 == keys.stride(0) * keys.element_size() % 16 == 0
    assert counters.nbytes >= 4 * max(rows * heads, processors)

    def kernel():
        assert not counters.any()
        for row, length in enumerate(lengths.tolist()):
            assert width <= length <= longest
            read = length + -length % TILE
            entries = keys[pages[row, : read // page_size].long(), 0].flatten(0, 1).float()
            scores = query.unflatten(0, (rows, width))[row].float() @ entries.T * score_scale
            hidden = torch.ones(width, read, dtype=torch.bool).triu(length - width + 1)
            weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
            out[row] = weights @ entries[:, :rank] * value_scale

    launch(kernel)


def install(monkeypatch, capability):
    def module():
        assert capability in ((10, 0), (10, 3))
        return SimpleNamespace(trtllm_paged_attention_decode=decode)

    monkeypatch.setattr(trtllm_gen_backend, "get_trtllm_gen_fmha_module", module)
