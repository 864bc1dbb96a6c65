"""A trace is reused exactly while nothing that it read has changed. Plain Python is the oracle."""

import collections
import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import logging
import os
import random
import sys
import threading
import time
import tracemalloc
import types
import warnings
import weakref

import numpy as np
import pytest
import scipy.special

import joulewire as jw
from joulewire_tracer import Placeholder
from joulewire_tracer.numpy.capture.reuse import cache
from tests.support.loop_programs import function_of
from tests.support.tracing import InProcessServer, assert_same, run_eager

X = np.array([1.0, -2.0, 3.0, 0.5])
ENOUGH = 10  # calls, for a trace to be kept even where other threads exist
SCALE = 2.0
WEIGHTS = np.arange(16.0).reshape(4, 4)
Pair = collections.namedtuple("Pair", "w b")


@pytest.fixture(autouse=True)
def empty_cache():
    for table in (cache._ENTRIES, cache._STREAKS, cache._HISTORIES):
        table.clear()


def call(function, *arguments):
    """What `client.run` would give, and whether it would have reused a trace."""
    server = InProcessServer()
    lookup = cache.Lookup(function, arguments, server)
    traced = lookup.reused or lookup.trace()
    inputs = traced.binding.inputs() if traced.inputs is None else traced.inputs
    outputs = server.outputs(traced.program.graph, traced.program.constants, inputs)
    return traced.finish(outputs), lookup.reused is not None


def settle(function, *arguments):
    assert any(call(function, *arguments)[1] for _ in range(ENOUGH)), "it was never reused"


def assert_exact(actual, expected):
    assert_same(actual, expected)
    if not isinstance(expected, dict | tuple | list) and np.asarray(expected).dtype.kind == "f":
        zeros = np.asarray(expected) == 0
        assert (np.signbit(actual) == np.signbit(expected))[zeros].all()


def helper(x, power=2, *, shift=0.5):
    return np.tanh(x) ** power * SCALE + shift


def looping(x):
    for _ in range(30):
        x = x * 0.5 + 1
    while x.sum() < 100:
        x = x * SCALE
    return x


def checked(x):
    if x.ndim != 1:
        raise ValueError(f"{x.shape} is not a vector")
    with np.errstate(divide="ignore"):
        return {"mean": x.mean(), "parts": [each / 2 for each in np.split(x, 2)], "n": len(x)}


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 1

    return wrapper


class Layer:
    rate = 0.5

    def __init__(self):
        self.w, self.log_file = WEIGHTS.copy(), sys.stderr

    @property
    def doubled(self):
        return self.w * 2

    def __call__(self, x):
        return self.forward(x) * self.rate

    def forward(self, x):
        return x @ self.doubled

    def describe(self):
        print(self.w, file=self.log_file)


@dataclasses.dataclass
class Record:
    w: np.ndarray
    b: float


@dataclasses.dataclass(slots=True)
class Slotted:
    w: np.ndarray
    b: float


LAYER, RECORD, SLOTTED, PAIR = Layer(), Record(X * 2, 1.0), Slotted(X * 3, 2.0), Pair(X * 4, 3.0)
LARGE = np.linspace(0, 1, 4000).reshape(4, 1000)


def affine(p, x):
    return p.w * x + p.b


def closing_over(w):
    return lambda x: x @ w


# Each makes the function and its arguments afresh.
REUSED = {
    "a helper": lambda: (lambda x: helper(x) + np.pi * np.linalg.norm(x), X.copy()),
    "a closure": lambda: (closing_over(WEIGHTS.copy()), X),
    "a large array": lambda: (closing_over(LARGE), X),
    "a large strided array": lambda: (closing_over(LARGE[:, ::2]), X),
    "a method": lambda: (LAYER.forward, X),
    "a callable object": lambda: (Layer(), X),
    "a class attribute": lambda: (lambda x: x * Layer.rate, X),
    "captured loops": lambda: (looping, X),
    "a check and containers": lambda: (checked, X),
    "a decorator": lambda: (decorated(helper), X),
    "a partial": lambda: (functools.partial(helper, shift=3.0), X),
    "a ufunc": lambda: (np.add, X, 2),
    "numbers": lambda: (helper, X, 3),
    "a dict argument": lambda: (lambda p, x: p["w"] * x + p["b"], {"w": X + 1, "b": 2.0}, X),
    "a dataclass argument": lambda: (affine, Record(X + 1, 2.0), X),
    "a slotted argument": lambda: (affine, Slotted(X + 1, 2.0), X),
    "a namedtuple argument": lambda: (affine, Pair(X + 1, 2.0), X),
    "captured records": lambda: (lambda x: sum(affine(p, x) for p in (RECORD, SLOTTED, PAIR)), X),
    "a write into an argument": lambda: (lambda x: np.add(x, 1, out=x), X.copy()),
    "scipy": lambda: (lambda x: scipy.special.softmax(scipy.special.erf(x)), X),
    "control flow": lambda: (lambda x: jw.fori_loop(0, 3, lambda i, y: y * SCALE, x), X),
    "a seeded draw": lambda: (lambda x: x + jw.default_rng(1).random(4), X),
}


