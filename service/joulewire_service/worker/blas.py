"""Two workers with full BLAS thread pools slow each other up to 80-fold."""

from typing import Any

from threadpoolctl import ThreadpoolController


class BlasThreads:
    def __init__(self) -> None:
        self._limit: Any = None
        self.find_libraries()

    def find_libraries(self) -> None:
        """SciPy brings a BLAS of its own when it is imported."""
        self.share(crowded=False)
        self._libraries = ThreadpoolController().select(user_api="blas")

    def share(self, crowded: bool) -> None:
        """Use one thread while other workers are busy, and all of them otherwise."""
        if crowded and self._limit is None:
            self._limit = self._libraries.limit(limits=1)
        elif not crowded and self._limit is not None:
            self._limit.restore_original_limits()
            self._limit = None
