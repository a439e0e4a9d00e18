"""What is deployed: the servers, the GPUs, the price and the model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.collect import collect
from audit_lib.evidence.launch_command import LaunchCommand
from audit_lib.evidence.model_config import ModelConfig, QuantConfig
from audit_lib.evidence.telemetry.records import GpuTelemetry
from audit_lib.evidence.trace import Trace
from audit_lib.measure.setup import commands, deployed, pools
from audit_lib.measure.setup.result import Origin, Setup
from audit_lib.measure.setup.servers import Server, find_servers
from audit_lib.model.deployment import Deployment
from audit_lib.model.gpus import GPUS, Gpu, custom_gpu, find_gpu
from audit_lib.model.memory import memory_fit
from audit_lib.model.pool import WIDEST_PLAIN_TP, Layout, Pool
from audit_lib.model.precision import Precision
from audit_lib.model.releases import infer_release
from audit_lib.model.settings import ServerSettings
from audit_lib.model.shape import ModelShape
from audit_lib.params import Variant
from audit_lib.params.scope import Hardware, Model
from audit_lib.private import is_withheld
from audit_lib.words import Words

__all__ = ["Origin", "Server", "Setup", "changed_deployment", "resolve_setup", "with_own_count"]

WORDS = Words(__file__)


def resolve_setup(
    variant: Variant, evidence: Evidence, priced: Sequence[ServerSettings] = ()
) -> Setup:
    """The params say what is paid for, and a server's own settings say how it runs."""
    hardware, plan = variant.hardware, variant.model
    servers, costly = find_servers(evidence, priced)
    cautions: list[str] = []
    typed = commands.typed_servers(variant, evidence, costly)
    first = next(iter(servers or typed), None)
    device = _device(first)
    gpu_name, gpu = _gpu(hardware, evidence, device, costly)
    if gpu_name and not gpu and device == "GPU":
        cautions.append(WORDS("gpu.unknown", name=gpu_name, known=", ".join(GPUS)))
    model = _model(plan, evidence, cautions)
    settings = first.settings if first else ServerSettings({})
    release = infer_release(settings.args, settings.version, variant.sglang_version)
    if servers:
        servers = commands.beside_reported(servers, typed, release, gpu, model, costly)
    else:
        servers = commands.as_started(typed, release, gpu, model, cautions)
    gpus, gpus_origin = _count(variant, evidence, servers, costly)
    servers = commands.repeated(servers, gpus)
    layout, layout_origin = _layout(plan, servers, gpus, model, gpu)
    setup = Setup(
        servers=servers,
        device=device,
        gpu=gpu,
        gpu_name=gpu_name,
        gpus=gpus,
        gpus_per_node=hardware.gpus_per_node or _per_node(servers, gpu),
        price=hardware.price_per_gpu_hour,
        model=model,
        model_name=_model_name(servers, model),
        layout=layout,
        release=release,
    )
    setup = _with_pools(setup, plan, cautions)
    origins: dict[str, Origin] = {
        "gpu": _origin(gpu_name, hardware.gpu or hardware.spec)
        if gpu_name or device == "GPU"
        else "evidence",
        "gpus": gpus_origin,
        "price": _origin(setup.price, setup.price),
        "model": _origin(model, plan.config),
        "layout": layout_origin,
        "weights": "unknown",
        "kv_cache": "unknown",
    }
    if setup.pool:
        origins |= pools.precision_origins(plan, servers[0] if servers else None)
    return replace(
        setup,
        deployment=deployed.deployment(setup, plan),
        origins=origins,
        cautions=tuple(dict.fromkeys(costly + cautions)),
        cost_cautions=tuple(dict.fromkeys(costly)),
    )


def changed_deployment(base: Setup, base_variant: Variant, change: Variant) -> Deployment | None:
    """A change without evidence: its base, with the change's own keys laid over it.

    None if neither has a layout, or if the change's hardware.count cannot hold one server.
    """
    old, new = base_variant.hardware, change.hardware
    own = resolve_setup(change, Evidence())
    gpu = base.gpu if (old.gpu, old.spec) == (new.gpu, new.spec) else own.gpu
    model = base.model if base_variant.model.config == change.model.config else own.model
    per_node = new.gpus_per_node or (base.gpus_per_node if gpu == base.gpu else None)
    # A price that is only inherited belongs to the base's GPU.
    unpriced = gpu != base.gpu and old.price_per_gpu_hour == new.price_per_gpu_hour
    target = replace(own, gpu=gpu, model=model, gpus_per_node=per_node)
    return deployed.changed(
        base.deployment, replace(target, price=None) if unpriced else target, base_variant, change
    )


