"""Spares a call its trace, when a trace could only give what an earlier one gave.

A function is determined by its code and the values that the code can obtain. `names` lists what
the code mentions, and `keys` follows those names to every such value. Each must be of a kind that
can be compared, or a callable that `allowed` lists. Anything else has no key, and is traced.
"""
