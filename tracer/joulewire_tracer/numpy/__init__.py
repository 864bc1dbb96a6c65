"""NumPy on traced arrays. Importing this package fills the table of what can be traced."""

from joulewire_tracer.numpy import (  # noqa: F401
    arrangement,
    borrowed,
    creation,
    fft,
    linalg,
    methods,
    numerical,
    products,
    reductions,
    sorting,
    statistics,
    views,
)
