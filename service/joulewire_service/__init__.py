"""The joulewire server; start it with `joulewire serve`."""
