"""The figure given where there is no counter: seconds of use times a fixed number of watts."""

import re
from pathlib import Path
from typing import NamedTuple

from joulewire_service.messages.usage import Component, Window

# The truth is taken to lie within this factor of the model.
UNCERTAINTY = 2.0
SHORTEST_SECONDS = 1e-6
_CLOCK_TICK_SECONDS = 0.01

# Cloud Carbon Footprint's watts per busy vCPU: "Max Watts" in coefficients-aws-use.csv of
# github.com/cloud-carbon-footprint/ccf-coefficients. Virtual machines often hide the processor's
# name, but not its vendor, family and model or, on Arm, its implementer, architecture and part.
_UNKNOWN_WATTS = 3.5
_INTEL, _AMD, _ARM = "GenuineIntel", "AuthenticAMD", "0x41"
_PROCESSORS = (
    (_INTEL, 6, {0x2D}, "Sandy Bridge", 8.63),
    (_INTEL, 6, {0x3E}, "Ivy Bridge", 5.56),
    (_INTEL, 6, {0x3F}, "Haswell", 5.60),
    (_INTEL, 6, {0x4F, 0x56}, "Broadwell", 3.69),
    (_INTEL, 6, {0x55}, "Skylake or Cascade Lake", 4.06),
    (_INTEL, 6, {0x9E}, "Coffee Lake", 5.42),
    (_INTEL, 6, {0x6A, 0x6C}, "Ice Lake", 3.76),
    (_INTEL, 6, {0x8F}, "Sapphire Rapids", 4.16),
    (_INTEL, 6, {0xCF}, "Emerald Rapids", 4.48),
    (_INTEL, 6, {0xAD, 0xAE}, "Granite Rapids", 2.53),
    (_AMD, 0x17, {0x01}, "1st generation EPYC", 2.60),
    (_AMD, 0x17, range(0x30, 0x40), "2nd generation EPYC", 1.69),
    (_AMD, 0x19, range(0x10), "3rd generation EPYC", 1.96),
    (_AMD, 0x19, {*range(0x10, 0x20), *range(0xA0, 0xB0)}, "4th generation EPYC", 2.28),
    (_AMD, 0x1A, range(0x20), "5th generation EPYC", 8.96),
    (_ARM, 8, {0xD0C}, "Neoverse N1, as in Graviton2", 1.69),
    (_ARM, 8, {0xD40}, "Neoverse V1, as in Graviton3", 1.69),
    (_ARM, 8, {0xD4F}, "Neoverse V2, as in Graviton4", 1.69),
)
_IDENTITIES = (
    r"vendor_id\s*: (\w+)\ncpu family\s*: (\d+)\nmodel\s*: (\d+)",
    r"CPU implementer\s*: (\w+)\nCPU architecture\s*: (\d+)\n.*\nCPU part\s*: (0x[0-9a-f]+)",
)


class Model(NamedTuple):
    source: str
    watts: float | None
    detail: str

    def component(self, seconds: float) -> Component:
        if self.watts is None:
            return Component(self.source, "unavailable", None, None, None)
        joules = self.watts * max(seconds, SHORTEST_SECONDS)
        return Component(
            self.source, "modelled", joules, joules / UNCERTAINTY, joules * UNCERTAINTY
        )


def busy_cpu_seconds(window: Window) -> float:
    # Some sandboxes count CPU time in whole ticks, and a short job then reads zero.
    return window.cpu_seconds or min(window.seconds, _CLOCK_TICK_SECONDS)


def cpu_model(watts: float | None, cpuinfo: Path = Path("/proc/cpuinfo")) -> Model:
    basis = "set by --cpu-watts"
    if watts is None:
        name, watts = _identify(cpuinfo)
        basis = f"{name}; --cpu-watts overrides it"
    return Model("cpu-model", watts, f"CPU time x {watts:g} W per busy vCPU ({basis})")


def accelerator_model(watts: float | None) -> Model:
    if watts is None:
        return Model("accelerator-model", None, "set --accelerator-watts to model the device")
    return Model("accelerator-model", watts, f"run time x {watts:g} W (set by --accelerator-watts)")


def _identify(cpuinfo: Path) -> tuple[str, float]:
    try:
        text = cpuinfo.read_text()
    except OSError:
        text = ""
    for found in filter(None, (re.search(pattern, text) for pattern in _IDENTITIES)):
        for vendor, family, models, name, watts in _PROCESSORS:
            if (vendor, family) == (found[1], int(found[2])) and int(found[3], 0) in models:
                return name, watts
    return "unknown processor", _UNKNOWN_WATTS