@pytest.mark.parametrize("case", REUSED)
def test_ordinary_functions_are_reused(case):
    for _ in range(ENOUGH):
        value, reused = call(*REUSED[case]())
        assert_same(value, run_eager(*REUSED[case]()))
    assert reused


WORLD = """
import dataclasses, functools, math, types
import numpy as np

K, FLAG, NAME = 2.0, True, "a"
SMALL, BIG = np.arange(4.0), np.arange(400.0).reshape(4, 100)
ITEMS, TABLE, CHOICES = [1.0, [2.0, 3.0]], {"a": 1.0, "b": (2.0, np.ones(4))}, {1, 2}
module = types.ModuleType("module")
module.k, module.act = 3.0, np.sin
space = types.SimpleNamespace(k=1.0)

def helper(x, k=1.0, *, j=2.0):
    return abs(x) * k + j + helper.extra
def other(x, k=1.0, *, j=2.0):
    return x * j - k
helper.extra, CODES = 0.0, (helper.__code__, other.__code__)

def make(k):
    return lambda x: x * k
closure = make(1.5)
bound = functools.partial(other, k=2.0)

class Base:
    rate = 0.5
    def scaled(self, x): return x * self.rate
    def __mul__(self, x): return x * self.rate
    def sum(self, **options): return self.hidden
class Model(Base):
    @property
    def bias(self): return self.b
    @classmethod
    def of_class(cls, x): return x * cls.rate
    @staticmethod
    def static(x): return x * K
class Rival(Model):
    rate = 7.0
class Slots:
    __slots__ = ("k",)
@dataclasses.dataclass
class Config:
    k: float
    unread: float

model, slots, config, default = Model(), Slots(), Config(1.0, 1.0), Config(1.0, 1.0)
model.w, model.b, model.hidden, slots.k = np.ones(4), 1.0, 1.0, 1.0
ALIAS = SMALL

def looped(x):
    for i in range(12):
        x = x * 0.5 + K
    return x

FUNCTIONS = [
    lambda x, n: x * K,
    lambda x, n: (x > 0) * n,
    lambda x, n: x + 1 if FLAG else x - len(NAME),
    lambda x, n: x * SMALL + (ALIAS is SMALL),
    lambda x, n: x @ BIG,
    lambda x, n: x * ITEMS[0] + sum(ITEMS[1]) + len(ITEMS),
    lambda x, n: [x * TABLE[NAME.lower()[0]], x * TABLE["b"][1], list(TABLE), 1 in CHOICES],
    lambda x, n: module.act(x) * module.k + space.k,
    lambda x, n: helper(x) + bound(x),
    lambda x, n: closure(x),
    lambda x, n: model.scaled(x) * model.w + model.bias,
    lambda x, n: model.of_class(x) + model.static(x) + Base.rate,
    lambda x, n: model * x + np.sum(model),
    lambda x, n: x * slots.k * config.k + (config == default),
    lambda x, n: looped(x),
    lambda x, n: x.ravel("K") + np.zeros(4, x.dtype),
]
"""
EDITS = """
K = v
FLAG = not FLAG
NAME = pick(["a", "A", "aa"])
SMALL = np.full(4, v)
SMALL[pick(range(4))] = f
SMALL = SMALL[::-1]
SMALL = SMALL.view(pick(["f8", "i8"])) if SMALL.itemsize == 8 else SMALL
ALIAS = pick([SMALL, SMALL.copy()])
BIG[pick(range(4)), pick(range(100))] = f
BIG = pick([BIG.copy(), np.asfortranarray(BIG), BIG[::-1], BIG.astype("f4")])
ITEMS[0] = v
ITEMS[1][1] = v
ITEMS.append(v)
TABLE["a"] = v
TABLE["b"][1][2] = f
TABLE["a"] = TABLE.pop("a")
CHOICES ^= {1}
module.k = v
module.act = pick([np.sin, np.cos, other])
space.k = v
helper.__defaults__ = (v,)
helper.__kwdefaults__["j"] = v
helper.__code__ = pick(CODES)
helper.extra = v
abs = pick([np.square, np.negative])
globals().pop("abs", None)
bound.keywords["k"] = v
closure.__closure__[0].cell_contents = v
closure = make(v)
Base.rate = v
Model.rate = v
model.rate = v
vars(model).pop("rate", None)
model.__class__ = pick([Model, Rival])
Model.scaled = pick([Base.scaled, lambda self, x: x + 1])
Model.bias = pick([property(lambda self: self.b), property(lambda self: self.b * 2), 4.0])
Base.__mul__ = pick([Base.scaled, lambda self, x: x - 1])
model.b = v
model.hidden = v
model.w[0] = f
slots.k = v
config.k = v
config.unread = pick([1.0, 2.0])
x = pick([x[::-1], x.astype("f4"), x.astype("f8") + 1, np.arange(8.0)[::2]])
n = v
""".strip().splitlines()
NUMBERS = [0.0, -0.0, 0, 1, 1.0, True, 2.5, float("nan"), np.float32(1), np.float64(1), np.int8(1)]


