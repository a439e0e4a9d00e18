"""From a config.json to a model's shape, for each family whose arithmetic is known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from audit_lib.model.precision import checkpoint_precision
from audit_lib.model.shape import Attention, Cache, ModelShape, State, Weights
from audit_lib.words import Words

WORDS = Words(__file__, "notes.toml")

_MAX_LAYERS = 10_000
_MAX_SIZE = 10**10

# Row sizes in bytes, from SGLang's pool configurator.
_SPARSE_FP8_ROW, _INDEXER_ROW, _V4_ROW = 656, 132, 584
_V41_FP4_ROW, _V41_INDEXER_ROW = 288, 68
# The size of a sliding-window pool against the full one: --swa-full-tokens-ratio by default.
_WINDOW_POOL_SHARE, _V4_WINDOW_POOL_SHARE = 0.8, 0.1
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "moe_k", "moe_top_k")


def _whole(value: Any) -> Any:
    """61.0 and "61" are 61."""
    digits = isinstance(value, str) and value.isdecimal() and len(value) < 12
    return int(value) if digits or (isinstance(value, float) and value.is_integer()) else value


class _Config:
    """Sizes by any of their names. A missing one is a KeyError, unless it has a default."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = {name: _whole(value) for name, value in fields.items()}

    def __call__(self, *names: str, default: int | None = None) -> int:
        for name in names:
            value = self.fields.get(name)
            if type(value) is int and 0 < value < _MAX_SIZE:
                return value
        if default is None:
            raise KeyError(names[0])
        return default

    def each(self, name: str) -> list[Any]:
        value = self.fields.get(name)
        return value if isinstance(value, list) else []

    def sizes(self, name: str) -> list[int]:
        values = self.each(name)
        if not values or not all(type(v) is int and 0 <= v < _MAX_SIZE for v in values):
            raise KeyError(name)
        return values


@dataclass(frozen=True)
class _Mixer:
    """The attention of all layers: parameters split by head, parameters copied, and caches."""

    kind: Attention
    split: int
    copied: int
    caches: tuple[Cache, ...]
    notes: tuple[str, ...] = ()
    tables: int = 0
    prefill_layers: int | None = None
    state: State | None = None


