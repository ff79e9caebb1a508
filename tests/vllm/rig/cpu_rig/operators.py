"""The bookkeeping operators of vLLM's CPU build, as far as greedy decoding without drafts needs them.

`rows` gives each request of a batch its row in the runner's tables, and `offsets` its tokens in the batch.
"""

import itertools

import torch


def operator(function):
    setattr(torch.ops._C, function.__name__, function)


def spans(rows, offsets):
    tokens = itertools.starmap(slice, itertools.pairwise(offsets.tolist()))
    return [(row, span) for row, span in zip(rows.tolist(), tokens, strict=False) if row >= 0]


@operator
def init_cpu_memory_env(nodes):
    """There are no NUMA nodes to bind."""


@operator
def gather_block_table_cpu(tables, out, rows, counts, padded_rows):
    out[: len(rows)] = tables[rows.long()]
    out[len(rows) : padded_rows] = 0


@operator
def compute_slot_mapping_cpu(tables, slots, rows, offsets, positions, page_size, is_enabled, padding):
    slots.fill_(padding)
    if is_enabled:
        for row, span in spans(rows, offsets):
            slots[span] = tables[row, positions[span] // page_size].long() * page_size + positions[span] % page_size


@operator
def prepare_prefill_inputs_cpu(ids, next_ids, rows, offsets, all_ids, prompt_lens, computed):
    for row, span in spans(rows, offsets):
        begin = int(computed[row])
        if begin < prompt_lens[row]:
            end = begin + span.stop - span.start
            ids[span] = all_ids[row, begin:end]
            next_ids[..., row] = all_ids[row, end] if end < prompt_lens[row] else 0


@operator
def prepare_pos_seq_lens_cpu(rows, offsets, computed, positions, seq_lens):
    seq_lens.zero_()
    seq_lens[: len(rows)] = computed[rows.long()] + offsets[: len(rows) + 1].diff()
    for row, span in spans(rows, offsets):
        positions[span] = computed[row] + torch.arange(span.stop - span.start)


@operator
def combine_sampled_and_draft_tokens_cpu(ids, rows, last_ids, offsets, seq_lens, prompt_lens, drafts, _, logits, new):
    assert logits == len(rows) and new == 1, "the rig has no drafts"
    rows, ends = rows.long(), offsets[1 : len(rows) + 1].long() - 1
    is_decoding = seq_lens[: len(rows)] > prompt_lens[rows]
    ids[ends[is_decoding]] = last_ids[rows[is_decoding], 0].to(ids.dtype)
    return ends


@operator
def post_update_cpu(rows, computed, last_ids, histograms, sampled, counts, rejected, offsets, all_ids, total_lens):
    for request, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        if offsets is not None:
            computed[row] += offsets[request + 1] - offsets[request]
        if counts[request]:
            token = int(sampled[request, 0])
            all_ids[row, total_lens[row]] = last_ids[row] = token
            total_lens[row] += 1
            if histograms is not None:
                histograms[row, token] += 1


@operator
def gumbel_sample_cpu(logits, rows, temperatures, *_):
    assert not temperatures[rows.long()].any(), "the rig is greedy"
    return logits.argmax(-1)
