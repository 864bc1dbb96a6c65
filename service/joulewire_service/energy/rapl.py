"""The processor's and the memory's energy counters, through Linux's powercap tree."""

import re
from itertools import combinations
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
    package: str  # "package-0", for each of its dies and their memory too


class RaplMeter(Meter):
    source = "rapl"
    # The counters move every millisecond, but readings that fine are a side channel.
    poll_seconds = 0.1
    update_seconds = 0.001
    notes = ("RAPL meters whole processors, so the work of other processes is included",)

    def __init__(self, powercap_dir: Path) -> None:
        self._zones = _find_zones(powercap_dir)
        self.packages = len({zone.package for zone in self._zones if zone.name != "dram"})
        # Some processors list one counter once for each die. These pairs may be such mirrors.
        self._pairs = [
            (first, second)
            for first, second in combinations(self._zones, 2)
            if first.package == second.package and (first.name == "dram") == (second.name == "dram")
        ]
        self._drop_mirrors()
        self._previous = dict(zip(self._zones, _read_counters(self._zones), strict=True))

    def read(self) -> float:
        if self._pairs:
            self._drop_mirrors()
        current = dict(zip(self._zones, _read_counters(self._zones), strict=True))
        previous, self._previous = self._previous, current
        microjoules = 0
        for zone, after in current.items():
            before = previous[zone]
            microjoules += after - before
            if after < before:
                if zone.range_microjoules is None or zone.range_microjoules < before:
                    raise LostReadingError(f"{zone.name} went down, and its range is unknown")
                microjoules += zone.range_microjoules
        return microjoules / 1e6

    def _drop_mirrors(self) -> None:
        """A mirror, read between two reads of its original, lies between them."""
        for first, second in self._pairs.copy():
            before, between, after = _read_counters([first, second, first])
            if before <= after and (between or after):  # neither a wrap, nor yet to start
                self._pairs.remove((first, second))
                if before <= between <= after and second in self._zones:
                    self._zones.remove(second)
        self.detail = "counts " + ", ".join(zone.name for zone in self._zones)


def _read_counters(zones: list[_Zone]) -> list[int]:
    try:
        return [int(zone.counter.read_bytes()) for zone in zones]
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
    by_folder = {path.name: name for path, name in names.items()}

    def package(path: Path) -> str:
        top = ":".join(path.name.split(":")[:2])
        return by_folder.get(top, top).partition("-die-")[0]

    zones = [
        _Zone(name, path / "energy_uj", _read_range(path), package(path))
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
