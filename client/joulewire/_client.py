"""The two clients. They differ only in how they wait."""

from collections.abc import Iterable
from typing import Any, NoReturn, Self

from joulewire import _accounts
from joulewire._accounts import Day
from joulewire._calls import Calls, run_options
from joulewire._invocations import invocation_of
from joulewire._jobs import Job, Jobs
from joulewire._mapping import AsyncResults, Batch, Results
from joulewire._program_cache import Runnable
from joulewire._releasing import Releaser
from joulewire._resident import ResidentTensor
from joulewire._results import Result
from joulewire._scopes import AsyncScope, Scope
from joulewire_protocol.accounts import Grouping, UsageRow
from joulewire_protocol.options import ExecutorChoice, Precision, ProfileOptions
from joulewire_protocol.profiles import Profile
from joulewire_tracer import Program


class _Unpicklable:
    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a client cannot be pickled or deep-copied; pass on its .url and .token, and make "
            "another from them. For a resident tensor, pass on its .id, and use client.tensor(id)"
        )


class Client(_Unpicklable):
    """A connection to a server. Threads and forked processes may share one.

    `url` and `token` default to `JOULEWIRE_URL` and `JOULEWIRE_TOKEN`. `codec` is the format in
    which runs travel: `bundle`, `json`, `npy`, `ref` or `ckhd`.
    """

    _use_proxy = True  # if the environment names one

    def __init__(
        self, url: str | None = None, *, token: str | None = None, codec: str = "bundle"
    ) -> None:
        from joulewire._http.endpoint import Endpoint  # httpx is slow to import
        from joulewire._http.transport import Transport

        endpoint = Endpoint(url, token, use_proxy=self._use_proxy)
        self.url, self.token = endpoint.url, endpoint.token
        self._transport = Transport(endpoint)
        self._drive = self._transport.drive
        self._releaser = Releaser(self._drive, blocking=True)
        self._calls = Calls(codec, self._drive, self._releaser)
        self._jobs = Jobs(self._calls, self._drive)

    def run(
        self,
        program: Runnable,
        *inputs: Any,
        executor: ExecutorChoice = "auto",
        precision: Precision = "native",
        verify: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        max_mismatches: int = 0,
        timeout: float | None = None,
        keep: bool = False,
        out: Any = None,
    ) -> Result:
        """Run a function, a `Program` or a registered name on the server.

        A function is traced again unless all that it reads is provably unchanged. `verify` also
        runs the reference, and raises `VerificationError` if the outputs differ. `timeout` is in
        seconds. `keep` leaves the results on the server, and `out` receives them in your arrays.
        """
        options = run_options(
            executor=executor,
            precision=precision,
            verify=verify,
            rtol=rtol,
            atol=atol,
            max_mismatches=max_mismatches,
            timeout=timeout,
            keep=keep,
        )
        return self._drive(self._calls.call(program, inputs, options, out))

    def map(
        self,
        program: Runnable,
        inputs: Iterable[Any],
        *,
        in_flight: int | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Results:
        """Run a program on each item of `inputs`, and yield the results in order.

        An item is a tuple of arguments, or the only one. `options` are `run`'s, but for `out`.
        At most `in_flight` runs are under way, by default twice the server's workers. The iterator
        totals their energy in `.joules`, and `progress` shows a bar.
        """
        batch = Batch(self._calls, program, inputs, in_flight, progress, run_options(**options))
        return Results(batch, self._transport)

    def submit(
        self,
        program: Runnable,
        *inputs: Any,
        executor: ExecutorChoice = "auto",
        precision: Precision = "native",
        verify: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        max_mismatches: int = 0,
        timeout: float | None = None,
        keep: bool = False,
    ) -> Job:
        """Start a run that outlives this process. Any client finds it again by the job's `.id`.

        The options are `run`'s. A function must not write its arguments or other arrays, and its
        graph must not break.
        """
        options = run_options(
            executor=executor,
            precision=precision,
            verify=verify,
            rtol=rtol,
            atol=atol,
            max_mismatches=max_mismatches,
            timeout=timeout,
            keep=keep,
        )
        return self._drive(self._jobs.submit(program, inputs, options))

    def job(self, id: str) -> Job:
        """The job with this id, whichever process submitted it."""
        return self._drive(self._jobs.find(id))

    def jobs(self) -> list[Job]:
        """Your jobs, oldest first, with the ordinary calls that are under way."""
        return self._drive(self._jobs.find_all())

    def usage(
        self, *, by: Grouping = "user", since: Day = None, until: Day = None
    ) -> list[UsageRow]:
        """Jobs and joules by `user`, `program`, `device` or `day`.

        `since` and `until` are UTC days, as a `date` or ISO text. Both are included.
        """
        return self._drive(_accounts.usage(_accounts.usage_query(by, since, until)))

    def profile(
        self,
        program: Runnable,
        *inputs: Any,
        tolerance: float | None = None,
        timeout: float | None = None,
    ) -> Profile:
        """Measure time, energy and error on each executor and precision, and pick the `.best`."""
        options = ProfileOptions.parse({"tolerance": tolerance, "timeout": timeout})
        return self._drive(self._calls.profile(invocation_of(program, inputs), options))

    def put(self, array: Any) -> ResidentTensor:
        """Copy an array to the server once, for use as an input of any number of runs."""
        return self._drive(self._calls.put(array))

    def tensor(self, id: str) -> ResidentTensor:
        """The resident tensor with this id, whichever client put it there."""
        return self._drive(self._calls.tensor(id))

    def tensors(self) -> list[ResidentTensor]:
        """The resident tensors on the server. Listing them does not put off their expiry."""
        return self._drive(self._calls.tensors())

    def scope(self) -> Scope:
        """For `with`. At its end, the resident tensors that this thread made inside are deleted,
        but for those given to its `.keep(tensor)`.
        """
        return Scope(self._releaser)

    def register(self, name: str, program: Program, *, max_batch_size: int | None = None) -> None:
        """Store a program under a name that outlives restarts, replacing any of that name.

        `max_batch_size` declares that a model's rows along axis 0 are independent, so that calls
        which wait together may share a run of up to that many rows.
        """
        self._drive(self._calls.register(name, program, max_batch_size))

    def unregister(self, name: str) -> None:
        """Delete a named program."""
        self._drive(self._calls.cache.delete(name))

    def programs(self) -> dict[str, dict[str, Any]]:
        """The description of each named program, by name."""
        return self._drive(self._calls.programs())

    def info(self) -> dict[str, Any]:
        """The server's versions, workers, devices, meters and limits."""
        return self._drive(self._calls.info())

    def close(self) -> None:
        self._releaser.wait()
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Unpicklable):
    """`Client` for asyncio: the same arguments and methods, to be awaited."""

    def __init__(
        self, url: str | None = None, *, token: str | None = None, codec: str = "bundle"
    ) -> None:
        from joulewire._http.async_transport import AsyncTransport  # asyncio is slow to import
        from joulewire._http.endpoint import Endpoint

        endpoint = Endpoint(url, token)
        self.url, self.token = endpoint.url, endpoint.token
        self._transport = AsyncTransport(endpoint)
        self._drive = self._transport.drive
        self._releaser = Releaser(self._transport.blocking.drive, blocking=False)
        self._calls = Calls(codec, self._drive, self._releaser)
        self._jobs = Jobs(self._calls, self._drive)

    async def run(
        self,
        program: Runnable,
        *inputs: Any,
        executor: ExecutorChoice = "auto",
        precision: Precision = "native",
        verify: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        max_mismatches: int = 0,
        timeout: float | None = None,
        keep: bool = False,
        out: Any = None,
    ) -> Result:
        options = run_options(
            executor=executor,
            precision=precision,
            verify=verify,
            rtol=rtol,
            atol=atol,
            max_mismatches=max_mismatches,
            timeout=timeout,
            keep=keep,
        )
        return await self._drive(self._calls.call(program, inputs, options, out))

    def map(
        self,
        program: Runnable,
        inputs: Iterable[Any],
        *,
        in_flight: int | None = None,
        progress: bool = False,
        **options: Any,
    ) -> AsyncResults:
        batch = Batch(self._calls, program, inputs, in_flight, progress, run_options(**options))
        return AsyncResults(batch, self._transport)

    async def submit(
        self,
        program: Runnable,
        *inputs: Any,
        executor: ExecutorChoice = "auto",
        precision: Precision = "native",
        verify: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        max_mismatches: int = 0,
        timeout: float | None = None,
        keep: bool = False,
    ) -> Job:
        options = run_options(
            executor=executor,
            precision=precision,
            verify=verify,
            rtol=rtol,
            atol=atol,
            max_mismatches=max_mismatches,
            timeout=timeout,
            keep=keep,
        )
        return await self._drive(self._jobs.submit(program, inputs, options))

    async def job(self, id: str) -> Job:
        return await self._drive(self._jobs.find(id))

    async def jobs(self) -> list[Job]:
        return await self._drive(self._jobs.find_all())

    async def usage(
        self, *, by: Grouping = "user", since: Day = None, until: Day = None
    ) -> list[UsageRow]:
        return await self._drive(_accounts.usage(_accounts.usage_query(by, since, until)))

    async def profile(
        self,
        program: Runnable,
        *inputs: Any,
        tolerance: float | None = None,
        timeout: float | None = None,
    ) -> Profile:
        options = ProfileOptions.parse({"tolerance": tolerance, "timeout": timeout})
        return await self._drive(self._calls.profile(invocation_of(program, inputs), options))

    async def put(self, array: Any) -> ResidentTensor:
        return await self._drive(self._calls.put(array))

    async def tensor(self, id: str) -> ResidentTensor:
        return await self._drive(self._calls.tensor(id))

    async def tensors(self) -> list[ResidentTensor]:
        return await self._drive(self._calls.tensors())

    def scope(self) -> AsyncScope:
        return AsyncScope(self._releaser)

    async def register(
        self, name: str, program: Program, *, max_batch_size: int | None = None
    ) -> None:
        await self._drive(self._calls.register(name, program, max_batch_size))

    async def unregister(self, name: str) -> None:
        await self._drive(self._calls.cache.delete(name))

    async def programs(self) -> dict[str, dict[str, Any]]:
        return await self._drive(self._calls.programs())

    async def info(self) -> dict[str, Any]:
        return await self._drive(self._calls.info())

    async def aclose(self) -> None:
        try:
            await self._releaser.async_wait()
        finally:
            self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
