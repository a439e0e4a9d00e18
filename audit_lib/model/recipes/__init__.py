"""Each edit of a launch, made so that the server starts and the setting takes effect.

A recipe takes a deployment and the role of one pool, and gives an `Edit` or says why it is
`Refused`. Sizes are for one scheduler: under DP attention, for one attention rank.
"""

from audit_lib.model.recipes.batching import batch, cap, graphs, memory_fraction, overlap
from audit_lib.model.recipes.decoding import kv_fp8, speculation, weights
from audit_lib.model.recipes.edit import Edit, Refused, between, flags, valid
from audit_lib.model.recipes.experts import (
    all_to_all,
    eplb,
    expert_placement,
    expert_recorder,
    two_batch_overlap,
)
from audit_lib.model.recipes.layout import dp_attention, parallel, pd_pool, split
from audit_lib.model.recipes.prefill import (
    hierarchical_cache,
    mixed_chunk,
    prefill_chunk,
    prefill_delayer,
    prefill_pass,
    prefix_cache,
)

__all__ = [
    "Edit",
    "Refused",
    "all_to_all",
    "batch",
    "between",
    "cap",
    "dp_attention",
    "eplb",
    "expert_placement",
    "expert_recorder",
    "flags",
    "graphs",
    "hierarchical_cache",
    "kv_fp8",
    "memory_fraction",
    "mixed_chunk",
    "overlap",
    "parallel",
    "pd_pool",
    "prefill_chunk",
    "prefill_delayer",
    "prefill_pass",
    "prefix_cache",
    "speculation",
    "split",
    "two_batch_overlap",
    "valid",
    "weights",
]