def new_world():
    world = function_of(WORLD + "def f(): pass", "world").__globals__
    world |= {"x": X.copy(), "n": 1}
    return world


def edit(world, line, rng):
    world |= {"pick": rng.choice, "v": rng.choice(NUMBERS), "f": rng.choice([0.0, -0.0, 1.0, 5.0])}
    exec(line, world)  # noqa: S102


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_are_never_missed(seed, monkeypatch):
    monkeypatch.setattr(cache, "_TRACES_AMONG_THREADS", 2)
    rng, world = random.Random(seed), new_world()
    for line in rng.sample(EDITS, len(EDITS)):
        edit(world, line, rng)
        for function in world["FUNCTIONS"]:
            expected = run_eager(function, world["x"], world["n"])
            for _ in range(ENOUGH):
                with np.errstate(all="ignore"):
                    value, reused = call(function, world["x"], world["n"])
                assert_exact(value, expected)
                if reused:
                    break
            assert reused, (line, function)


@pytest.mark.parametrize(("first", "second"), [(0.0, -0.0), (0, 0.0), (1, True), (1.0, 1)])
def test_equal_numbers_are_told_apart(first, second):
    def function(x, n):
        return (x > 0) * n

    settle(function, X, first)
    value, reused = call(function, X, second)
    assert not reused
    assert_exact(value, function(X, second))


def test_what_was_not_read_may_change():
    layer = Layer()
    settle(layer, X)
    layer.steps, layer.log_file = 1, None
    value, reused = call(layer, X * 2)
    assert reused
    assert_same(value, layer(X * 2))


