"""What a test can have go wrong inside a real server's workers. Each gets the server's folder."""

import time

import jax
import numpy as np

from joulewire_protocol.reference import elementwise as reference
from joulewire_service.messages.usage import Device
from joulewire_service.worker import auto_policy
from joulewire_service.worker.executors import xla
from joulewire_service.worker.executors.xla import barriers, devices, elementwise, lowering
from joulewire_service.worker.executors.xla.executable import XlaExecutable

CARD_BYTES = 36 * 2**20
UPLOAD_SECONDS = 0.05
SLEEP_SECONDS = 0.5


def wrong_lowering(folder):
    """On xla `cos` is a thousandth off, and `tan` is 0.

    On the reference `arcsinh` sleeps, and `arctan` spins, for its first element's seconds.
    `auto` compiles at once, as it does on an accelerator.
    """
    auto_policy.AutoPolicy.choose = lambda *_, **__: None

    def sleeping(x, **options):
        time.sleep(float(x.flat[0]))
        return np.arcsinh(x, **options)

    def spinning(x, **options):
        end = time.thread_time() + float(x.flat[0])
        while time.thread_time() < end:
            pass
        return np.arctan(x, **options)

    elementwise._UNARY |= {"cosine": lambda x: jax.lax.cos(x) * 1.001, "tan": jax.numpy.zeros_like}
    reference.UFUNCS |= {"asinh": sleeping, "atan": spinning}
    jax.config.update = _saving_every_compile(jax.config.update)


def slow_jobs(folder):
    """On the reference `arcsinh` sleeps for its input's seconds; `arccosh` takes 5 s to compile."""

    def sleeping(x, **options):
        time.sleep(float(x.flat[0]))
        return np.arcsinh(x, **options)

    def slow_to_lower(x):
        time.sleep(5)
        return jax.lax.acosh(x)

    reference.UFUNCS |= {"asinh": sleeping}
    elementwise._UNARY |= {"acosh": slow_to_lower}


def scripted_clock(folder):
    """`auto` sees no time pass but this: on the reference, `arcsinh` takes its input's first
    element in seconds, and on xla, a program takes its first input's second.

    On the reference `arctanh` runs out of memory, and `arctan` really sleeps. On xla `cos` is
    wrong, and `arccosh` is refused.
    """
    now, run = [0.0], XlaExecutable._run

    def timed_arcsinh(x, **options):
        now[0] += float(x.flat[0])
        return np.arcsinh(x, **options)

    def timed_run(executable, arguments, outputs):
        now[0] += float(np.asarray(arguments[0]).flat[1])
        return run(executable, arguments, outputs)

    def sleeping(x, **options):
        time.sleep(SLEEP_SECONDS)
        return np.arctan(x, **options)

    def exhausted(x, **options):
        raise MemoryError

    def refused(x):
        raise NotImplementedError("no arccosh")

    auto_policy.clock, XlaExecutable._run = lambda: now[0], timed_run
    reference.UFUNCS |= {"asinh": timed_arcsinh, "atan": sleeping, "atanh": exhausted}
    elementwise._UNARY |= {"cosine": lambda x: jax.lax.cos(x) * 1.001, "acosh": refused}


def _saving_every_compile(update):
    return lambda name, value: update(name, 0 if "min_compile_time" in name else value)


def dropped_option(folder):
    options = xla.compiler_options()
    xla.compiler_options = lambda: options | {"xla_cpu_experimental_option_that_has_gone": True}


def simulated_card(folder):
    """The CPU, as a card with memory of its own. Each upload's size is a line of `uploads`.

    Once the file `illegal-address` exists, the next run breaks this process's card for good.
    """
    put, compile_, run, broken = jax.device_put, jax.stages.Lowered.compile, XlaExecutable._run, []

    def require(size_bytes):
        if broken:
            raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")
        if sum(each.nbytes for each in jax.live_arrays()) + size_bytes > CARD_BYTES:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    def upload(array, device):
        require(array.nbytes)
        with (folder / "uploads").open("a") as uploads:
            print(array.nbytes, file=uploads)
        time.sleep(UPLOAD_SECONDS)
        return put(np.array(array), device)

    def device_put(arrays, device):
        if not isinstance(arrays, list):
            return upload(arrays, device)
        copies = []
        for array in arrays:
            copies.append(upload(array, device))
        return copies

    def tuned_compile(*arguments):
        require(CARD_BYTES // 2)  # as XLA does to time its kernels
        return compile_(*arguments)

    def fragile_run(*arguments):
        if (folder / "illegal-address").exists():
            (folder / "illegal-address").unlink()
            broken.append(True)
        require(0)
        return run(*arguments)

    jax.device_put, jax.stages.Lowered.compile = device_put, tuned_compile
    XlaExecutable._run = fragile_run
    # The compiler is still the CPU's, which on older JAX needs barriers that a card's does not.
    lowering.opaque_scope = lambda platform: barriers.opaque_scope("cpu")
    elementwise.divisor_barrier = lambda y, platform: barriers.divisor_barrier(y, "cpu")
    devices.describe = lambda target: Device("gpu", "simulated card")
