"""What the server and its GPUs show during a load, written as evidence in the usual formats."""

import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, Generic, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import pynvml

from audit_lib.live.control import Control
from audit_lib.model.settings import ServerSettings
from audit_lib.words import Words

WORDS = Words(__file__)

_T = TypeVar("_T")
_MOST_SAMPLES = 128
_ENGINE = re.compile(r"^(?:sglang|vllm)[:_]", re.M)
_BULK = re.compile(r"^(?:# HELP|\w[\w:]*_bucket\{).*\n", re.M)
_LOAD_GAUGES = {
    "num_running_reqs": "num_running_reqs",
    "num_waiting_reqs": "num_queue_reqs",
    "num_used_tokens": "num_used_tokens",
    "token_usage": "token_usage",
}
_GPU_HEADER = (
    "timestamp, index, name, utilization.gpu [%], utilization.memory [%], memory.used [MiB], "
    "memory.total [MiB], power.draw [W], clocks_event_reasons.active"
)
# A serving GPU holds weights and a KV pool that fill most of it.
_SERVING_MEMORY_SHARE = 0.3


class Sampler(Generic[_T]):
    """Calls `take` from a thread. A long point keeps every other sample, and halves the rate."""

    def __init__(self, take: Callable[[], _T | None], interval_s: float) -> None:
        self.samples: list[_T] = []
        self._take, self._interval_s = take, interval_s
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._ended.wait(self._interval_s if self.samples else self._interval_s / 2):
            if (sample := self._take()) is None:
                return
            self.samples.append(sample)
            if len(self.samples) == _MOST_SAMPLES:
                del self.samples[::2]
                self._interval_s *= 2


def scrape(control: Control) -> str | None:
    """/metrics, or the scheduler's gauges from /v1/loads on a server launched without it."""
    reply = control.get("/metrics", 5)
    text = reply.content.decode(errors="replace") if reply is not None and reply.ok else ""
    if not _ENGINE.search(text):
        ranks = (control.get_json("/v1/loads", 5) or {}).get("loads")
        text = "\n".join(
            f'sglang:{name}{{dp_rank="{index}"}} {rank[key]}'
            for index, rank in enumerate(ranks if isinstance(ranks, list) else [])
            for key, name in _LOAD_GAUGES.items()
            if isinstance(rank, dict) and isinstance(rank.get(key), int | float)
        )
    return f"# SCRAPED_AT {time.time():.3f}\n{text.rstrip()}\n" if text else None


def brief_scrape(control: Control) -> str:
    """Histogram buckets matter only before and after the load, and are most of a scrape."""
    return _BULK.sub("", scrape(control) or "")


def counter(text: str, name: str) -> float | None:
    values = re.findall(rf"^(?:sglang|vllm)[:_]{name}(?:\{{.*\}})? +([\d.e+]+)", text, re.M)
    return sum(map(float, values)) if values else None


class GpuSample(NamedTuple):
    time: str
    gpu: int
    name: str
    utilisation: int | None
    memory_utilisation: int | None
    used_mib: int | None
    total_mib: int | None
    power_w: float | None
    throttling: str | None


class Gpus:
    """This machine's GPUs, read through NVML. `absent` says why they are not the server's."""

    def __init__(self, url: str, settings: ServerSettings | None) -> None:
        self.absent: str | None = None
        self._handles: list[Any] = []
        self._expected: int | None = None
        if settings:
            self._expected = max(1, settings.gpus // (settings.positive("nnodes") or 1))
        if not _is_local(urlsplit(url).hostname or ""):
            self.absent = WORDS("sampling.remote")
        elif settings and settings.device != "cuda":
            self.absent = WORDS("sampling.other_device", device=settings.device)
        else:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                indices = range(pynvml.nvmlDeviceGetCount())
                self._handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in indices]
            self.absent = None if self._handles else WORDS("sampling.no_nvidia")

    def sample(self) -> list[GpuSample] | None:
        now = datetime.now().strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]
        return [_read(now, index, handle) for index, handle in enumerate(self._handles)] or None

    def as_csv(self, samples: list[list[GpuSample]]) -> str | None:
        """As nvidia-smi writes it, for the GPUs that were full and at work during the load."""
        rows = [row for sample in samples for row in sample]
        serving = {
            row.gpu
            for row in rows
            if row.utilisation
            and (row.used_mib or 0) > _SERVING_MEMORY_SHARE * (row.total_mib or 0)
        }
        if not rows:
            return None
        if not serving or self._expected not in (None, len(serving)):
            self.absent = WORDS("sampling.other_gpus", working=len(serving))
            self.absent += WORDS("sampling.expected", gpus=self._expected)
            return None
        lines = (
            ", ".join("[N/A]" if cell is None else str(cell) for cell in row)
            for row in rows
            if row.gpu in serving
        )
        return "\n".join([_GPU_HEADER, *lines, ""])


def _read(now: str, index: int, handle: Any) -> GpuSample:
    def ask(name: str) -> Any:
        with suppress(pynvml.NVMLError):
            return getattr(pynvml, f"nvmlDeviceGet{name}")(handle)
        return None

    busy, memory = ask("UtilizationRates"), ask("MemoryInfo")
    milliwatts, reasons = ask("PowerUsage"), ask("CurrentClocksEventReasons")
    return GpuSample(
        now,
        index,
        ask("Name") or "",
        busy and busy.gpu,
        busy and busy.memory,
        memory and memory.used // 2**20,
        memory and memory.total // 2**20,
        milliwatts and milliwatts / 1000,
        None if reasons is None else f"0x{reasons:016x}",
    )


def _is_local(host: str) -> bool:
    """An address that this machine can bind is one of its own."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
        return True
    return False