def effects():
    """Functions with an effect or a hidden input, each with what shows how far it has got."""
    out, items, holder, buffer = io.StringIO(), [], types.SimpleNamespace(n=0), np.zeros(4)
    ticks, rng, ours = itertools.count(), np.random.default_rng(0), jw.default_rng(0)
    python_rng, generator, count = random.Random(0), (i for i in range(99)), 0
    logger = logging.Logger("effects")
    logger.addHandler(logging.StreamHandler(out))
    counts, nested, average = collections.defaultdict(int), [[]], np.mean

    def counting(x):
        nonlocal count
        count += 1
        return x

    def storing(x):
        holder.n += 1
        return x

    def adding(x):
        buffer[:] += 1
        return x

    def replacing(x):
        nested[0] = []
        return x

    def watching():
        items.append(nested[0])
        return len(set(map(id, items)))

    class Noisy:
        @property
        def value(self):
            return out.write("p")

        def __radd__(self, other):
            return out.write("a")

    class Shown:
        def __repr__(self):
            return str(out.write("r"))

    class Made:
        def __init__(self):
            out.write("i")

    class Dynamic:
        def __getattr__(self, name):
            return out.write("g") if name == "k" else object.__getattribute__(self, name)

    class Ducked:
        def mean(self, **options):
            return out.write("m")

    noisy, shown, dynamic, ducked = Noisy(), Shown(), Dynamic(), Ducked()
    return {
        "print": (lambda x: print(1, file=out) or x, out.getvalue),
        "logging": (lambda x: logger.warning("w") or x, out.getvalue),
        "append": (lambda x: items.append(1) or x, items.copy),
        "append by map": (lambda x: x + len(list(map(items.append, [1]))), items.copy),
        "nonlocal": (counting, lambda: count),
        "attribute": (storing, lambda: holder.n),
        "array": (adding, buffer.copy),
        "equal item": (replacing, watching),
        "defaultdict": (lambda x: x + counts[len(counts)], lambda: len(counts)),
        "counter": (lambda x: x + 0 * next(ticks), lambda: next(ticks)),
        "generator": (lambda x: x + 0 * next(generator), lambda: next(generator)),
        "numpy draw": (lambda x: x + 0 * rng.random(), rng.random),
        "python draw": (lambda x: x + 0 * python_rng.random(), python_rng.random),
        "our draw": (lambda x: x + 0 * ours.random(), ours.random),
        "unseeded draw": (lambda x: x + 0 * jw.default_rng().random(), int),
        "clock": (lambda x: x + 0 * time.time(), int),
        "environment": (lambda x: x + ("NO_SUCH" in os.environ), int),
        "property": (lambda x: x + noisy.value, out.getvalue),
        "operator": (lambda x: x + (1 + noisy), out.getvalue),
        "f-string": (lambda x: x + len(f"{shown}"), out.getvalue),
        "percent": (lambda x: x + len("%s" % [shown]), out.getvalue),
        "constructor": (lambda x: Made() and x, out.getvalue),
        "__getattr__": (lambda x: x + dynamic.k, out.getvalue),
        "duck typing": (lambda x: x + average(ducked), out.getvalue),
        "graph break": (lambda x: x * len(range(int(x.sum()))), int),
        "one element": (lambda x: x * [1, 2, 3][int(x[0])], int),
    }


@pytest.mark.parametrize("case", effects())
def test_effects_happen_at_every_call(case):
    (ours, our_state), (plain, plain_state) = effects()[case], effects()[case]
    for _ in range(ENOUGH + 2):
        value, reused = call(ours, X)
        assert not reused
        assert_same(value, plain(X))
        assert_same(our_state(), plain_state())


def test_a_file_is_written_at_every_call(tmp_path):
    name = str(tmp_path / "weights")
    for _ in range(ENOUGH):
        call(lambda x: WEIGHTS.tofile(name) or x, X)
        os.remove(name)


@pytest.mark.parametrize(
    "function", [lambda x: x + np.log(WEIGHTS[0]), lambda x: x + (WEIGHTS[0] * 1j).astype(float)]
)
def test_warnings_come_at_every_call(function):
    with warnings.catch_warnings(record=True) as once:
        warnings.simplefilter("default")
        for _ in range(ENOUGH + 2):
            call(function, X)
    with warnings.catch_warnings(record=True) as always:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        for _ in range(ENOUGH + 2):
            call(function, X)
        assert warnings.filters == filters
    assert (len(once), len(always)) == (1, ENOUGH + 2)


def test_the_error_state_counts():
    def function(x):
        return x + np.log(WEIGHTS[0])

    with np.errstate(divide="ignore"):
        settle(function, X)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        call(function, X)
    errors = []
    with np.errstate(divide="call", call=lambda *error: errors.append(error)):
        for _ in range(ENOUGH):
            call(function, X)
    assert len(errors) == ENOUGH


def test_aliasing_and_writability_count():
    captured = np.ones(8)

    def function(a, b):
        a += b
        return a + captured[:4]

    settle(function, np.ones(8)[:4], np.ones(8)[:4])
    shared = np.ones(8)
    for a, b, words in [
        (captured[:4], shared[:4], "captured array"),
        (shared[:4], shared[2:6], "overlaps"),
        (np.broadcast_to(shared[:4], 4), X, "read-only"),
    ]:
        with pytest.raises(jw.TraceError, match=words):
            call(function, a, b)

    captured = np.ones(4)
    settle(function, np.ones(4), np.ones(4))
    with pytest.raises(jw.TraceError, match="captured array"):
        call(function, captured, np.ones(4))

    def same(a, b):
        return a + (a is b)

    settle(same, X, X.copy())
    assert_same(call(same, X, X)[0], X + 1)


