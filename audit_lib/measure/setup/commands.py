"""Servers as launch commands describe them: `launch` in the params, or a script in the evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from audit_lib.errors import ParamsError
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.launch_command import LaunchCommand
from audit_lib.measure.setup.servers import ROLES, Server
from audit_lib.model import rules
from audit_lib.model.flags import FlagValue, misspelt
from audit_lib.model.gpus import Gpu
from audit_lib.model.pool import Layout, Logged
from audit_lib.model.releases import Release, flag_of
from audit_lib.model.scripts import LIMITS, servers_in
from audit_lib.model.settings import ADDRESS, ServerSettings
from audit_lib.model.shape import ModelShape
from audit_lib.model.typed import as_typed, beyond_rebuilding
from audit_lib.params import Variant
from audit_lib.params.scope import Model
from audit_lib.private import is_withheld
from audit_lib.words import Words

WORDS = Words(__file__)

_KV_TYPES = {"bf16": "bf16", "fp8": "fp8_e4m3", "fp4": "fp4_e2m1"}
# Settings that have several spellings.
_NOT_COMPARED_STARTS = ("cuda_graph", "disable_cuda", "disable_decode_cuda", "enable_dp_att")
_MOST_COPIES = 4096


def typed_servers(variant: Variant, evidence: Evidence, cautions: list[str]) -> tuple[Server, ...]:
    """One for each server that the commands start, the one that decodes first."""
    listed: list[tuple[ServerSettings, tuple[str, ...]]] = []
    if variant.launch:
        listed = [(settings, ()) for settings in _stated(variant)]
    for script in () if listed else evidence.of(LaunchCommand):
        listed += [(settings, (script.file,)) for settings in script.servers]
    first_nodes = [one for one in listed if not one[0].positive("node_rank")] or listed[:1]
    servers: dict[tuple[Any, ...], Server] = {}
    for settings, files in first_nodes:
        settings = settings.edited(plan_flags(variant.model, settings))
        where = ("host", "port", "dist_init_addr")
        kept = servers.setdefault(
            (settings.role, *(str(settings.args.get(key)) for key in where)),
            Server(settings, files, Logged(), typed=settings, reported=False),
        )
        if kept.settings.args != settings.args:
            cautions.append(WORDS("command.one_address"))
    found = sorted(servers.values(), key=lambda server: ROLES.index(server.role))
    if found and found[0].role == "unified" != found[-1].role:
        cautions.append(WORDS("command.mixed"))
        return tuple(server for server in found if server.role == "unified")
    return tuple(found)


def _stated(variant: Variant) -> list[ServerSettings]:
    key = f"changes: {variant.name}: launch" if variant.based_on else "launch"
    try:
        found = servers_in(variant.launch or "")
    except ValueError as error:
        raise ParamsError(f"{key}: {error}.") from None
    if not found:
        raise ParamsError(
            f"{key}: give SGLang's flags, such as --tp-size 8, or the whole command with "
            "`sglang.launch_server` or `sglang serve` in it."
        )
    return found


def plan_flags(plan: Model, settings: ServerSettings) -> dict[str, FlagValue]:
    """What the params under `model` say, and the settings do not."""
    flags: dict[str, FlagValue] = {}
    if plan.kv_cache and "kv_cache_dtype" not in settings.args:
        flags["--kv-cache-dtype"] = _KV_TYPES[plan.kv_cache]
    if plan.mem_fraction and "mem_fraction_static" not in settings.args:
        flags["--mem-fraction-static"] = plan.mem_fraction
    return flags


def as_started(
    typed: Sequence[Server],
    release: Release,
    gpu: Gpu | None,
    model: ModelShape | None,
    cautions: list[str],
) -> tuple[Server, ...]:
    """The servers with the settings that they would report."""
    for server in typed:
        found = rules.refusals(server.settings, release, gpu, model)
        found += _doubts(server.settings)
        cautions += (WORDS("command.check", why=why) for why in found)
        if "config" in server.settings.args:
            cautions.append(WORDS("command.config_file"))
    return tuple(replace(s, settings=rules.resolve(s.settings, release, gpu, model)) for s in typed)


def _doubts(typed: ServerSettings) -> Iterator[str]:
    for key, value in typed.args.items():
        if meant := misspelt(flag_of(key)):
            yield WORDS("command.misspelt", flag=flag_of(key), meant=meant)
        if key in LIMITS and isinstance(value, str):
            yield WORDS("command.variable", flag=flag_of(key))


def beside_reported(
    servers: Sequence[Server],
    typed: Sequence[Server],
    release: Release,
    gpu: Gpu | None,
    model: ModelShape | None,
    cautions: list[str],
) -> tuple[Server, ...]:
    """What a server reported wins. A command adds its variables, and pools that left no log."""
    found = []
    for server in servers:
        settings = server.settings
        if command := next((one.settings for one in typed if one.role == server.role), None):
            settings = replace(settings, env=command.env, program=command.program)
            expected = rules.resolve(command, release, gpu, model)
            if differences := _differences(command, expected, settings):
                cautions.append(WORDS("command.differs", differences="; ".join(differences)))
        own = as_typed(settings, release, gpu, model)
        if command:
            own = replace(own, args={**own.args, **beyond_rebuilding(command, settings)})
        found.append(replace(server, settings=settings, typed=own, pasted=command is not None))
    roles = {server.role for server in servers}
    if "unified" not in roles:
        unseen = [one for one in typed if one.role not in (*roles, "unified")]
        found += as_started(unseen, release, gpu, model, [])
    return tuple(sorted(found, key=lambda server: ROLES.index(server.role)))


def _differences(
    command: ServerSettings, expected: ServerSettings, reported: ServerSettings
) -> list[str]:
    pairs: dict[str, tuple[Any, Any]] = {
        flag_of(key): (expected.args.get(key), reported.args[key])
        for key in command.args
        if key in reported.args
        and key not in (*ADDRESS, "tp_size", "dp_size", "ep_size", "attn_dp_size")
        and not key.startswith(_NOT_COMPARED_STARTS)
    }
    pairs[WORDS("command.layout")] = Layout.of_server(expected), Layout.of_server(reported)
    if command.largest_graph and reported.largest_graph:
        pairs[WORDS("command.largest_graph")] = command.largest_graph, reported.largest_graph
    return [
        WORDS("command.difference", name=name, typed=_shown(typed), own=_shown(own))
        for name, (typed, own) in pairs.items()
        if _shown(typed).lower() != _shown(own).lower()
        and not any(is_withheld(one) or isinstance(one, list | dict) for one in (typed, own))
        and "$" not in str(typed)
        and typed != "auto"
    ]


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else "off"
    return (
        f"{value:.3g}" if isinstance(value, float) and value % 1 else str(value).removesuffix(".0")
    )


def repeated(servers: Sequence[Server], gpus: int | None) -> tuple[Server, ...]:
    """A command says nothing of how often it is run, so it fills the GPUs that are paid for."""
    if not servers or any(server.reported for server in servers) or not has_both_phases(servers):
        return tuple(servers)
    times = min(_MOST_COPIES, max(1, (gpus or 0) // sum(server.gpus for server in servers)))
    return tuple(server for server in servers for _ in range(times))


def has_both_phases(servers: Sequence[Server]) -> bool:
    return {server.role for server in servers} not in ({"prefill"}, {"decode"})
