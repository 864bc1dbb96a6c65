"""The reference executor: plain NumPy and SciPy, the oracle for all other executors."""

from collections.abc import Callable, Sequence

import numpy as np

from joulewire_protocol.errors import LimitError
from joulewire_protocol.graph import Block
from joulewire_protocol.reference.interpreter import BlockInterpreter, read_only
from joulewire_protocol.tensors import Array, TensorType
from joulewire_service.worker.executors import Executable, Execution


class ReferenceExecutor:
    def __init__(self, checkpoint: Callable[[], None] | None = None) -> None:
        """`checkpoint` is called before each node, and may raise to end the run."""
        self._checkpoint = checkpoint

    def compile(self, block: Block, arguments: Sequence[TensorType]) -> Executable:
        interpreter = BlockInterpreter(block, arguments, self._checkpoint)

        def execute(arguments: Sequence[Array], outputs: Sequence[Array]) -> Execution:
            try:
                with np.errstate(all="ignore"):
                    results = interpreter.run(
                        [read_only(argument) for argument in arguments], outputs
                    )
            except MemoryError as error:
                raise LimitError(
                    f"the reference executor ran out of memory ({error}); use smaller arrays"
                ) from None
            for output, result in zip(outputs, results, strict=True):
                if result is not output:
                    np.copyto(output, result, casting="no")
            return Execution()

        return execute

    def hold(self, array: Array) -> Array:
        return array
