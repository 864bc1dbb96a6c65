"""Seeded damage to a payload."""

import re

_WORDS = [0, 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
_TOKENS = [
    *(b"-1", b"0", b"1", b"2", b"7", b"64", b"1.5", b"1e999", b"4294967296", b"9" * 19, b"9" * 400),
    *(b"null", b"true", b"[]", b"{}", b"[[]]", b'""', b'"nan"', b'"\\ud800"', b'"id"', b'"int8"'),
    *(b'"complex64"', b'"bool"', b'"bfloat16"', b'"uint64"'),
]
_TOKEN = re.compile(rb'"[^"]*"|-?\d+(?:\.\d+)?|\[[^][]*\]')


def mutate(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        at = random.randrange(len(data) + 1)
        choice = random.randrange(8)
        if choice == 0:
            data[at : at + 1] = random.randbytes(1)
        elif choice == 1:
            del data[at : random.choice([at + 1, at + 8, len(data)])]
        elif choice == 2:
            data[at:at] = random.randbytes(random.choice([1, 4, 8]))
        elif choice == 3:
            data[at : at + 8] = random.choice(_WORDS).to_bytes(8, "little")
        elif spans := [token.span() for token in _TOKEN.finditer(bytes(data))]:
            start, end = random.choice(spans)
            other = data[slice(*random.choice(spans))]
            # Padding keeps a binary header's length right, so that the damage gets past it.
            data[start:end] = random.choice([*_TOKENS, other, other]).ljust(end - start)
    return bytes(data)
