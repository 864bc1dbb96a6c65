"""The processor's and the memory's energy counters, through Linux's powercap tree."""

import re
from pathlib import Path
from typing import NamedTuple

from joulewire_service.energy.meter import LostReadingError, Meter, MeterError

# Not intel-rapl-mmio:N, which is a second view of the same package.
_ZONE_FOLDER = re.compile(r"intel-rapl(:\d+)+")
# A package includes `core` and `uncore` but not `dram`; `psys` overlaps them all.
_COUNTED_NAME = re.compile(r"package-\d+(-die-\d+)?|dram")


class _Zone(NamedTuple):
    name: str
    counter: Path
    range_microjoules: int | None


class RaplMeter(Meter):
    source = "rapl"
    # The counters move every millisecond, but readings that fine are a side channel.
    poll_seconds = 0.1
    update_seconds = 0.001
    notes = ("RAPL meters whole processors, so the work of other processes is included",)

    def __init__(self, powercap_dir: Path) -> None:
        self._zones = _find_zones(powercap_dir)
        self._previous = self._read_counters()
        self.detail = "counts " + ", ".join(zone.name for zone in self._zones)

    def read(self) -> float:
        current = self._read_counters()
        previous, self._previous = self._previous, current
        microjoules = 0
        for zone, before, after in zip(self._zones, previous, current, strict=True):
            microjoules += after - before
            if after < before:
                if zone.range_microjoules is None or zone.range_microjoules < before:
                    raise LostReadingError(f"{zone.name} went down, and its range is unknown")
                microjoules += zone.range_microjoules
        return microjoules / 1e6

    def _read_counters(self) -> list[int]:
        try:
            return [int(zone.counter.read_bytes()) for zone in self._zones]
        except PermissionError as error:
            raise MeterError(
                f"permission denied on {error.filename}; since Linux 5.10 only root may read "
                "energy_uj, so grant the server's user read access to those files"
            ) from None
        except (OSError, ValueError) as error:
            raise MeterError(f"an energy_uj file cannot be read: {error}") from None


def _find_zones(powercap_dir: Path) -> list[_Zone]:
    # /sys/class/powercap lists every zone at its top; /sys/devices/virtual/powercap nests them.
    patterns = ("intel-rapl:*", "intel-rapl:*/intel-rapl:*", "intel-rapl/**/intel-rapl:*")
    try:
        folders = {path.name: path for pattern in patterns for path in powercap_dir.glob(pattern)}
        names = {
            path: (path / "name").read_text().strip()
            for folder, path in sorted(folders.items())
            if _ZONE_FOLDER.fullmatch(folder)
        }
    except (OSError, ValueError) as error:
        raise MeterError(
            f"a zone under {powercap_dir} cannot be read: {error}; in a container, mount "
            "/sys/devices/virtual/powercap read-only and name it with --powercap-dir"
        ) from None
    zones = [
        _Zone(name, path / "energy_uj", _read_range(path))
        for path, name in names.items()
        if _COUNTED_NAME.fullmatch(name)
    ]
    if all(zone.name == "dram" for zone in zones):
        raise MeterError(
            f"no RAPL package under {powercap_dir}: macOS and most virtual machines have none; "
            "on a Linux host, load intel_rapl_msr; in a container, mount "
            "/sys/devices/virtual/powercap read-only and name it with --powercap-dir"
        )
    return zones


def _read_range(zone: Path) -> int | None:
    try:
        return int((zone / "max_energy_range_uj").read_bytes())
    except (OSError, ValueError):
        return None
