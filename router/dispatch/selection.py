"""Which workers can serve a choice at all. Placement picks among those."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from baton.v1 import worker_pb2 as pb
from router.dispatch.link import WorkerLink


@dataclass(frozen=True, slots=True)
class PromptSource:
    """What a request's prompt was written with."""

    tokenizer: str
    """The hash of the vocabulary."""
    version: int = 0
    """Of the service's settings."""


@dataclass(frozen=True, slots=True)
class Need:
    source: PromptSource
    identity: str | None = None
    """That of the workers that began the request."""
    known_tokens: int = 0
    """The prompt's, and the output's so far."""
    total_tokens: int = 0
    """The length that the client asked for, if it did."""


def decoders(links: Iterable[WorkerLink], need: Need) -> list[WorkerLink]:
    """A draining worker is the last resort, unless it alone has room for the whole answer."""
    able = [link for link in of_model(links, need) if link.worker.max_model_len > need.known_tokens]
    able = _prefer(able, lambda link: link.worker.max_model_len >= need.total_tokens)
    able = _prefer(able, lambda link: link.in_service)
    return _prefer(able, _is_responsive)


def of_model(links: Iterable[WorkerLink], need: Need) -> list[WorkerLink]:
    """The decode workers with the right model, whatever their size."""
    return [
        link
        for link in links
        if link.usable
        and link.worker.role == "decode"
        and link.worker.version == need.source.version
        and link.worker.tokenizer in ("", need.source.tokenizer)
        and need.identity in (None, link.worker.identity)
    ]


def prefills(
    links: Iterable[WorkerLink], decode: pb.Description, tokens: int, avoid: Collection[str] = ()
) -> list[WorkerLink]:
    able = [
        link
        for link in links
        if link.in_service
        and link.worker.role == "prefill"
        and (link.worker.identity, link.worker.version) == (decode.identity, decode.version)
        and link.worker.max_model_len > tokens
        and link.worker.id not in avoid
    ]
    return _prefer(able, _is_responsive)


def mismatches(everyone: Iterable[pb.Description], source: PromptSource) -> list[str]:
    """What an operator should know of a version's workers that can't stand in for each other."""
    workers = [worker for worker in everyone if worker.version == source.version]
    found = []
    if len(models := {(worker.identity, worker.tokenizer) for worker in workers}) > 1:
        found.append(
            f"The workers have {len(models)} different models. No stream or cache moves between "
            "them. `baton restart` loads what is on disk now."
        )
    if workers and not any(worker.tokenizer in ("", source.tokenizer) for worker in workers):
        found.append(
            "No worker has the router's tokenizer, so it serves nothing. Put the workers' model "
            "back in its folder, or load the new one with `baton restart`."
        )
    prefill, decode = (
        max((worker.max_model_len for worker in workers if worker.role == role), default=0)
        for role in ("prefill", "decode")
    )
    if 0 < prefill < decode:
        found.append(
            f"Prefill workers hold {prefill} tokens, and decode workers {decode}. A longer prompt "
            "is computed on a decode worker, which delays its streams. Raise prefill's "
            "num-blocks, or lower --max-model-len."
        )
    return found


def _is_responsive(link: WorkerLink) -> bool:
    """A machine that fails silences all of its workers, so don't move from one to another."""
    return not link.unresponsive


def _prefer(links: list[WorkerLink], condition: Callable[[WorkerLink], bool]) -> list[WorkerLink]:
    return [*filter(condition, links)] or links
