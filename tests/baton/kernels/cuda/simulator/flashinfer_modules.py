"""Stand-ins for FlashInfer's compiled modules. Its wrappers, and all their checks, are real.

Like the kernels, these find lengths in the schedule that `plan` left in the device's workspace,
and pages in the buffer that `run` was given. So a replay without a plan goes wrong here too.
"""

import itertools
import math
import sys
from types import SimpleNamespace

import flashinfer
import torch
from flashinfer.mla._batch_mla._backends import _fa_common

from tests.baton.kernels.cuda.simulator.graphs import launch

CAUSAL, NHD, HND = 1, 0, 1


def _schedule(workspace, starts, page_starts, lengths):
    assert starts.dtype == page_starts.dtype == lengths.dtype == torch.int32
    words = torch.cat([starts, page_starts, lengths])
    workspace.view(torch.int32)[: len(words)] = words
    return [len(lengths)]


def _scheduled(workspace, info):
    rows, *_ = info
    return workspace.view(torch.int32)[: 3 * rows + 2].split([rows + 1, rows + 1, rows])


def _attend(schedule, pages, query, keys, values, scale, out, window_left=-1, lse=None):
    """keys, values: [pages, kv_heads, page_size, dim]. `lse` is in base 2."""
    starts, page_starts, lengths = (one.tolist() for one in schedule)
    assert starts[-1] == len(query)
    for row, (first, last) in enumerate(itertools.pairwise(starts)):
        own = pages[page_starts[row] : page_starts[row + 1]].long()
        length = lengths[row]
        key, value = (
            one[own].transpose(0, 1).flatten(1, 2)[:, :length].float() for one in (keys, values)
        )
        mask = torch.ones(last - first, length, dtype=torch.bool).tril(length - (last - first))
        if window_left >= 0:
            mask = mask.triu(length - (last - first) - window_left)
        if lse is not None:
            queries = query[first:last].unflatten(1, (len(key), -1)).float()
            scores = torch.einsum("qhgd,hkd->hgqk", queries, key).flatten(0, 1) * scale
            lse[first:last] = scores.masked_fill(~mask, -torch.inf).logsumexp(-1).T / math.log(2)
        out[first:last] = torch.nn.functional.scaled_dot_product_attention(
            query[first:last].transpose(0, 1).float(),
            key,
            value,
            mask,
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def _assert_loadable(*tensors):
    for tensor in tensors:
        assert tensor.stride(-1) == 1
        assert tensor.data_ptr() % 16 == 0
        lanes = 16 // tensor.element_size()
        assert all(stride % lanes == 0 and stride < 2**32 for stride in tensor.stride()[:-1])


class PagedModule:
    def __init__(self, backend, head_dim, windowed):
        self._backend = backend
        self.variant = backend, head_dim, windowed

    def build_and_load(self):
        return self

    def plan(self, scratch, workspace, pinned, starts, page_starts, lengths, *options):
        _tokens, _rows, heads, _kv_heads, _page, _graph, _dim, _dim, _causal, left, *_ = options
        return [*_schedule(workspace, starts, page_starts, lengths), left, heads]

    def paged_run(self, scratch, workspace, info, query, keys, values, *args):
        starts, page_starts, pages, last_page_lengths, out, lse, mask, layout, *options = args
        window_left = options[0]
        scale = options[-4] if self._backend == "fa2" else options[-3]
        assert (mask, layout) == (CAUSAL, HND)
        assert info[1] == window_left  # The plan splits only the window between SMs.
        assert self.variant[1:] == (query.shape[2], window_left >= 0)
        assert keys.stride() == values.stride()
        assert out.is_contiguous()
        _assert_loadable(query, keys, values, out)

        def kernel():
            schedule = _scheduled(workspace, info)
            lengths = (page_starts.diff() - 1) * keys.shape[2] + last_page_lengths
            assert all(map(torch.equal, schedule, (starts, page_starts, lengths)))
            _attend(schedule, pages, query, keys, values, scale, out, window_left, lse)

        launch(kernel)

    def ragged_run(self, scratch, workspace, info, query, keys, values, *args):
        starts, key_starts, out, lse, mask, layout, window_left, *options = args
        scale = options[-4] if self._backend == "fa2" else options[-3]
        assert (mask, layout, window_left, lse) == (CAUSAL, NHD, -1, None)
        assert (query.shape[2], values.shape[2]) == (self.variant[1], out.shape[2]) == (192, 128)
        assert query.shape[1] == keys.shape[1] == values.shape[1] == info[2]
        assert key_starts[-1] == len(keys) == len(values)
        assert out.is_contiguous()
        _assert_loadable(query, keys, values, out)

        def kernel():
            schedule = _scheduled(workspace, info)
            assert all(map(torch.equal, schedule, (starts, key_starts, key_starts.diff())))
            as_pages = torch.arange(len(keys)), query, keys[:, :, None], values[:, :, None]
            _attend(schedule, *as_pages, scale, out)
            if self._backend == "fa3":  # A row's last tile of values goes on into the next row.
                for first, last, end in zip(starts, starts[1:], key_starts[1:], strict=False):
                    out[first:last] += 0 * values[end : end + 127].sum(0)

        launch(kernel)


class LatentModule:
    def plan(self, scratch, workspace, pinned, starts, page_starts, lengths, heads, rank, causal):
        assert causal
        return _schedule(workspace, starts, page_starts, lengths)

    def run(self, scratch, workspace, info, query, query_rope, latents, key_rope, *args):
        pages, out, _, mask, heads, page_size, scale, _, latent_scale, key_scale, *_ = args
        assert (mask, heads, page_size) == (CAUSAL, query.shape[1], latents.shape[1])
        _assert_loadable(query, query_rope, latents, key_rope, out)

        def kernel():
            queries = torch.cat([query, query_rope], -1)
            values = latents.float()[:, None] * latent_scale
            keys = torch.cat([values, key_rope.float()[:, None] * key_scale], -1)
            _attend(_scheduled(workspace, info), pages, queries, keys, values, scale, out)

        launch(kernel)


def install(monkeypatch, capability, properties):
    def paged_module(backend, *options):
        query, cache, *_types, head_dim, _, _encoding, windowed, _cap, _sums, _scales = options
        assert backend == "fa2" or (capability == (9, 0) and head_dim <= 256 and query == cache)
        return PagedModule(backend, head_dim, windowed)

    facts = dict(
        get_compute_capability=lambda device: capability,
        get_device_properties=lambda device: properties,
        get_device_sm_count=lambda device: properties.multi_processor_count,
        is_sm90a_supported=lambda device: capability == (9, 0),
    )
    for name, module in list(sys.modules.items()):
        if name.startswith(("flashinfer.", "baton.kernels.cuda.")):
            for fact in facts.keys() & vars(module).keys():
                monkeypatch.setattr(module, fact, facts[fact])
    prefill = flashinfer.prefill
    monkeypatch.setattr(
        prefill, "get_batch_prefill_module", prefill.get_batch_prefill_module.__wrapped__
    )
    monkeypatch.setattr(prefill, "gen_batch_prefill_module", paged_module)
    monkeypatch.setattr(prefill, "_gen_batch_prefill_primary_module", paged_module)
    monkeypatch.setattr(
        prefill, "_gen_batch_prefill_independent_paged_module", lambda *options: SimpleNamespace()
    )
    latent = SimpleNamespace(build_and_load=LatentModule)
    monkeypatch.setattr(_fa_common, "gen_batch_mla_module", lambda *options: latent)
    for backend in ("fa2_backend", "fa3_backend"):
        module = sys.modules[f"{_fa_common.__package__}.{backend}"]
        monkeypatch.setattr(
            module, "get_batch_mla_module", _fa_common.get_batch_mla_module.__wrapped__
        )
