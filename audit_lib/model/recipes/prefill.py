"""How prompts are read, and which of them are remembered."""

from audit_lib.model.deployment import Deployment
from audit_lib.model.recipes.edit import (
    ALREADY,
    WORDS,
    Edit,
    Flags,
    Refused,
    flags,
    refused,
    running,
)
from audit_lib.model.settings import Role
from audit_lib.model.situation import round_up


def prefill_chunk(deployment: Deployment, role: Role, tokens: int) -> Edit | Refused:
    """The most tokens in one rank's prefill pass. SGLang divides the flag over the ranks."""
    now = running(deployment, role)
    if now.role == "decode":
        return refused("no_prefill")
    tokens = round_up(tokens, now.positive("page_size") or 1)
    budget = now.positive("max_prefill_tokens") or tokens
    if tokens == now.positive("chunked_prefill_size") and tokens <= budget:
        return ALREADY
    wanted: Flags = {"--chunked-prefill-size": tokens * now.attn_dp}
    if tokens > budget and not deployment.release.has("budget_follows_chunk"):
        wanted["--max-prefill-tokens"] = tokens
    return flags(deployment, role, wanted)


def prefill_pass(deployment: Deployment, role: Role, tokens: int) -> Edit | Refused:
    """Room for that many tokens in a pass, without cutting prompts that are whole today."""
    now = running(deployment, role)
    chunk = now.args.get("chunked_prefill_size")
    if now.role != "decode" and isinstance(chunk, int) and not 0 < chunk <= tokens:
        if (now.positive("max_prefill_tokens") or 0) > tokens:
            return ALREADY
        budget: Flags = {"--max-prefill-tokens": tokens + 1}
        return flags(deployment, role, budget, notes=[WORDS("notes.budget")])
    return prefill_chunk(deployment, role, tokens)


def mixed_chunk(deployment: Deployment, role: Role) -> Edit | Refused:
    now = running(deployment, role)
    if now.role != "unified":
        return refused("unified_only")
    if now.args.get("chunked_prefill_size") == -1:
        return refused("no_chunks")
    return flags(deployment, role, {"--enable-mixed-chunk": True})


def prefill_delayer(deployment: Deployment, role: Role) -> Edit | Refused:
    return flags(deployment, role, {"--enable-prefill-delayer": True})


def prefix_cache(deployment: Deployment, role: Role) -> Edit | Refused:
    if deployment.workers(role).settings.role == "decode":
        return refused("no_prefill")
    return flags(deployment, role, {}, ["--disable-radix-cache"])


def hierarchical_cache(deployment: Deployment, role: Role) -> Edit | Refused:
    if deployment.workers(role).settings.role == "decode":
        return refused("no_prefill")
    return flags(deployment, role, {"--enable-hierarchical-cache": True})
