"""GPU utilisation, memory and power while the server was under load."""

from collections.abc import Sequence

import polars as pl
from polars import col

from audit_lib.evidence.telemetry import GpuTelemetry
from audit_lib.measure.serving.load import Load
from audit_lib.measure.serving.results import DeviceUse, GpuUse
from audit_lib.words import Words

WORDS = Words(__file__)

_BUSY_PCT = 5
_FEWEST_SAMPLES = 5
_SAME_CAPTURE_OVERLAP = 0.5


def measure_gpus(files: Sequence[GpuTelemetry], load: Load | None) -> GpuUse | None:
    if not files:
        return None
    samples = _one_table(files)
    during = col("time_s").is_between(load.start_s, load.end_s) if load else None
    if during is not None and samples.filter(during)["time_s"].n_unique() >= _FEWEST_SAMPLES:
        window, loaded = "episode", during
    elif (samples["utilisation_pct"] >= _BUSY_PCT).any():
        busy = (col("utilisation_pct") >= _BUSY_PCT).fill_null(False)
        window = "busy"
        turn = col("round")
        loaded = turn.is_between(turn.filter(busy).min(), turn.filter(busy).max()).over("file")
    else:
        window, loaded = "idle", pl.lit(True)
    samples = samples.with_columns(round=pl.int_range(pl.len()).over("file", "device"))
    samples = samples.with_columns(loaded=loaded.fill_null(False)).drop("round")
    devices = _devices(samples)
    busy_shares = [d.utilisation for d in devices if d.utilisation is not None]
    watts = [device.power_w for device in devices if device.power_w is not None]
    return GpuUse(
        devices=devices,
        window=WORDS(f"window.{window}"),
        seconds=_seconds_covered(samples.filter("loaded")),
        utilisation=sum(busy_shares) / len(busy_shares) if busy_shares else None,
        power_w=sum(watts) if watts and len(watts) == len(devices) else None,
        samples=samples,
    )


def _seconds_covered(samples: pl.DataFrame) -> float | None:
    """Time that several files cover counts once."""
    files = samples.group_by("file").agg(start=col("time_s").min(), end=col("time_s").max())
    begins = pl.max_horizontal("start", col("end").cum_max().shift())
    seconds: float = files.sort("start").select((col("end") - begins).clip(0).sum()).item()
    return seconds or None


def _one_table(files: Sequence[GpuTelemetry]) -> pl.DataFrame:
    """Files of one layout that cover the same time are different nodes. Those that follow each
    other are the same GPUs, as are files of different layouts: another tool's view of them.
    """
    tables, taken = [], list[tuple[object, int, float, float]]()
    for file in files:
        layout = (file.tool, [count > 0 for count in file.samples.count().row(0)])
        start, end = file.samples.select(col("time_s").min(), b=col("time_s").max()).row(0)
        start, end = (0, 1) if start is None else (start, end)
        busy_nodes = {
            node
            for other, node, begins, ends in taken
            if other == layout
            and min(end, ends) - max(start, begins)
            >= _SAME_CAPTURE_OVERLAP * min(end - start, ends - begins)
        }
        node = min(set(range(len(files))) - busy_nodes)
        taken.append((layout, node, start, end))
        tables.append(file.samples.with_columns(file=pl.lit(file.file), node=pl.lit(node + 1)))
    label = pl.format("node {} GPU {}", "node", "device")
    return (
        pl.concat(tables)
        .with_columns(device=pl.when(col("node").max() > 1).then(label).otherwise("device"))
        .drop("node")
    )


def _devices(samples: pl.DataFrame) -> tuple[DeviceUse, ...]:
    def loaded(name: str) -> pl.Expr:
        return col(name).filter("loaded")

    rows = samples.group_by("device", maintain_order=True).agg(
        name=col("name").drop_nulls().first(),
        samples=col("loaded").sum(),
        utilisation=loaded("utilisation_pct").mean() / 100,
        whole_file_utilisation=col("utilisation_pct").mean() / 100,
        memory_activity=loaded("memory_activity_pct").mean() / 100,
        sm_activity=loaded("sm_activity_pct").mean() / 100,
        tensor_activity=loaded("tensor_activity_pct").mean() / 100,
        peak_memory_mib=loaded("memory_used_mib").max(),
        memory_total_mib=col("memory_total_mib").max(),
        power_w=loaded("power_w").mean(),
        throttled_share=loaded("throttled").mean(),
    )
    return tuple(DeviceUse(**row) for row in rows.to_dicts())
