"""Errors in OpenAI's format."""

import itertools
import logging
import traceback
from collections.abc import Mapping, Sequence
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


def unsupported(name: str, value: Any) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"this server does not support {name}={brief(value)}", name)


def api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors(), error.body)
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


def _invalid(faults: Sequence[Mapping[str, Any]], body: Any) -> ApiError:
    """Reports one fault. Of a union's members, it is that of the one which read furthest."""

    def progress(fault: Mapping[str, Any]) -> tuple[int, list[int], bool]:
        path = _path(fault, body)
        return len(path), [part for part in path if isinstance(part, int)], not _is_of_another_type(fault)

    fault = max(faults, key=progress)
    name = _name(path := _path(fault, body))
    if fault["type"] == "extra_forbidden":
        return unsupported(name, fault["input"])
    tied = [each for each in faults if _path(each, body) == path] if _is_of_another_type(fault) else [fault]
    first, *others = dict.fromkeys(each["msg"].removeprefix("Value error, ") for each in tied)
    message = " or ".join([first, *(each.removeprefix("Input should be ") for each in others)])[:500]
    for other in faults if fault["type"] == "missing" else ():  # it may have been given in the field's place
        if other["type"] == "extra_forbidden" and other["loc"][:-1] == fault["loc"][:-1]:
            message += f"; {unsupported(_name(_path(other, body)), other['input']).detail}"
    return ApiError(400, "invalid_parameter", f"{name or 'the body'}: {message}", name or None)


def _name(path: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")[:200]


def _is_of_another_type(fault: Mapping[str, Any]) -> bool:
    is_no_word = fault["type"] == "literal_error" and not isinstance(fault["input"], str)
    return is_no_word or fault["type"].endswith("_type")


def _path(fault: Mapping[str, Any], body: Any) -> list[str | int]:
    """Locates a fault in the body. Pydantic's own path also says which member of each union was tried."""
    source, *parts = fault["loc"]
    if source != "body":
        return parts
    path, value = [], body
    for part, following in itertools.zip_longest(parts, parts[1:]):
        if isinstance(value, dict):
            is_step = part in value and not (part == value.get("type") and following in value)
        else:
            is_step = isinstance(value, list) and isinstance(part, int)
        if is_step:
            path.append(part)
            value = value[part]
        elif following is None and fault["type"] == "missing":
            path.append(part)
    return path
