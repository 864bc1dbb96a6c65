"""ONNX operators as NumPy functions. Importing this package fills the registry."""

from joulewire_tracer.onnx.operators import (  # noqa: F401
    convolutions,
    elementwise,
    indexing,
    microsoft,
    microsoft_attention,
    normalisation,
    pools,
    products,
    quantisation,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
)
