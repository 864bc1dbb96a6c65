"""The server's settings. Each is both a flag and a `JOULEWIRE_*` variable."""

import argparse
import ipaddress
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    DirectoryPath,
    Field,
    FilePath,
    SecretStr,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from joulewire_protocol.codecs import Limits
from joulewire_protocol.errors import RequestError
from joulewire_service import system

GIB = 2**30
Bytes = Annotated[int, BeforeValidator(TypeAdapter(ByteSize).validate_python), Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# Kubernetes sets JOULEWIRE_PORT itself for a Service of that name, so the variables are longer.
_SHORT_FLAGS = {"listen_host": "--host", "listen_port": "--port"}


def _share_of_memory(divisor: int, description: str) -> Any:
    return Field(default_factory=lambda: system.memory_bytes() // divisor, description=description)


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "joulewire"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="JOULEWIRE_", env_ignore_empty=True, frozen=True)

    listen_host: str = Field(
        default="127.0.0.1", description="Address; beyond loopback it needs a token."
    )
    listen_port: int = Field(default=8470, ge=0, le=65535, description="Port; 0 picks a free one.")
    token: SecretStr | None = Field(
        default=None,
        description="The administrator's bearer token; with it, every client needs one.",
    )
    ssl_certfile: FilePath | None = Field(default=None, description="Certificate, to serve HTTPS.")
    ssl_keyfile: FilePath | None = Field(default=None, description="The certificate's private key.")
    device: Literal["auto", "cpu", "gpu", "tpu"] = Field(
        default="auto", description="Where the xla executor runs: auto, cpu, gpu or tpu."
    )
    workers: Count | None = Field(
        default=None,
        description="Worker processes; by default one per accelerator, or 2 to 8 on a CPU.",
    )
    data_dir: Path = Field(
        default_factory=_default_data_dir,
        description="Programs, users and accounts; by default ~/.local/share/joulewire.",
    )
    ray: str | None = Field(default=None, description="A Ray cluster to run the workers on.")
    models: DirectoryPath | None = Field(
        default=None, description="Serve a folder of .onnx files, or a Triton model repository."
    )
    trust_uploads: bool = Field(
        default=False, description="Let onnxruntime run uploaded models, as it does --models."
    )
    log_format: Literal["text", "json"] = Field(default="text", description="text or json.")
    log_level: Literal["info", "warning"] = Field(
        default="info", description="info logs each request; warning logs only trouble."
    )

    powercap_dir: Path = Field(
        default=Path("/sys/class/powercap"), description="Where RAPL is read."
    )
    cpu_watts: Amount | None = Field(
        default=None, description="Modelled watts per busy vCPU; by default chosen by processor."
    )
    accelerator_watts: Amount | None = Field(
        default=None, description="Modelled watts of an accelerator that has no meter."
    )
    grams_per_kwh: Rate | None = Field(
        default=None, description="Grams of CO2 for each kWh, to show in usage."
    )
    price_per_kwh: Rate | None = Field(
        default=None, description="The price of a kWh, in any currency, to show in usage."
    )
    profile_seconds: Amount = Field(
        default=60, description="Time that one profile may spend measuring."
    )

    timeout_seconds: Amount = Field(default=300, description="Deadline of a job that names none.")
    max_timeout_seconds: Amount = Field(
        default=3600, description="Longest deadline that a job may name."
    )
    max_compile_seconds: Amount = Field(
        default=20, description="Estimated compile time above which auto uses the reference."
    )
    stall_seconds: Amount = Field(
        default=30, description="How long a transfer may make no progress."
    )
    tensor_idle_seconds: Amount = Field(
        default=86400, description="Life of an unused resident tensor, and of a job's result."
    )
    max_body_bytes: Bytes = Field(default=GIB, description="Size of a request's body.")
    max_header_bytes: Bytes = Field(
        default=65536, description="Size of a request's URL and headers."
    )
    max_bundle_header_bytes: Bytes = Field(
        default=GIB // 4, description="Size of a bundle's header."
    )
    max_json_depth: Count = Field(default=128, le=190, description="Nesting of JSON.")
    max_tensors: Count = Field(default=65536, description="Tensors in one payload.")
    max_rank: Count = Field(default=64, le=64, description="Axes of a tensor.")
    max_graph_nodes: Count = Field(
        default=1_000_000, description="Nodes of a graph, nested ones too."
    )
    max_loop_depth: Count = Field(default=16, le=32, description="Nesting of loops and branches.")
    memory_bytes: Bytes = _share_of_memory(
        2, "A job's estimated peak memory; by default half of the machine's or container's."
    )
    max_inflight_bytes: Bytes = _share_of_memory(
        4, "Bodies and replies held at once, unless there is only one; by default a quarter."
    )
    max_queue_length: Count = Field(default=256, description="Jobs waiting for a worker.")
    max_programs: Count = Field(
        default=1024, description="Named programs, and as many held by digest."
    )
    max_program_bytes: Bytes = _share_of_memory(4, "All stored programs; by default a quarter.")
    max_resident_tensors: Count = Field(default=65536, description="Resident tensors.")
    max_resident_bytes: Bytes = _share_of_memory(4, "All resident tensors; by default a quarter.")
    max_compile_cache_bytes: Bytes = Field(default=GIB, description="Compiled code kept on disk.")

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if self.token is None and not is_loopback(self.listen_host):
            raise RequestError(
                f"refusing to listen on {self.listen_host!r} without a token: set "
                "JOULEWIRE_TOKEN to a long random secret, or listen on 127.0.0.1"
            )
        token = "x" if self.token is None else self.token.get_secret_value()
        if not (token.isascii() and token.isprintable() and token and token == token.strip()):
            raise RequestError("the token must be printable ASCII, with no space at either end")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise RequestError("--ssl-keyfile needs --ssl-certfile")
        return self

    @property
    def codec_limits(self) -> Limits:
        return Limits(*(getattr(self, name) for name in Limits._fields))

    def limits(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self
            if name.startswith("max_") or name.endswith(("_bytes", "_seconds"))
        }


class PrivateSettings(Settings):
    """Of the server of `jw.local()`, whose owner waits while it starts."""

    imports_on_need: ClassVar[bool] = True


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def flag_of(name: str) -> str:
    return _SHORT_FLAGS.get(name, "--" + name.replace("_", "-"))


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        "joulewire serve",
        usage="%(prog)s [options]",
        description="Start a server. Each flag is also a variable, JOULEWIRE_ and the name in "
        "capitals. Sizes may have units, as in 2GiB.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, field in Settings.model_fields.items():
        known = field.default_factory is None and field.default is not None
        default = f" [{field.default}]" if known else ""
        bare: dict[str, Any] = {"nargs": "?", "const": True} if field.annotation is bool else {}
        parser.add_argument(flag_of(name), dest=name, help=f"{field.description}{default}", **bare)
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    return vars(parser.parse_args(arguments))


def load(kind: type[Settings] = Settings, /, **flags: Any) -> Settings:
    """The settings from flags, then variables, then defaults."""
    try:
        return kind(**flags)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise RequestError(
            f"{flag_of(name)} (or JOULEWIRE_{name.upper()}) is {first['input']!r}: {first['msg']}"
        ) from None
