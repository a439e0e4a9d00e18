"""Points from the scheduler's log, for evidence that holds no benchmark."""

from collections.abc import Sequence

from audit_lib.evidence.benchmark import Latency
from audit_lib.measure.points.point import WORDS, Point
from audit_lib.measure.serving import Episode, Server, Serving
from audit_lib.measure.serving.together import together


def points_from_logs(serving: Serving, variant: str) -> list[Point]:
    """One point for each load episode of the main server, with the servers that ran beside it."""
    main = serving.main
    if main is None:
        return []
    return [_from_episode(main, episode, serving.servers, variant) for episode in main.loaded]


def _from_episode(main: Server, episode: Episode, logged: Sequence[Server], variant: str) -> Point:
    load, servers = episode.whole, together(logged, main, episode)
    others = servers[1:]
    decoders = [server for server in servers if server.role != "prefill"]
    prefillers = [server for server in servers if server.role != "decode"]
    outputs = _rate(decoders, "output_tokens_per_s")
    inputs = _rate(prefillers, "input_tokens_per_s")
    requests = _rate(prefillers, "requests_per_s")
    timed = episode.steady if main.production else load
    per_token_ms = None
    if timed.token_ms and timed.decode_share:
        with_pauses = 1 + timed.prefill_stall_share / timed.decode_share
        per_token_ms = timed.token_ms * with_pauses
    notes = []
    if factor := _load_factor(episode) if main.production else None:
        notes.append(WORDS("log.production", minutes=timed.duration_s / 60, factor=factor))
    if not (decoders and prefillers):
        notes.append(WORDS("log.one_pool", absent="prefill" if decoders else "decode"))
    return Point(
        id="",
        variant=variant,
        origin="log",
        files=tuple(file for server in servers for file in server.files),
        settings=main.settings,
        achieved_concurrency=sum(
            one.main.steady.in_flight for one in servers if one.main and one.role == main.role
        ),
        starts_s=(load.start_s,),
        preferred=episode is main.main,
        cold=episode.kind != "warm",
        notes=tuple(notes),
        duration_s=load.duration_s,
        mean_input_tokens=inputs / requests if inputs and requests else None,
        mean_output_tokens=outputs / requests if outputs and requests else None,
        cache_hit_share=next(
            (one.main.whole.cache_hit_share for one in prefillers if one.main), None
        ),
        accept_length=load.accept_length,
        input_tokens_per_s=inputs,
        output_tokens_per_s=outputs,
        steady_input_tokens_per_s=None if others else episode.steady.input_tokens_per_s,
        steady_output_tokens_per_s=None if others else episode.steady.output_tokens_per_s,
        load_factor=factor,
        tpot=Latency(mean=per_token_ms),
    )


def _load_factor(episode: Episode) -> float:
    field = "output_tokens_per_s" if episode.steady.output_tokens_per_s else "input_tokens_per_s"
    mean, busiest = getattr(episode.whole, field), getattr(episode.steady, field)
    return min(1, mean / busiest) if mean and busiest else 1


def _rate(servers: Sequence[Server], field: str) -> float | None:
    return sum(getattr(one.main.whole, field) or 0 for one in servers if one.main) or None
