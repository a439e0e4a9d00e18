"""Peak rates, memory and interconnect of the GPUs that serve large MoE models."""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from audit_lib.params.scope import GpuSpec
from audit_lib.words import Words

WORDS = Words(__file__, "notes.toml")

GIB = 2**30
PCIE_5_GB_PER_S = 64


@dataclass(frozen=True)
class Gpu:
    """Rates are dense (no sparsity). Links are one way, for one GPU.

    `memory_gib` is what the driver offers, which is not the marketing figure. `domain` is how many
    GPUs reach one another over `link`; beyond it they use the network.
    """

    name: str
    generation: str
    memory_gib: float
    bandwidth_gb_per_s: float
    bf16_tflops: float
    fp8_tflops: float | None
    fp4_tflops: float | None
    link: str
    link_gb_per_s: float
    network_gb_per_s: float
    source: str
    per_node: int = 8
    domain: int = 8

    @property
    def nvlink(self) -> bool:
        return self.link == "NVLink"

    @property
    def bytes_per_s(self) -> float:
        return self.bandwidth_gb_per_s * 1e9

    def flops_per_s(self, dtype: str) -> float:
        """The best rate for weights of that type. One that the GPU lacks is widened first."""
        eight_bit = self.fp8_tflops or self.bf16_tflops
        four_bit = self.fp4_tflops or eight_bit
        rates = {"fp8": eight_bit, "int8": 2 * self.bf16_tflops, "fp4": four_bit, "mxfp4": four_bit}
        return (rates | {"w4a8": rates["int8"]}).get(dtype, self.bf16_tflops) * 1e12

    def link_bytes_per_s(self, gpus: int) -> float:
        """The most that one of `gpus` GPUs can send, when its peers get equal shares."""
        remote = max(0.0, 1 - self.domain / gpus)
        return 1e9 / max(1 / self.link_gb_per_s, remote / self.network_gb_per_s)


_NVLINK, _PCIE = "NVLink", "PCIe"
_SOURCES = WORDS["gpu_sources"]
# `chip` and `edition` are patterns for the words of a product's name.
_TEXT = Path(__file__).with_name("gpus.csv").read_text(encoding="utf-8")
_ROWS = list(csv.DictReader(_TEXT.splitlines()))
_READER = TypeAdapter(Gpu)
GPUS = {
    row["name"]: _READER.validate_python(
        {key: value or None for key, value in row.items()} | {"source": _SOURCES[row["source"]]}
    )
    for row in _ROWS
}

# Products that share a chip's name but not its figures. GRID is a slice of a GPU.
_OTHER_PRODUCT = re.compile(r"\b(?:mig|grid|max q|6000d)\b|a100 40\b|6000 ada")
_EDITION = re.compile(r"\b(?:nvl|pcie)\b")
_GIGABYTES = re.compile(r"\b(\d{2,3}) ?g(?:i?b)?\b")
_ALIASES = (
    ("rtx ?6000 ?pro|(?<!rtx )(?<!rtx)pro ?6000", "rtx pro 6000"),
    (r"\b\d+x(?=[a-z])|\bnvl ?(?:36|72)\b", " "),
    # The size in these names is that of the CPU's memory.
    (r"(?<=gh200) (?:480|120) ?gb", ""),
)


def find_gpu(name: str) -> Gpu | None:
    """The table's entry for a name such as 'h200', '8xB200_sxm' or 'NVIDIA H100 80GB HBM3'."""
    words = re.sub(r"[\W_]+", " ", name.lower())
    for spelling, usual in _ALIASES:
        words = re.sub(spelling, usual, words)
    if _OTHER_PRODUCT.search(words):
        return None
    rows = [row for row in _ROWS if re.search(rf"\b(?:{row['chip']})(?:s?\b|sxm|x\d)", words)]
    named = [row for row in rows if row["edition"] and re.search(rf"\b({row['edition']})\b", words)]
    if not named and _EDITION.search(words):
        rows = [row for row in rows if row["link"] == _PCIE]
    sizes = [int(size) for size in _GIGABYTES.findall(words)]
    gpus = (GPUS[row["name"]] for row in named or rows)
    return next(
        (gpu for gpu in gpus if all(0.99 <= n / gpu.memory_gib <= 1.1 for n in sizes)), None
    )


def custom_gpu(name: str, spec: GpuSpec) -> Gpu:
    gpu = Gpu(
        name=name,
        generation="unknown",
        memory_gib=spec.memory_gib,
        bandwidth_gb_per_s=spec.bandwidth_gb_per_s,
        bf16_tflops=spec.bf16_tflops,
        fp8_tflops=spec.fp8_tflops,
        fp4_tflops=spec.fp4_tflops,
        link=_NVLINK if spec.link_gb_per_s else _PCIE,
        link_gb_per_s=spec.link_gb_per_s or PCIE_5_GB_PER_S,
        network_gb_per_s=50,
        source="params",
    )
    known = find_gpu(name)
    return replace(gpu, generation=known.generation) if known else gpu
