"""A worker's executors of graphs. To add one, register it here and name it in `ExecutorName`.

JAX and SciPy take longer to import than most first calls take, so a private server on a CPU
imports them when a graph needs them. Any other imports them at the start.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from joulewire_protocol.errors import UnsupportedError
from joulewire_protocol.graph import Block
from joulewire_protocol.options import ExecutorName, Precision
from joulewire_protocol.reference.kernels import SCIPY_MODULES, needs_scipy
from joulewire_protocol.tensors import Array, TensorType
from joulewire_service.messages.config import Config
from joulewire_service.messages.usage import CPU, Device
from joulewire_service.worker.executors import CPU_PRECISIONS, Executable, Executor
from joulewire_service.worker.executors.reference import ReferenceExecutor

if TYPE_CHECKING:
    from joulewire_service.worker.executors.xla import XlaExecutor

# What can give JAX a device other than the CPU, or keep it from the CPU.
_PLUGIN_MODULES = "jax_plugins", "libtpu"
_PLATFORM_VARIABLES = (
    "JAX_PLATFORMS", "JAX_PLATFORM_NAME", "PJRT_NAMES_AND_LIBRARY_PATHS", "TPU_LIBRARY_PATH",
)  # fmt: skip


class RegisteredExecutor(NamedTuple):
    name: ExecutorName
    executor: Executor
    device: Device
    precisions: tuple[Precision, ...]
    load: Callable[[Block], None]  # imports what it needs for a block; call it before `compile`


class Executors:
    def __init__(
        self, config: Config, importing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """An import that is made during a job is made inside `importing()`."""
        self._importing, self._xla = importing, _DeferredXla(config)
        if config.imports_on_need and (config.device == "cpu" or _only_cpu(config)):
            device, precisions = CPU, CPU_PRECISIONS
        else:
            opened = self._xla.open()
            device, precisions = opened.device, opened.precisions
        # The reference takes tf32 only as the twin of a device that has it.
        on_host = tuple(p for p in get_args(Precision) if p != "tf32" or p in precisions)
        executors = (
            RegisteredExecutor("xla", self._xla, device, precisions, self._load_xla),
            RegisteredExecutor("reference", ReferenceExecutor(), CPU, on_host, self._load_scipy),
        )
        # In the order in which `auto` tries them. The last one runs every graph.
        self.by_name = {each.name: each for each in executors}

    @property
    def xla_is_open(self) -> bool:
        return self._xla.opened is not None or self._xla.problem is not None

    @property
    def xla_problem(self) -> str | None:
        """Why it can run nothing, which is found when it is opened."""
        return self._xla.problem

    def _load_xla(self, block: Block) -> None:
        if not self.xla_is_open:
            with self._importing():
                self._xla.open_late()

    def _load_scipy(self, block: Block) -> None:
        if not all(name in sys.modules for name in SCIPY_MODULES) and needs_scipy(block):
            with self._importing():
                _import_scipy()


class _DeferredXla:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.opened: XlaExecutor | None = None
        self.problem: str | None = None

    def open(self) -> "XlaExecutor":
        if self.opened is None:
            from joulewire_service.worker.executors.xla import XlaExecutor
            from joulewire_service.worker.executors.xla.disk_cache import DiskCache

            _import_scipy()  # or a first-use check might spend its budget on that
            config = self._config
            cache = DiskCache(config.data_dir / "compiled", config.max_compile_cache_bytes)
            self.opened = XlaExecutor(config.device, cache=cache, memory_bytes=config.memory_bytes)
            self.problem = self.opened.problem
        return self.opened

    def open_late(self) -> None:
        """What would have kept the worker from starting now leaves it with the reference."""
        try:
            self.open()
        except Exception as error:
            self.problem = (
                f"xla is off, since JAX did not start ({error!s:.300}); install the version of JAX "
                "in joulewire's uv.lock"
            )

    def compile(self, block: Block, arguments: Sequence[TensorType]) -> Executable:
        if self.problem:
            raise UnsupportedError(self.problem)
        return self.open().compile(block, arguments)

    def hold(self, array: Array) -> Any:
        return self.open().hold(array)


def _import_scipy() -> None:
    for name in SCIPY_MODULES:
        import_module(name)


def _only_cpu(config: Config) -> bool:
    """Whether it is plain, without asking JAX, that `--device auto` would give the CPU."""
    return (
        config.device == "auto"
        and all(os.environ.get(name, "") in ("", "cpu") for name in _PLATFORM_VARIABLES)
        and not any(map(find_spec, _PLUGIN_MODULES))
        and not metadata.entry_points(group="jax_plugins")
    )


def loaded_from_disk(executable: Executable) -> bool:
    return getattr(executable, "from_disk", False)
