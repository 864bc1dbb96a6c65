"""Tensor files, as ordered dicts of name to array. The suffix says which format."""

from joulewire._files.reading import TensorFile, open_file, read
from joulewire._files.writing import check_writable, write

__all__ = ["TensorFile", "check_writable", "open_file", "read", "write"]
