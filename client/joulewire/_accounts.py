"""The steps that read a server's accounts, and that manage its users."""

from contextlib import suppress
from datetime import date, datetime
from typing import TypeAlias
from urllib.parse import urlencode

from joulewire._http.exchange import exchange, exchange_json
from joulewire._http.messages import Headers, Request, Steps
from joulewire_protocol.accounts import UsageQuery, UsageRow, UserLimits
from joulewire_protocol.errors import RequestError
from joulewire_protocol.options import check_name

Day: TypeAlias = date | str | None


def usage_query(by: str, since: Day, until: Day) -> UsageQuery:
    days = {"since": _day("since", since), "until": _day("until", until)}
    return UsageQuery.parse({"by": by, **days})


def usage(query: UsageQuery) -> Steps[list[UsageRow]]:
    answer = yield from exchange_json(Request("GET", _usage_route(query)))
    return list(map(UsageRow.model_validate, answer["rows"]))


def usage_csv(query: UsageQuery) -> Steps[str]:
    reply = yield from exchange(Request("GET", _usage_route(query), (("Accept", "text/csv"),)))
    return reply.body.tobytes().decode(errors="replace")


def users() -> Steps[dict[str, UserLimits]]:
    listing = yield from exchange_json(Request("GET", "/v1/users"))
    return {
        user["name"]: UserLimits.parse({name: user.get(name) for name in UserLimits.model_fields})
        for user in listing["users"]
    }


def put_user(name: str, limits: UserLimits, *, must_be_new: bool) -> Steps[str | None]:
    """Gives the token of a new user."""
    headers: Headers = (("Content-Type", "application/json"),)
    headers += (("If-None-Match", "*"),) if must_be_new else ()
    request = Request("PUT", _user_route(name), headers, [limits.model_dump_json().encode()])
    token: str | None = (yield from exchange_json(request)).get("token")
    return token


def remove_user(name: str) -> Steps[None]:
    yield from exchange(Request("DELETE", _user_route(name)))


def _day(label: str, given: Day) -> date | None:
    """Stricter than pydantic, which takes a number for a Unix time and midnight for a day."""
    if isinstance(given, datetime):
        raise RequestError(
            f"{label} is a datetime, but usage is counted in whole UTC days; "
            "give a date, such as its .astimezone(datetime.UTC).date()"
        )
    if given is None or isinstance(given, date):
        return given
    with suppress(TypeError, ValueError):
        return date.fromisoformat(given)
    raise RequestError(f"{label}={given!r:.100} is not a day; write it like 2027-01-31")


def _usage_route(query: UsageQuery) -> str:
    return f"/v1/usage?{urlencode(query.model_dump(mode='json', exclude_none=True))}"


def _user_route(name: str) -> str:
    return f"/v1/users/{check_name(name, 'user')}"
