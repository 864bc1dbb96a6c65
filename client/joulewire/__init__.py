"""The joulewire SDK."""
