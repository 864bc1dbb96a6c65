"""What the server and its workers must both know, without the weight of an executor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from joulewire_protocol.codecs import Limits, json
from joulewire_protocol.codecs.message import over_limit
from joulewire_protocol.tensors import Array
from joulewire_service.messages.results import Port


class BuiltIn(NamedTuple):
    summary: str
    inputs: tuple[Port, ...] | None = None  # None if it takes any number, and gives as many
    outputs: tuple[Port, ...] | None = None


BUILT_INS = {
    "identity": BuiltIn("Returns its inputs."),
    "matmul": BuiltIn("np.matmul of its two inputs.", (Port(), Port()), (Port(),)),
}


class Config(BaseModel, frozen=True):
    """The settings that a worker needs; never the token."""

    device: Literal["auto", "cpu", "gpu", "tpu"]
    data_dir: Path
    log_format: str
    codec_limits: Limits
    max_body_bytes: int
    max_compile_cache_bytes: int
    max_compile_seconds: float
    max_graph_nodes: int
    max_loop_depth: int
    memory_bytes: int
    imports_on_need: bool = False

    @classmethod
    def of(cls, settings: object) -> Self:
        return cls.model_validate(settings, from_attributes=True)

    def check(self, setting: str, value: int, subject: str) -> None:
        if value > (limit := getattr(self, setting)):
            raise over_limit(subject, value, setting, limit)

    def check_json(self, text: Array) -> None:
        self.check("memory_bytes", json.parse_bytes(text), "the memory needed to parse this JSON")


def worker_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    defaults = {
        # Huge pages make XLA's fresh outputs about four times cheaper to fill, and the thresholds
        # keep malloc from giving a small job's pages back, only to clear new ones for the next.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"
        f":glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**26}",
        # OpenBLAS otherwise spins for 110 ms after a call, which the next job would be billed for.
        "OPENBLAS_THREAD_TIMEOUT": "4",
    }
    return defaults | {k: v for k, v in inherited.items() if k.upper() != "JOULEWIRE_TOKEN"}
