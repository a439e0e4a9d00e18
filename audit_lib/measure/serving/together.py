"""The servers that were up during one load, each measured over that same window."""

from collections.abc import Sequence
from dataclasses import replace

from audit_lib.measure.serving.results import Episode, Server
from audit_lib.measure.serving.stretches import load_between

_STARTED_TOGETHER_S = 900
_FATAL = ("crash", "out_of_memory")


def leading(servers: Sequence[Server]) -> list[Server]:
    """The servers with load that decode; without any, those that prefill."""
    loaded = [server for server in servers if server.loaded]
    return [server for server in loaded if server.role != "prefill"] or loaded


def together(servers: Sequence[Server], first: Server, episode: Episode) -> tuple[Server, ...]:
    """`first` with that episode as its `main`, then the other pools, replicas and idle workers."""
    others = [one for one in servers if one.name != first.name]
    up = [one for one in others if _was_up(one, first, episode, servers)]
    beside = (replace(one, main=_during(one, episode)) for one in up)
    return replace(first, main=episode, alone=not up), *beside


def _was_up(server: Server, first: Server, episode: Episode, servers: Sequence[Server]) -> bool:
    """An idle worker prints nothing, so it counts if it started with the others and never fell."""
    load, (start_s, end_s) = episode.whole, server.logged_s
    if any(one.whole.overlap_s(load.start_s, load.end_s) for one in server.loaded):
        return True
    same_kind = (server.role == "unified") == (first.role == "unified")
    if not same_kind or (server.role == first.role and server.gpus != first.gpus):
        return False
    if server.loaded:
        return start_s <= load.start_s and load.end_s <= end_s
    restarted = any(set(one.files) & set(server.files) for one in servers if one is not server)
    fell = restarted or any(notice.kind in _FATAL for notice in server.notices)
    with_others = abs(start_s - first.logged_s[0]) <= _STARTED_TOGETHER_S
    return bool(server.settings) and with_others and start_s < load.end_s and not fell


def _during(server: Server, window: Episode) -> Episode:
    whole, steady = (
        load_between(server.lines, server, load.start_s, load.end_s)
        for load in (window.whole, window.steady)
    )
    own = max(
        server.loaded,
        key=lambda episode: episode.whole.overlap_s(whole.start_s, whole.end_s),
        default=window,
    )
    return replace(window, number=own.number, kind=own.kind, whole=whole, steady=steady)
