"""What SGLang makes of typed settings: the values that it derives, and what it refuses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from audit_lib.model.gpus import Gpu
from audit_lib.model.releases import FLAGS, NAMES, Era, Release, Row, flag_of, rows
from audit_lib.model.settings import ServerSettings
from audit_lib.model.shape import ModelShape
from audit_lib.model.situation import Facts, filled_in, holds, platform, situation, strains
from audit_lib.words import Words

WORDS = Words(__file__, "notes.toml")

DP_CONSERVATIVENESS = 0.3
"""Under DP attention SGLang multiplies the conservativeness by this, and divides the chunk."""
_AITER_SHARE, _AITER_CONTEXT = 0.85, 8192
_DSPARK_BLOCK = 7
_NOT_SETTINGS = ("speculation", "decode_backend")
_MIB = 1024


def resolve(
    settings: ServerSettings, release: Release, gpu: Gpu | None, model: ModelShape | None
) -> ServerSettings:
    """The settings as a server started with them would report them.

    What depends on a GPU or model that is not known stays unset. Settings that are already
    resolved only have their gaps filled.
    """
    args, facts, typed = dict(settings.args), situation(settings, gpu, model), not settings.resolved
    for row in _defaults(release.era, facts["platform"], facts["attention"], facts["role"]):
        if holds(row, facts):
            unset = {k: v for k, v in row.get("fill", {}).items() if facts.get(k) in (None, "auto")}
            for key, value in (unset | row.get("force", {}) if typed else unset).items():
                args[key] = facts[key] = filled_in(value, facts)
    for key in _NOT_SETTINGS:
        args.pop(key, None)
    result = replace(settings, args=args, resolved=True)  # What follows goes on filling `args`.
    if result.speculation:
        args["speculative_num_draft_tokens"] = _draft_tokens(result)
    if typed and result.attn_dp > 1:
        _divide_over_ranks(result, args)
    gpu = gpu if settings.device == "cuda" else None
    if gpu:
        _size_for_gpu(settings, result, args, release, gpu)
    if release.has("budget_follows_chunk") and (chunk := result.positive("chunked_prefill_size")):
        args["max_prefill_tokens"] = max(chunk, result.positive("max_prefill_tokens") or 0)
    fraction = settings.mem_fraction
    if fraction is None and gpu:
        fraction = default_fraction(result, release, gpu, model)
    if fraction and (typed or settings.mem_fraction is None):
        args["mem_fraction_static"] = fraction * fraction_scale(result, model)
    return result


@cache
def _defaults(era: Era, kind: str | None, attention: str | None, role: str) -> list[Row]:
    """The rows that these facts leave in play, since a search resolves thousands of settings."""
    fixed = {"platform": kind, "attention": attention, "role": role}
    return [
        row
        for row in rows("defaults", era)
        if holds({"when": {k: v for k, v in row.get("when", {}).items() if k in fixed}}, fixed)
    ]


def _draft_tokens(settings: ServerSettings) -> int:
    stated, steps = (settings.positive(f"speculative_num_{n}") for n in ("draft_tokens", "steps"))
    if settings.speculation == "dspark":
        return stated or (settings.positive("speculative_dspark_block_size") or _DSPARK_BLOCK) + 1
    if steps and settings.positive("speculative_eagle_topk") == 1:
        return (stated if settings.speculation == "dflash" else None) or steps + 1
    return stated or (steps or 3) + 1


def _divide_over_ranks(settings: ServerSettings, args: dict[str, Any]) -> None:
    if chunk := settings.positive("chunked_prefill_size"):
        args["chunked_prefill_size"] = max(1, chunk // settings.attn_dp)
    typed = args.get("schedule_conservativeness")
    typed = typed if isinstance(typed, int | float) else 1
    args["schedule_conservativeness"] = typed * DP_CONSERVATIVENESS


def _size_for_gpu(
    given: ServerSettings, result: ServerSettings, args: dict[str, Any], release: Release, gpu: Gpu
) -> None:
    """The prefill chunk and the largest graph. Only a cap that was typed moves the latter."""
    size = next(r for r in rows("sizes", release.era)[0]["rows"] if gpu.memory_gib < r["under_gib"])
    if args.get("chunked_prefill_size") is None:
        args["chunked_prefill_size"] = size["chunk"] // result.attn_dp
    if result.largest_graph is None:
        graph = size.get("graph_small_tp", size["graph"]) if result.tp < 4 else size["graph"]
        if release.has("graphs_follow_cap"):
            graph = given.cap_per_rank or graph
        elif release.has("graphs_under_cap"):
            graph = min(graph, given.positive("max_running_requests") or graph)
        args["cuda_graph_max_bs"] = graph


def fraction_scale(settings: ServerSettings, model: ModelShape | None) -> float:
    """What SGLang multiplies the memory fraction by, whether that was typed or derived."""
    if settings.word("attention_backend") != "aiter":
        return 1
    context = settings.positive("context_length") or (model.context_length if model else None)
    honoured = settings.env.get("SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION") == "1"
    return 1 if honoured or (context and context <= _AITER_CONTEXT) else _AITER_SHARE


def default_fraction(
    settings: ServerSettings, release: Release, gpu: Gpu, model: ModelShape | None
) -> float:
    """What SGLang's own formula leaves for weights and caches, under these resolved settings."""
    total = gpu.memory_gib * _MIB
    if release.has("memory_by_formula"):
        reserve = _reserve_mib(settings, release, gpu, model)
    else:
        reserve = _early_reserve_gib(settings, gpu) * _MIB
    if settings.speculation:
        reserve += sum(row["gib"] for row in rows("draft_reserve", release.era)) * _MIB
    return max(0.001, round(1 - reserve / total, 3)) * _vision_share(settings, release, model)


