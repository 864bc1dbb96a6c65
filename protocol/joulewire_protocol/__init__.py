"""What both ends of the wire agree on. Only `encode` and `decode` are public."""

from joulewire_protocol.codecs import decode, encode

__all__ = ["decode", "encode"]
