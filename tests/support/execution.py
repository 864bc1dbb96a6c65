"""Runs a block on either executor, in this process."""

from functools import cache

import numpy as np

from joulewire_protocol.tensors import TensorType

EXECUTORS = ("reference", "xla")


@cache
def executor(name):
    if name == "xla":
        from joulewire_service.executors.xla import XlaExecutor

        return XlaExecutor("cpu")
    from joulewire_service.executors.reference import ReferenceExecutor

    return {"reference": ReferenceExecutor}[name]()


def stale(tensor_type):
    """An output as an executor gets it: row-major, and full of bytes that mean nothing."""
    garbage = np.full(tensor_type.nbytes, 0xA5, np.uint8)
    return garbage.view(tensor_type.dtype).reshape(tensor_type.shape)


def execute_on(chosen, block, arguments):
    arguments = [np.asarray(argument).view() for argument in arguments]
    for argument in arguments:
        argument.setflags(write=False)
    types = [TensorType.of(argument) for argument in arguments]
    outputs = [stale(each) for each in block.output_types(types)]
    chosen.compile(block, types)(arguments, outputs)
    return outputs


def execute(executor_name, block, arguments):
    """The outputs of `block`. A graph's arguments are its inputs, then its constants."""
    return execute_on(executor(executor_name), block, arguments)
