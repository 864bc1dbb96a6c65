"""A job, as `GET /v1/jobs` describes it."""

from datetime import datetime
from typing import Literal

from joulewire_protocol.reports import Part

JobStatus = Literal["queued", "running", "done", "failed", "cancelled"]


class JobError(Part):
    code: str
    detail: str


class JobInfo(Part):
    id: str  # also its report's
    user: str
    program: str | None  # a name or a digest; None for a graph that came in the body
    kind: str  # "submitted", or for one whose caller is waiting, "run", "profile" or "upload"
    status: JobStatus
    created: datetime
    started: datetime | None = None  # while it runs
    expires: datetime | None = None  # once it has ended
    error: JobError | None = None
    memo: str | None = None  # as it was submitted; never in a listing
