"""What a worker reports to its scheduler."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TokensProduced:
    """The result of the request's oldest unreported row: its accepted drafts, and one more."""

    request_id: str
    tokens: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Finish:
    request_id: str


@dataclass(frozen=True, slots=True)
class Abort:
    request_id: str
    tainted: bool = False
    """Its cache gave a result that can't be right, so nobody else may use it."""


@dataclass(frozen=True, slots=True)
class TransferDone:
    """Nothing more will be written to the reserved pages and slot."""

    request_id: str
    success: bool


@dataclass(frozen=True, slots=True)
class OffloadDone:
    request_id: str
    success: bool


@dataclass(frozen=True, slots=True)
class LeaseEnded:
    request_id: str


@dataclass(frozen=True, slots=True)
class StepCompleted:
    """The device has finished this step and all before it. Report the step's tokens first."""

    step: int


RequestEvent = TokensProduced | Finish | Abort | TransferDone | OffloadDone | LeaseEnded
Event = RequestEvent | StepCompleted