def _vision_share(settings: ServerSettings, release: Release, model: ModelShape | None) -> float:
    """A model that can read images gets less, by the size of its encoder against ViT-L's."""
    text_only = settings.args.get("language_only") or settings.args.get("language_model_only")
    if not (model and model.vision) or text_only or model.attention == "compressed":
        return 1
    if settings.role == "decode" and release.has("decode_without_vision"):
        return 1
    layers, width = model.vision
    return 0.95 * min(1.05, max(0.8, 1.1 - 0.1 * layers * width**2 / (24 * 1024**2)))


def _early_reserve_gib(settings: ServerSettings, gpu: Gpu) -> float:
    ranks = settings.tp * settings.pp
    by_memory = ((35, 2.8 + ranks / 10), (90, 9.5 + ranks / 2), (160, 12 + ranks / 2))
    reserve = next((gib for under, gib in by_memory if gpu.memory_gib < under), 32)
    return reserve + 4 * (settings.attn_dp > 1)


def _reserve_mib(
    settings: ServerSettings, release: Release, gpu: Gpu, model: ModelShape | None
) -> float:
    """For activations, graphs and communication buffers."""
    role = settings.role if release.has("memory_by_role") else "unified"
    graph, ranks = settings.largest_graph or 0, settings.attn_dp
    graphs = not (release.has("memory_by_role") and settings.graphs_disabled)
    chunk = settings.positive("chunked_prefill_size")
    tokens = chunk * ranks if chunk else settings.positive("max_prefill_tokens") or 0
    if role == "decode":
        tokens = (settings.positive("max_running_requests") or graph) * settings.draft_tokens
    reserve = 512 + 1.5 * max(tokens, 2048) + 128 * settings.tp * settings.pp + 2 * graph * graphs
    if ranks > 1 and role != "prefill":
        reserve += graph * ranks * (4.5 if graph > 300 else 3)
    if release.has("prefill_graphs") and role != "decode" and platform(settings, gpu) != "rocm":
        reserve += _prefill_graphs_mib(settings, release, model, tokens)
    if gpu.memory_gib > 60:
        reserve = max(reserve, 10 * _MIB)
    deepep = release.has("memory_by_role") and settings.all_to_all == "deepep"
    return reserve + 2 * _MIB * (deepep and graphs)


def _prefill_graphs_mib(
    settings: ServerSettings, release: Release, model: ModelShape | None, tokens: int
) -> float:
    off = ("disable_prefill_cuda_graph", "disable_piecewise_cuda_graph", "enable_two_batch_overlap")
    attention = model.attention if model else "mla"
    if any(map(settings.args.get, off)) or settings.pp > 1 or attention == "compressed":
        return 0
    if attention != "gqa" and not release.has("mla_prefill_graphs"):
        return 0
    if settings.word("attention_backend") == "trtllm_mla" and release.has(
        "trtllm_mla_reserves_less"
    ):
        return 0
    if model and (model.state or model.vision) and attention == "mla":
        return 0
    if not release.has("memory_by_role") and (settings.attn_dp > 1 or settings.all_to_all):
        return 0
    # Without MLA it is 8 MiB for each captured size, of which 50 reach 4,096 tokens.
    sizes = 50 + (tokens // settings.attn_dp - 4096) / 512
    return (8 * sizes if attention == "gqa" else 1536) + _MIB * (settings.all_to_all == "deepep")


@dataclass(frozen=True)
class Breach:
    """A rule that some settings break. `mends` are the rule's remedies that suit them."""

    why: str
    mends: tuple[Row, ...] = ()
    facts: Mapping[str, Any] | None = None


def breaches(
    settings: ServerSettings, release: Release, gpu: Gpu | None, model: ModelShape | None
) -> list[Breach]:
    facts = strains(settings, resolve(settings, release, gpu, model), gpu, model)
    found = [_breach(row, facts) for row in rows("refusals", release.era) if holds(row, facts)]
    typed = () if settings.resolved else map(flag_of, settings.args)
    unknown = [flag for flag in typed if flag in FLAGS and not release.accepts(flag)]
    name = NAMES[release.era]
    return [Breach(WORDS("releases.no_flag", version=name, flag=flag)) for flag in unknown] + found


def _breach(row: Row, facts: Facts) -> Breach:
    mends = tuple(mend for mend in row.get("mends", ()) if holds(mend, facts))
    return Breach(row["why"].format_map(facts), mends, facts)


def refusals(
    settings: ServerSettings, release: Release, gpu: Gpu | None, model: ModelShape | None
) -> list[str]:
    """Why SGLang would stop on these settings, or why they would undo their own purpose."""
    return [breach.why for breach in breaches(settings, release, gpu, model)]
