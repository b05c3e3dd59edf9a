"""Why a request wasn't served, in words for the client and in each API's codes."""

import logging
import traceback

import grpc

logger = logging.getLogger(__name__)


class RequestError(Exception):
    http_status = 500
    grpc_status = grpc.StatusCode.INTERNAL
    field: str | None = None


class InvalidRequest(RequestError):
    http_status = 400
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT

    def __init__(self, field: str, problem: str) -> None:
        # Either part can quote the client, and gRPC carries the message in a small header.
        self.field, self.problem = field[:100], problem[:400]
        super().__init__(f"{self.field}: {self.problem}")


class ContextLengthExceeded(InvalidRequest):
    """A shorter prompt, or fewer tokens of output, would be served."""


class UnknownModel(InvalidRequest):
    http_status = 404
    grpc_status = grpc.StatusCode.NOT_FOUND


class TooLarge(InvalidRequest):
    http_status = 413


class TooSlow(InvalidRequest):
    http_status = 408
    grpc_status = grpc.StatusCode.DEADLINE_EXCEEDED


class Unauthenticated(RequestError):
    http_status = 401
    grpc_status = grpc.StatusCode.UNAUTHENTICATED


class Forbidden(RequestError):
    http_status = 403
    grpc_status = grpc.StatusCode.PERMISSION_DENIED


class Overloaded(RequestError):
    http_status = 429
    grpc_status = grpc.StatusCode.RESOURCE_EXHAUSTED


class Unavailable(RequestError):
    http_status = 503
    grpc_status = grpc.StatusCode.UNAVAILABLE


def for_client(error: Exception, request_id: str) -> RequestError:
    """A bug is logged by type and place alone, since its message could quote a prompt."""
    if isinstance(error, RequestError):
        return error
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("request %s failed with %s:\n%s", request_id, type(error).__name__, place)
    return RequestError(f"an internal error; the router's log has it under request {request_id}")