def test_strides_count():
    def function(x):
        return x.ravel("K")

    block = np.arange(8.0).reshape(2, 2, 2)
    settle(function, block.transpose(1, 0, 2))
    assert_same(call(function, block.transpose(0, 2, 1))[0], np.arange(8.0))


def test_a_resident_input_is_keyed_by_its_type():
    def look(shape):
        lookup = cache.Lookup(helper, (Placeholder(X.dtype, shape),), InProcessServer())
        return (lookup.reused or lookup.trace()).program, lookup.reused

    assert [look((4,)) for _ in range(ENOUGH)][-1][1]
    assert look((5,))[0].graph.inputs[0].shape == (5,)


def test_results_share_nothing():
    def function(x):
        return [x + 1, {"zeros": np.zeros(2), "sizes": [1, 2]}]

    settle(function, X)
    first, _ = call(function, X)
    first[1]["sizes"].append(3)
    first.clear()
    assert_same(call(function, X)[0], function(X))
    for _ in range(ENOUGH):
        assert call(lambda x: (x + 1, WEIGHTS), X)[0][1] is WEIGHTS


def test_nothing_of_the_callers_is_kept():
    layer, x = Layer(), X.copy()
    layer.w = np.random.default_rng(0).random((4, 2**16))
    alive = [weakref.ref(each) for each in (layer, layer.w, x)]
    settle(layer, x)
    del layer, x
    gc.collect()
    assert [each() for each in alive] == [None] * 3
    assert not cache._ENTRIES


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    for power in range(5):
        settle(helper, X, power)
        assert call(helper, X, 0)[1]  # the one in use stays
    assert len(cache._ENTRIES) == 3
    monkeypatch.setattr(cache, "MAX_BYTES", 5 * LARGE.nbytes)
    arrays = [LARGE + i for i in range(3)]
    for each in arrays:
        settle(closing_over(each), X)
    assert [call(closing_over(each), X)[1] for each in arrays] == [False, True, True]


def test_a_function_that_never_hits_is_seldom_keyed(monkeypatch):
    keys = []
    monkeypatch.setattr(cache, "Key", lambda *a, Key=cache.Key: keys.append(1) or Key(*a))
    for power in range(200):
        call(helper, X, power)
    assert len(keys) < 40
    assert [call(helper, X, 2)[1] for _ in range(100)][-1]


def test_neither_an_argument_nor_a_huge_table_is_copied():
    x, table = np.ones(2**21), np.ones((2**19, 4))

    def function(x):
        return x[:4] + table[7]

    call(function, x)
    tracemalloc.start()
    try:
        for _ in range(ENOUGH):
            lookup = cache.Lookup(function, (x,), InProcessServer())
            assert not lookup.reused
            lookup.trace()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def switching_often(*targets):
    done, interval = threading.Event(), sys.getswitchinterval()
    threads = [threading.Thread(target=each, args=(done,)) for each in targets]
    sys.setswitchinterval(1e-5)
    try:
        for each in threads:
            each.start()
        yield
    finally:
        done.set()
        for each in threads:
            each.join()
        sys.setswitchinterval(interval)


def test_a_value_that_another_thread_flips_leaves_nothing_stale():
    holder = types.SimpleNamespace(k=1.0)

    def function(x):
        return x * holder.k

    def flip(done):
        while not done.is_set():
            holder.k = 3.0 - holder.k

    with switching_often(flip):
        for _ in range(100):
            call(function, X)
    for holder.k in (1.0, 2.0):
        cache._HISTORIES.clear()
        for _ in range(2):
            assert_same(call(function, X)[0], X * holder.k)


def test_threads_share_the_cache(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    outcomes, filters = [], list(warnings.filters)

    def function(x, k):
        return x * k

    def work(k, done):
        outcomes.extend([(k, *call(function, X, k)) for _ in range(40)])

    with switching_often(*(functools.partial(work, k) for k in (1.0, 2.0, 3.0))):
        pass
    assert len(outcomes) == 120
    assert any(reused for *_, reused in outcomes)
    assert all((value == X * k).all() for k, value, _ in outcomes)
    assert warnings.filters == filters