def with_own_count(
    change: Variant, evidence: Evidence, base: Evidence, base_variant: Variant | None = None
) -> Variant:
    """A count or a launch command that a change only inherits gives way to its own servers."""

    def counted(variant: Variant, count: int | None) -> Variant:
        hardware = variant.hardware.model_copy(update={"count": count})
        return variant.model_copy(update={"hardware": hardware})

    def taken(variant: Variant, files: Evidence) -> int | None:
        servers = find_servers(files)[0] or commands.typed_servers(variant, files, [])
        return _count(counted(variant, None), files, servers, [])[0]

    relaunched = change.launch != (base_variant.launch if base_variant else None)
    if not relaunched and (find_servers(evidence)[0] or evidence.of(LaunchCommand)):
        change = change.model_copy(update={"launch": None})
    stated = change.hardware.count
    if not (stated and change.inherits_count):
        return change
    before, after = taken(base_variant or change, base), taken(change, evidence)
    if relaunched and after:
        return counted(change, after * max(1, stated // before) if before else None)
    differs = after and (after > stated or before == stated != after)
    return counted(change, None) if differs else change


def _origin(value: object, from_params: object) -> Origin:
    return "unknown" if value is None else "params" if from_params else "evidence"


def _device(server: Server | None) -> str:
    device = server.settings.device if server else "cuda"
    return {"cuda": "GPU", "cpu": WORDS("gpu.cpu_device")}.get(device, device.upper())


def _gpu_names(evidence: Evidence) -> Counter[str]:
    """Traces come first: telemetry can cover other GPUs than the server's."""
    traced = [trace.gpu_name for trace in evidence.of(Trace) if trace.gpu_name]
    sampled = [record.gpu_name for record in evidence.of(GpuTelemetry) if record.gpu_name]
    return Counter(_table_name(name) for name in traced or sampled)


def _table_name(name: str) -> str:
    gpu = find_gpu(name)
    return gpu.name if gpu else name


def _gpu(
    hardware: Hardware, evidence: Evidence, device: str, cautions: list[str]
) -> tuple[str | None, Gpu | None]:
    seen = _gpu_names(evidence)
    if hardware.spec:
        own_name = hardware.gpu or next(iter(seen), device)
        return own_name, custom_gpu(own_name, hardware.spec)
    if device != "GPU":
        if hardware.gpu and find_gpu(hardware.gpu):
            cautions.append(WORDS("gpu.other_device", name=hardware.gpu, device=device))
            return None, None
        return hardware.gpu, None
    name = _table_name(hardware.gpu) if hardware.gpu else None
    if name and (others := sorted(set(seen) - {name})):
        cautions.append(WORDS("gpu.other_name", name=name, others=", ".join(others)))
    if not name and len(seen) > 1:
        cautions.append(WORDS("gpu.several", names=" and ".join(sorted(seen))))
    elif not name:
        name = next(iter(seen), None)
    return name, GPUS.get(name or "")


def _count(
    variant: Variant, evidence: Evidence, servers: Sequence[Server], cautions: list[str]
) -> tuple[int | None, Origin]:
    stated, plan = variant.hardware.count, variant.model
    roles = {server.role for server in servers}
    in_use = sum(server.gpus for server in servers)
    worlds = {trace.world_size for trace in evidence.of(Trace) if trace.world_size}
    if len(roles) == 1 and roles != {"unified"}:
        if not stated or stated <= in_use:
            cautions.append(WORDS("count.one_pool", role=servers[0].role, in_use=in_use))
        return (stated, "params") if stated else (None, "unknown")
    origin: Origin = "evidence"
    if not servers and plan.layout:
        layouts = filter(None, (plan.layout, plan.prefill_layout))
        in_use, origin = sum(Layout.planned(layout).gpus for layout in layouts), "params"
    elif not servers and len(worlds) == 1:
        in_use = max(worlds)
    elif not servers and worlds and not stated:
        sizes = " and ".join(map(str, sorted(worlds)))
        cautions.append(WORDS("count.several_groups", sizes=sizes))
    typed = bool(servers) and not servers[0].reported
    if stated and in_use and stated != in_use and not (typed and stated % in_use == 0):
        source = WORDS("count.by_layout") if origin == "params" else WORDS("count.by_evidence")
        source = WORDS("count.by_command") if typed else source
        layout = f" ({servers[0].layout})" if len(servers) == 1 else ""
        cautions.append(
            WORDS("count.differs", source=source, in_use=in_use, layout=layout, stated=stated)
        )
    if typed and not servers[0].files:
        origin = "params"
    return (stated, "params") if stated else (in_use, origin) if in_use else (None, "unknown")


def _per_node(servers: Sequence[Server], gpu: Gpu | None) -> int | None:
    settings = servers[0].settings if servers else None
    if settings and (nodes := settings.positive("nnodes")):
        on_each = max(1, settings.gpus // nodes)
        return on_each if nodes > 1 else max(on_each, gpu.per_node if gpu else 0)
    return gpu.per_node if gpu else None


def _model(plan: Model, evidence: Evidence, cautions: list[str]) -> ModelShape | None:
    named = _named_configs(plan.config) if plan.config else evidence
    configs = named.of(ModelConfig)
    if plan.config and not configs:
        cautions.append(WORDS("model.unreadable", name=plan.config.name))
    if len({config.shape for config in configs}) > 1:
        names = ", ".join(config.file for config in configs)
        cautions.append(WORDS("model.several", names=names))
        return None
    shape, schemes = configs[0].shape if configs else None, named.of(QuantConfig)
    schemes = schemes or evidence.of(QuantConfig)
    if shape and schemes and shape.precision == Precision():
        return replace(shape, precision=schemes[0].precision(shape.layers))
    return shape


def _named_configs(path: Path) -> Evidence:
    config = path / "config.json" if path.is_dir() else path
    beside = config.with_name("hf_quant_config.json")
    return collect(
        [config, beside] if config.name == "config.json" and beside.exists() else [config]
    )


def _model_name(servers: Sequence[Server], model: ModelShape | None) -> str | None:
    path = servers[0].settings.args.get("model_path") if servers else None
    path = None if is_withheld(path) or "$" in str(path) else path
    name = path.rstrip("/").split("/snapshots/")[0].rsplit("/")[-1] if isinstance(path, str) else ""
    return name or (model.name if model else None)


def _layout(
    plan: Model,
    servers: Sequence[Server],
    gpus: int | None,
    model: ModelShape | None,
    gpu: Gpu | None,
) -> tuple[Layout | None, Origin]:
    if servers:
        return _with_replicas(servers[0], servers), "evidence" if servers[0].files else "params"
    if plan.layout:
        return Layout.planned(plan.layout), "params"
    if gpus and model and model.heads:
        tp = math.gcd(gpus, model.heads, gpus if gpus <= WIDEST_PLAIN_TP else WIDEST_PLAIN_TP)
        copies = Layout(tp, replicas=gpus // tp)
        pool = pools.planned_pool(model, gpu, copies, plan) if gpu and model.weights else None
        split = pool and not memory_fit(pool).fits
        return Layout(tp, pp=gpus // tp) if split else copies, "assumed"
    return None, "unknown"


def _with_replicas(server: Server, servers: Sequence[Server]) -> Layout:
    alike = sum((other.role, other.layout) == (server.role, server.layout) for other in servers)
    return replace(server.layout, replicas=server.layout.replicas * alike)


def _with_pools(setup: Setup, plan: Model, cautions: list[str]) -> Setup:
    model, gpu, layout = setup.model, setup.gpu, setup.layout
    if model is None or model.weights is None:
        cautions += model.notes if model else ()
        return setup
    if gpu is None or layout is None:
        return setup
    gpu = deployed.on_nodes(gpu, setup.gpus_per_node) or gpu

    def running(server: Server | None) -> Pool | None:
        if server is None:
            return None
        own_layout = _with_replicas(server, setup.servers)
        return pools.running_pool(model, gpu, own_layout, plan, server, cautions)

    if setup.servers:
        pool = running(setup.server("unified") or setup.server("decode"))
        prefill = pool if setup.server("unified") else running(setup.server("prefill"))
    else:
        pool = prefill = pools.planned_pool(model, gpu, layout, plan)
        if plan.prefill_layout:
            prefill = pools.planned_pool(model, gpu, Layout.planned(plan.prefill_layout), plan)
    if model.precision is None and pool is None:
        cautions.append(WORDS("model.unknown_scheme"))
    if pool and not pool.logged.kv_bytes_per_token:
        cautions += model.notes
    planned = pools.with_plan(pool, plan) if pool and setup.reported else None
    if planned:
        cautions.append(WORDS("model.planned"))
    return replace(setup, pool=pool, prefill_pool=prefill, planned=planned)
