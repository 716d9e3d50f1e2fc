"""The errors that users see."""

from typing import Any

HTTP_STATUS = {
    "invalid_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "model_not_found": 404,
    "duplicate_request": 409,
    "cancelled": 409,
    "too_large": 413,
    "queue_full": 429,
    "quota_exceeded": 429,
    "generation_failed": 500,
    "out_of_memory": 500,
    "unavailable": 503,
    "queue_expired": 503,
    # These two only ever appear in a job or its events. The status decides their `type`.
    "lease_expired": 408,
    "connection_stalled": 408,
}


class StartError(Exception):
    """The engine cannot start. The message is one line."""


class ExecutorLost(StartError):
    """No worker can run any more, for example because Ray has died. It also aborts a start."""


class JobError(Exception):
    """A request was refused, or its job failed. `param` names the field at fault, if one is."""

    def __init__(
        self, code: str, message: str, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(code, message, param, retry_after)
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after

    @classmethod
    def from_json(cls, fields: dict[str, Any], retry_after: int | None = None) -> "JobError":
        return cls(fields["code"], fields["message"], fields["param"], retry_after)

    def __str__(self) -> str:
        return self.message

    @property
    def http_status(self) -> int:
        return HTTP_STATUS[self.code]

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.http_status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.http_status == 429 else kind
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


def invalid(param: str | None, problem: str) -> JobError:
    return JobError("invalid_request", f"{param}: {problem}" if param else problem, param)


def cancelled() -> JobError:
    return JobError("cancelled", "the job was cancelled")
