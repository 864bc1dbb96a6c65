import numpy as np
import pytest

from joulewire_protocol.buffers import PrivatePool, address_of, aligned_bytes

MIB = 2**20


@pytest.mark.parametrize("size", [1, 63, 4096, 5 * MIB + 1])
def test_buffers_start_on_64_bytes(size):
    for buffer in (aligned_bytes(size), PrivatePool(MIB).allocate(size)):
        assert (address_of(buffer) % 64, buffer.nbytes) == (0, size)


@pytest.mark.parametrize(
    "view", [lambda b: b[8:].view(np.float32).T, lambda b: b.data[5:], lambda b: b[:1].data]
)
def test_a_block_returns_only_when_its_last_view_dies(view):
    pool = PrivatePool(8 * MIB)
    buffer = pool.allocate(MIB)
    address, survivor = address_of(buffer), view(buffer)
    del buffer
    assert pool.idle_bytes == 0
    del survivor
    assert address_of(pool.allocate(MIB - 100)) == address


def test_idle_memory_is_bounded():
    pool = PrivatePool(3 * MIB)
    buffers = [pool.allocate(MIB) for _ in range(10)] + [pool.allocate(4 * MIB)]
    buffers.clear()
    assert pool.idle_bytes == 3 * MIB
    pool.close()
    pool.allocate(MIB)
    assert pool.idle_bytes == 0
