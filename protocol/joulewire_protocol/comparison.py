"""Whether two tensors agree, and where they do not."""

from pydantic import BaseModel


class Comparison(BaseModel):
    passed: bool


class Verification(BaseModel):
    passed: bool
    outputs: tuple[Comparison, ...] = ()