def _gqa(c: _Config, layers: int) -> _Mixer:
    hidden, heads = c("hidden_size"), c("num_attention_heads")
    kv_heads, size = c("num_key_value_heads", default=heads), c("head_dim", default=hidden // heads)
    flops, window = 4 * heads * size, c("sliding_window", default=0)
    sliding = c.each("layer_types")[:layers].count("sliding_attention")
    if not c.each("layer_types") and window and c.fields.get("use_sliding_window", True):
        sliding = layers
    full = Cache(layers - sliding, 2 * size, flops, flops, kv_heads)
    recent = replace(full, layers=sliding, limit=window or None)
    if window and full.layers:
        recent = replace(recent, stored=_WINDOW_POOL_SHARE, window=True)
    caches = tuple(cache for cache in (full, recent) if cache.layers)
    return _Mixer("gqa", layers * 2 * hidden * size * (heads + kv_heads), 0, caches)


def _mla(c: _Config, layers: int, sparse: bool = False) -> _Mixer:
    hidden, heads, latent = c("hidden_size"), c("num_attention_heads"), c("kv_lora_rank")
    rope, nope, value = c("qk_rope_head_dim"), c("qk_nope_head_dim"), c("v_head_dim")
    q_rank = c("q_lora_rank", default=0)
    copied = hidden * (q_rank + latent + rope)
    split = heads * ((q_rank or hidden) * (nope + rope) + latent * (nope + value) + value * hidden)
    cache = Cache(
        layers,
        latent + rope,
        decode_flops=2 * heads * (2 * latent + rope),
        prefill_flops=2 * heads * (nope + rope + value),
        limit=c("index_topk") if sparse else None,
        fp8_bytes=_SPARSE_FP8_ROW if sparse else None,
    )
    if not sparse:
        return _Mixer("mla", layers * split, layers * copied, (cache,))
    index_heads, index_size = c("index_n_heads"), c("index_head_dim")
    indexed = layers - c.each("indexer_types")[:layers].count("shared")
    indexers = indexed * (q_rank * index_heads * index_size + hidden * (index_size + index_heads))
    caches = (cache, _indexer(c, indexed, 1, _INDEXER_ROW))
    return _Mixer("sparse_mla", layers * split, layers * copied + indexers, caches)


def _sparse_mla(c: _Config, layers: int) -> _Mixer:
    return _mla(c, layers, sparse=True)


def _indexer(c: _Config, layers: int, ratio: int, row_bytes: int) -> Cache:
    size = c("index_head_dim")
    flops = 2 * c("index_n_heads") * size
    return Cache(layers, size, flops, flops, ratio=ratio, fixed_bytes=row_bytes)


def _compressed_rows(
    c: _Config, layers: int, ratio: int, limit: int | None, stored: float = 1.0
) -> Cache:
    flops = 4 * c("num_attention_heads") * c("head_dim")
    return Cache(layers, c("head_dim"), flops, flops, 1, ratio, limit, stored, _V4_ROW)


def _window_rows(c: _Config, layers: int) -> Cache:
    rows = _compressed_rows(c, layers, 1, c("sliding_window"), _V4_WINDOW_POOL_SHARE)
    return replace(rows, window=True)


def _v4_projections(c: _Config) -> tuple[int, int]:
    """One layer's query and grouped output projections, and its shared down-projections."""
    hidden, q_rank, o_rank = c("hidden_size"), c("q_lora_rank"), c("o_lora_rank")
    width = c("num_attention_heads") * c("head_dim")
    split = width * (q_rank + o_rank) + c("o_groups") * o_rank * hidden
    return split, hidden * (q_rank + c("head_dim"))


def _v4(c: _Config, layers: int) -> _Mixer:
    ratios = c.sizes("compress_ratios")[:layers]
    if set(ratios) - {0, 4, 128}:
        raise KeyError("compress_ratios")
    fine, coarse = ratios.count(4), ratios.count(128)
    split, copied = _v4_projections(c)
    hidden, size, index_size = c("hidden_size"), c("head_dim"), c("index_head_dim")
    indexer = c("index_n_heads") * (c("q_lora_rank") * index_size + hidden)
    compressors = fine * (4 * hidden * (size + index_size) + indexer) + coarse * 2 * hidden * size
    caches = (
        _window_rows(c, layers),
        _compressed_rows(c, fine, 4, c("index_topk")),
        _indexer(c, fine, 4, _INDEXER_ROW),
        _compressed_rows(c, coarse, 128, None),
    )
    note = WORDS("families.v4")
    return _Mixer("compressed", layers * split, layers * copied + compressors, caches, (note,))


def _v41(c: _Config, layers: int) -> _Mixer:
    ratios = c.sizes("compress_ratios")[:layers]
    sources, indexed = c.sizes("kv_source_layer_ids"), c.sizes("index_source_layer_ids")
    split, copied = _v4_projections(c)
    caches = [_window_rows(c, layers)]
    for ratio in sorted(set(ratios) - {0}):
        users = [layer for layer, its in enumerate(ratios) if its == ratio]
        owners = len(set(users) & set(sources))
        rows = _compressed_rows(c, len(users), ratio, c("index_topk"), owners / len(users))
        caches.append(replace(rows, fp4_bytes=_V41_FP4_ROW))
        caches.append(_indexer(c, owners, ratio, _V41_INDEXER_ROW))
    indexers = len(indexed) * c("q_lora_rank") * c("index_n_heads") * c("index_head_dim")
    tables = c.sizes("engram_num_embeddings") if c.each("engram_num_embeddings") else []
    note = WORDS("families.v41")
    return _Mixer(
        "compressed",
        layers * split,
        layers * copied + indexers,
        tuple(caches),
        (note,),
        tables=sum(tables) * c("engram_head_dim", default=0),
        prefill_layers=min(layers, max(sources)) or layers,
    )


def _state(layers: int, heads: int, key: int, value: int, convolved: int, kernel: int) -> State:
    """An FP32 matrix for each head, and the last BF16 inputs of a short convolution."""
    matrix = heads * key * value
    return State(layers, layers * (4 * matrix + 2 * convolved * (kernel - 1)), layers * 8 * matrix)


def _gated_delta(c: _Config, layers: int) -> _Mixer:
    """Gated DeltaNet layers, with gated GQA in every few."""
    listed = c.each("layer_types")[:layers].count("full_attention")
    full = listed or layers // c("full_attention_interval")
    hidden, heads, linear = c("hidden_size"), c("linear_num_value_heads"), layers - full
    key, value = c("linear_key_head_dim"), c("linear_value_head_dim")
    convolved = 2 * c("linear_num_key_heads") * key + heads * value
    projections = linear * hidden * (convolved + 2 * heads * (value + 1))
    gates = full * hidden * c("num_attention_heads") * c("head_dim")
    state = _state(linear, heads, key, value, convolved, c("linear_conv_kernel_dim"))
    mixer = _gqa(c, full)
    return replace(mixer, split=mixer.split + gates + projections, state=state)


def _kimi_linear(c: _Config, layers: int) -> _Mixer:
    """Kimi Delta Attention layers, with MLA in every few."""
    fields = c.fields.get("linear_attn_config")
    delta = _Config(fields if isinstance(fields, Mapping) else {})
    full = len(delta.sizes("full_attn_layers"))
    hidden, heads, size = c("hidden_size"), delta("num_heads"), delta("head_dim")
    width, linear = heads * size, max(0, layers - full)
    low_rank = size * (hidden + width)
    gate = hidden * width if delta.fields.get("use_full_rank_gate") else low_rank
    added = linear * (4 * hidden * width + low_rank + gate)
    if c.fields.get("mla_use_output_gate"):
        added += full * hidden * c("num_attention_heads") * c("v_head_dim")
    state = _state(linear, heads, size, size, 3 * width, delta("short_conv_kernel_size"))
    mixer = _mla(c, full)
    return replace(mixer, split=mixer.split + added, state=state)


# By `model_type`. A family that is not listed gets no arithmetic, however like these it looks.
_FAMILIES: dict[str, Callable[[_Config, int], _Mixer]] = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), _mla),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), _sparse_mla),
    **dict.fromkeys(("deepseek_v4", "deepseek_ref"), _v4),
    **dict.fromkeys(("deepseek_v41", "deepseek_v41_text"), _v41),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text"), _gqa),
    **dict.fromkeys(("deepseek", "glm4_moe", "gpt_oss", "minimax_m2", "mixtral", "olmoe"), _gqa),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"), _gqa),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _gated_delta),
    "kimi_linear": _kimi_linear,
}


