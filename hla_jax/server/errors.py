"""Errors in OpenAI's format."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from hla_jax.errors import (
    BusyError,
    CapacityError,
    ConfigError,
    DeadlineError,
    DistributedError,
    HlaError,
    PromptError,
    brief,
)

log = logging.getLogger("hla_jax.server")

_KINDS: dict[type[Exception], tuple[int, str]] = {
    BusyError: (429, "queue_full"),
    DeadlineError: (408, "deadline_exceeded"),
    CapacityError: (413, "too_large"),
    PromptError: (400, "invalid_prompt"),
    ConfigError: (400, "invalid_parameter"),
    DistributedError: (503, "unavailable"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"x-should-retry": "false"},  # OpenAI's clients would try again, past the deadline
    429: {"retry-after": "1"},
}


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        parameter: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers or _HEADERS.get(status))
        self.code, self.parameter = code, parameter

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        fields = {"type": _TYPES.get(self.status_code, kind), "param": self.parameter, "code": self.code}
        return {"error": {"message": self.detail.encode(errors="replace").decode(), **fields}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status_code, self.headers)


def client_left() -> ApiError:
    return ApiError(499, "client_left", "the client left")


def unavailable(why: str) -> ApiError:
    return ApiError(503, "unavailable", why)


def api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid(max(error.errors(), key=lambda fault: len(fault["loc"])))  # a union's best match
    if isinstance(error, HTTPException):
        code = error.detail.lower().replace(" ", "_")
        return ApiError(error.status_code, code, error.detail, headers=error.headers)
    for kind, (status, code) in _KINDS.items():
        if isinstance(error, kind):
            return ApiError(status, code, str(error))
    if isinstance(error, HlaError):
        return ApiError(500, "model_failed", str(error))
    return ApiError(500, "internal_error", f"the server failed with {type(error).__name__}; see its log")


def log_fault(error: BaseException) -> None:
    """Logs the type and traceback, but not the message, which might quote a prompt."""
    log.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())


def _invalid(fault: Mapping[str, Any]) -> ApiError:
    path = [part for part in fault["loc"][1:] if isinstance(part, int) or not _names_a_type(part)]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")[:200]
    if fault["type"] == "extra_forbidden":
        message = f"this server does not support {name}={brief(fault['input'])}"
        return ApiError(400, "unsupported_parameter", message, name)
    message = fault["msg"].removeprefix("Value error, ")[:500]
    return ApiError(400, "invalid_parameter", f"{name or 'the body'}: {message}", name or None)


def _names_a_type(part: str) -> bool:
    """Pydantic's paths also say which member of a union was tried."""
    return part in ("str", "int", "constrained-str") or "[" in part
