"""The options of a run, which travel as query parameters."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from joulewire_protocol.errors import RequestError

ExecutorName = Literal["reference", "xla", "onnxruntime"]
ExecutorChoice = Literal["auto", "reference", "xla", "onnxruntime"]
Precision = Literal["native", "float64", "float32", "tf32", "bfloat16", "float16"]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
RETURN_HEADER = "Joulewire-Return"  # with `keep`, the outputs to send back, as a hexadecimal mask
RELEASE_HEADER = "Joulewire-Release"  # the ids of resident tensors to delete, between commas
MEMO_HEADER = "Joulewire-Memo-Bytes"  # of text that ends a job's body, and is kept with the job
# On a request, how many bundles of one size its body holds. On the reply to one, how many such
# calls may be sent together; on the reply to several, the status and the size of each one's reply.
CALLS_HEADER = "Joulewire-Calls"
MAX_MEMO_BYTES = 2**20


def check_name(name: str, of: str = "program") -> str:
    if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
        raise RequestError(
            f"{name!r:.150} is not a {of} name: use up to 128 letters, digits, '.', '_' and "
            "'-', starting with a letter or digit"
        )
    return name


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])[:100]
            if first["type"] == "extra_forbidden":
                known = ", ".join(cls.model_fields)
                raise RequestError(f"there is no option {name!r}; use {known}") from None
            raise RequestError(f"option {name}={first['input']!r:.100}: {first['msg']}") from None


class JobOptions(Options):
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = Field(
        default=None,
        description="Seconds for waiting, compiling and running; the server has a default.",
    )


class RunOptions(JobOptions):
    executor: ExecutorChoice = Field(
        default="auto",
        description="`auto` is `onnxruntime` for a trusted model, and otherwise `xla` or the "
        "reference, whichever pays; the report's `fallback` says why it was not `xla`.",
    )
    precision: Precision = Field(default="native", description="The width of floating-point work.")
    verify: bool = Field(
        default=False, description="Run the reference too, and compare each output."
    )
    rtol: Tolerance | None = Field(
        default=None, description="Relative tolerance of the verification."
    )
    atol: Tolerance | None = Field(
        default=None, description="Absolute tolerance of the verification."
    )
    max_mismatches: int = Field(
        default=0, ge=0, description="Elements of each output that may differ."
    )
    keep: bool = Field(
        default=False, description="Leave the outputs on the server, as resident tensors."
    )


class RegisterOptions(JobOptions):
    max_batch_size: Annotated[int, Field(gt=0, le=2**31, strict=True)] | None = Field(
        default=None,
        description="Declares that rows along axis 0 are independent, so that calls may share a "
        "run of up to this many rows.",
    )


class ProfileOptions(JobOptions):
    tolerance: Tolerance | None = Field(
        default=None, description="The largest error that `best` may have."
    )
