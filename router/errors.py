"""Why a request wasn't served, in words for the client and in each front door's codes."""

import grpc


class RequestError(Exception):
    http_status = 500
    grpc_status = grpc.StatusCode.INTERNAL
    openai_type = "server_error"
    field: str | None = None


class InvalidRequest(RequestError):
    http_status = 400
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT
    openai_type = "invalid_request_error"

    def __init__(self, field: str, problem: str) -> None:
        # Either part can quote the client, and gRPC carries the message in a small header.
        self.field = field[:100]
        super().__init__(f"{self.field}: {problem[:400]}")


class UnknownModel(InvalidRequest):
    http_status = 404
    grpc_status = grpc.StatusCode.NOT_FOUND


class Unavailable(RequestError):
    http_status = 503
    grpc_status = grpc.StatusCode.UNAVAILABLE