def model_shape(config: Mapping[str, Any]) -> ModelShape:
    """Raises ValueError unless the config gives a usable number of layers."""
    text = config.get("text_config")
    c = _Config({**config, **text} if isinstance(text, Mapping) else config)
    layers = c("num_hidden_layers", default=0)
    if not 0 < layers <= _MAX_LAYERS:
        raise ValueError("num_hidden_layers is missing or out of range")
    family = str(c.fields.get("model_type") or "untyped")
    experts = c(*_EXPERTS, default=0)
    moe_layer_ids = _moe_layer_ids(c, layers) if experts else ()
    try:
        mixer = _family(c, family)(c, layers)
        weights = _weights(c, mixer, layers, len(moe_layer_ids), experts)
    except KeyError as missing:
        key = missing.args[0] if family in _FAMILIES else None
        note = WORDS.first("families.unknown", family=family, key=key)
        mixer = _Mixer("unknown", 0, 0, (), (note,))
        weights = None
    names = config.get("architectures")
    return ModelShape(
        name=str(names[0]) if isinstance(names, list) and names else family,
        attention=mixer.kind,
        layers=layers,
        moe_layer_ids=moe_layer_ids,
        routed_experts=experts,
        top_k=min(experts, c(*_TOP_K, default=0)),
        expert_groups=c("n_group", default=1),
        hidden=c("hidden_size", default=0),
        heads=c("num_attention_heads", default=0),
        mtp_layers=c("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0),
        prefill_layers=mixer.prefill_layers or layers,
        weights=weights,
        caches=mixer.caches,
        precision=checkpoint_precision(c.fields),
        notes=mixer.notes,
        state=mixer.state,
        context_length=c("max_position_embeddings", default=0) or None,
        vision=_vision(config.get("vision_config")),
    )


def _vision(config: object) -> tuple[int, int] | None:
    """As SGLang reads it, with the sizes of ViT-L for those that go by other names."""
    if not isinstance(config, Mapping):
        return None
    c = _Config(config)
    layers = c("num_hidden_layers", "vt_num_hidden_layers", default=24)
    return layers, c("hidden_size", "vt_hidden_size", default=1024)


def _family(c: _Config, model_type: str) -> Callable[[_Config, int], _Mixer]:
    """Converted V3.2 and V4 checkpoints can keep V3's type; their own fields give them away."""
    family = _FAMILIES[model_type]
    if family is _mla and c.each("compress_ratios"):
        return _v4
    return _sparse_mla if family is _mla and c("index_topk", default=0) else family


def _moe_layer_ids(c: _Config, layers: int) -> tuple[int, ...]:
    first, dense = c("first_k_dense_replace", default=0), c.each("mlp_only_layers")
    every = c("moe_layer_freq", default=1)
    step = c("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    flags = c.each("moe_layer_freq") or [kind != "dense" for kind in c.each("mlp_layer_types")]
    if isinstance(pattern := c.fields.get("hybrid_override_pattern"), str):
        flags = [letter == "E" for letter in pattern]
    return tuple(
        layer
        for layer in range(first, layers)
        if layer % every == 0 and (layer + 1) % step == 0 and layer not in dense
        if layer >= len(flags) or flags[layer]
    )


def _weights(c: _Config, mixer: _Mixer, layers: int, moe_layers: int, experts: int) -> Weights:
    hidden, dense_layers = c("hidden_size"), layers - moe_layers
    width = c("moe_intermediate_size", "intermediate_size") if experts else 0
    shared = c("n_shared_experts", "num_shared_experts", default=0) * width or c(
        "shared_expert_intermediate_size", "shared_intermediate_size", default=0
    )
    if experts:
        c(*_TOP_K)
    # Latent experts work on a narrower vector, projected down before them and up after.
    latent = c("routed_expert_hidden_size", default=0)
    return Weights(
        attention=mixer.split,
        attention_copied=mixer.copied,
        dense_mlp=dense_layers and dense_layers * 3 * hidden * c("intermediate_size"),
        shared_experts=moe_layers * hidden * (3 * shared + 2 * latent),
        router=moe_layers * hidden * experts,
        expert=3 * (latent or hidden) * width,
        embedding=hidden * c("vocab_size"),
        head=hidden * c("vocab_size"),
        tied=c.fields.get("tie_word_embeddings") is True,
        tables=mixer.tables,
    )
