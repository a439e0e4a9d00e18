"""Tell servers apart. Node logs, restarts and saved replies of one server are one server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.server_info import ServerInfo
from audit_lib.evidence.server_log.records import Launch, ServerLog, Startup
from audit_lib.model.gpus import GIB
from audit_lib.model.pool import Layout, Logged
from audit_lib.model.settings import Role, ServerSettings
from audit_lib.words import Words

WORDS = Words(__file__)

ROLES: tuple[Role, ...] = ("unified", "decode", "prefill")


@dataclass(frozen=True)
class Server:
    """One server, or one PD worker. `kv_dtype` and `quantization` are as it logged them.

    One that is known only from its launch command is not `reported`: its `settings` are then what
    SGLang would derive from the `typed` ones. One that reported may have a `pasted` command too.
    """

    settings: ServerSettings
    files: tuple[str, ...]
    logged: Logged
    accept_length: float | None = None
    kv_dtype: str | None = None
    quantization: str | None = None
    typed: ServerSettings | None = None
    reported: bool = True
    pasted: bool = False

    @property
    def role(self) -> Role:
        return self.settings.role

    @property
    def gpus(self) -> int:
        return self.settings.gpus

    @property
    def layout(self) -> Layout:
        return Layout.of_server(self.settings)


@dataclass(frozen=True, eq=False)
class _Sighting:
    """A server's settings as one launch in a log, or one saved reply, shows them."""

    settings: ServerSettings
    file: str
    launch: Launch | None = None
    reply: ServerInfo | None = None

    @property
    def batches(self) -> int:
        return len(self.launch.lines) if self.launch else 0

    @property
    def span(self) -> tuple[float, float] | None:
        return self.launch.span_s if self.launch else None

    @property
    def address(self) -> str:
        args = self.settings.args
        several_nodes = (self.settings.positive("nnodes") or 1) > 1
        shared = args.get("dist_init_addr") if several_nodes else None
        return str(shared or f"{args.get('host')}:{args.get('port')}")

    @property
    def launch_id(self) -> tuple[str, str]:
        """Replicas in containers share an address, but each draws its own seed."""
        one_node = (self.settings.positive("nnodes") or 1) == 1
        return self.address, str(self.settings.args.get("random_seed") if one_node else None)

    @property
    def shape(self) -> tuple[str, str, int]:
        layout = Layout.of_server(self.settings)
        return str(self.settings.args.get("model_path")), str(layout), layout.gpus


def find_servers(
    evidence: Evidence, priced: Sequence[ServerSettings] = ()
) -> tuple[tuple[Server, ...], list[str]]:
    """The servers that ran together, the one that decodes first; and what was left in doubt.

    Of a server's several launches, that with the `priced` settings counts; else the busiest.
    """
    sightings = sorted(_sightings(evidence), key=lambda s: (s.settings not in priced, -s.batches))
    groups: list[list[_Sighting]] = []
    cautions: list[str] = []
    for role in ROLES:
        groups += _same_servers([s for s in sightings if s.settings.role == role], cautions)
    if groups and groups[0][0].settings.role == "unified" != groups[-1][0].settings.role:
        groups = [group for group in groups if group[0].settings.role == "unified"]
        cautions.append(WORDS("servers.mixed"))
    return tuple(map(_server, groups)), list(dict.fromkeys(cautions))


def _sightings(evidence: Evidence) -> Iterator[_Sighting]:
    for log in evidence.of(ServerLog):
        for launch in log.launches:
            if launch.settings:
                yield _Sighting(launch.settings, log.file, launch=launch)
    for reply in evidence.of(ServerInfo):
        yield _Sighting(reply.settings, reply.file, reply=reply)


def _same_servers(sightings: Sequence[_Sighting], cautions: list[str]) -> list[list[_Sighting]]:
    groups: list[list[_Sighting]] = []
    for seen in sightings:
        same_launch = (g for g in groups if any(s.launch_id == seen.launch_id for s in g))
        group = next(same_launch, None) or next(
            (g for g in groups if not any(_ran_beside(seen, other) for other in g)), None
        )
        if group is None:
            if groups and groups[0][0].shape != seen.shape:
                cautions.append(
                    WORDS("servers.side_by_side", file=seen.file, first=groups[0][0].file)
                )
            groups.append([seen])
        elif group[0].shape != seen.shape:
            cautions.append(
                WORDS(
                    "servers.other_shape",
                    file=seen.file,
                    layout=seen.shape[1],
                    first=group[0].file,
                    first_layout=group[0].shape[1],
                )
            )
        else:
            if all(other.address != seen.address for other in group) and not seen.span:
                cautions.append(WORDS("servers.other_address", file=seen.file, first=group[0].file))
            group.append(seen)
    return groups


def _ran_beside(one: _Sighting, other: _Sighting) -> bool:
    if one.span and other.span:
        return max(one.span[0], other.span[0]) < min(one.span[1], other.span[1])
    return one.settings.role != "unified" and one.address != other.address


def _server(group: Sequence[_Sighting]) -> Server:
    """Takes its figures from the first launch, and from replies that this launch gave."""
    main = next((s for s in group if not s.settings.positive("node_rank")), group[0])
    own = [seen for seen in group if seen.launch_id == main.launch_id]
    reply = next((seen.reply for seen in own if seen.reply), None)
    startup = main.launch.startup if main.launch else Startup()
    version = next((seen.settings.version for seen in group if seen.settings.version), None)
    command = reply and reply.settings.args.get("launch_command")
    args = {**main.settings.args, "launch_command": command} if command else main.settings.args
    return Server(
        settings=replace(main.settings, args=args, version=version),
        files=tuple(dict.fromkeys(seen.file for seen in group)),
        logged=_logged(startup, reply),
        accept_length=_accept_length(main.launch, reply),
        kv_dtype=next((pool.dtype for pool in startup.kv_pools), None),
        quantization=next((weights.quantization for weights in startup.weights), None),
    )


def _logged(startup: Startup, reply: ServerInfo | None) -> Logged:
    rank = reply.ranks[0] if reply and reply.ranks else None
    tokens = (
        startup.kv_pool_tokens
        or next((pool.tokens for pool in startup.kv_pools), None)
        or (reply.kv_pool_tokens if reply else None)
    )
    weights_gib = sum(w.size_gib for w in startup.weights) or (rank and rank.weights_gib)
    kv_gib = sum(pool.size_gib for pool in startup.kv_pools) or (rank and rank.kv_gib)
    # Sizes are printed to two decimals, which says little about a pool under 1 GiB.
    per_token = kv_gib * GIB / tokens if kv_gib and kv_gib >= 1 and tokens else None
    return Logged(
        weight_bytes=weights_gib * GIB if weights_gib else None,
        kv_bytes_per_token=startup.kv_bytes_per_token or per_token,
        kv_tokens=tokens,
        free_bytes=startup.free_gpu_gib * GIB if startup.free_gpu_gib else None,
        cap=startup.max_running_requests or (reply.max_running_requests if reply else None),
        largest_graph=max(
            startup.graph_batches or (reply.graph_batches if reply else ()), default=None
        ),
        state_slots=getattr(startup, "state_slots", None),
    )


def _accept_length(launch: Launch | None, reply: ServerInfo | None) -> float | None:
    mean = pl.col("accept_length").filter(pl.col("accept_length") >= 1).mean()
    if logged := launch and launch.batches.select(mean).collect().item():
        return float(logged)
    lengths = [rank.accept_length for rank in (reply.ranks if reply else ())]
    usable = [length for length in lengths if length and length >= 1]
    return sum(usable) / len(usable) if usable else None
