"""The library objects that a reused function may reach: they have no state and no effects."""

import builtins
import cmath
import functools
import itertools
import math
import operator
import sys
from types import FunctionType
from typing import Any

import numpy as np

from joulewire_tracer import scipy
from joulewire_tracer.numpy import control
from joulewire_tracer.numpy.borrowed import installed
from joulewire_tracer.numpy.contraction import dot_general
from joulewire_tracer.numpy.dispatch import IMPLEMENTATIONS
from joulewire_tracer.numpy.random import default_rng

# Not `getattr`, `type`, `id`, `hash` or `str`, which see more of an object than its key holds.
_BUILTINS = """
    abs all any bool callable complex dict divmod enumerate filter float frozenset int isinstance
    iter len list map max min next pow range reversed round set slice sorted sum tuple zip
    Ellipsis NotImplemented
"""
_OPERATORS = """
    abs add and_ eq floordiv ge getitem gt index invert itemgetter le lt matmul mul ne neg not_ or_
    pos pow sub truediv xor
"""
_NUMPY = """
    arange bartlett blackman broadcast_shapes c_ complexfloating diag_indices dtype errstate eye
    finfo floating fromfunction generic hamming hanning identity iinfo indices inexact integer
    isdtype issubdtype kaiser mgrid ndindex number ogrid promote_types r_ s_ signedinteger tri
    tril_indices triu_indices unsignedinteger
"""
# With it, an array's key would not cover all the memory that is read.
_UNBOUNDED = np.lib.stride_tricks.as_strided


def _listed() -> list[Any]:
    members = [each for module in (math, cmath, itertools) for each in _public(module)]
    errors = [e for e in _public(builtins) if type(e) is type and issubclass(e, Exception)]
    return [
        *(each for each in IMPLEMENTATIONS if each is not _UNBOUNDED),
        *(each for each in _public(np) if type(each) is np.ufunc),
        *filter(callable, members),
        *errors,
        *installed(builtins, _BUILTINS),
        *installed(operator, _OPERATORS),
        *installed(np, _NUMPY),
        *installed(functools, "partial reduce"),
        *installed(control, "cond fori_loop scan while_loop"),
        np.linalg.LinAlgError,
        default_rng,
        dot_general,
    ]


def _public(module: Any) -> list[Any]:
    return [each for name, each in vars(module).items() if not name.startswith("_")]


PURE: dict[int, Any] = {id(each): each for each in _listed()}  # it keeps the ids theirs

# Attributes that write files, or lead to addresses, code or names that a key does not cover.
FORBIDDEN_ATTRIBUTES = frozenset({
    "tofile", "dump", "ctypes", "format", "format_map", "mro", "fset", "fdel",
    "gi_frame", "cr_frame", "ag_frame", "tb_frame",
})  # fmt: skip
# NumPy and Python look for these on any object, as `np.sum(thing)` looks for `thing.sum`.
IMPLICIT_ATTRIBUTES = frozenset({
    *(name for name in dir(np.ndarray) if not name.startswith("_")),
    *(each.__name__ for each in PURE.values() if type(each) is np.ufunc),
    "keys", "mask", "unit", "units", "reindex", "bit_count", "_fields", "_make",
}) - FORBIDDEN_ATTRIBUTES  # fmt: skip


def is_pure(thing: Any) -> bool:
    """SciPy's functions join the list as they are met, since the tracer does not import it."""
    if type(thing) is np.ufunc:
        is_scipys = getattr(sys.modules.get("scipy.special"), thing.__name__, None) is thing
    else:
        is_scipys = type(thing) is FunctionType and scipy.implementation_of(thing) is not None
    if is_scipys:
        PURE[id(thing)] = thing
    return id(thing) in PURE
