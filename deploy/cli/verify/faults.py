"""The checks that streams outlive what happens to the workers and to the controller."""

import contextlib
import json
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import grpc

from baton.settings import RoleName
from deploy.cli.verify.judging import CheckResult, rescore, verdict
from deploy.cli.verify.subject import COUNT, Answer, Subject

_SHARED_CLUSTER = "it would disturb the others on this cluster"


def death(subject: Subject, role: RoleName) -> Iterator[CheckResult]:
    series = "handoff_retries" if role == "prefill" else "migrations"
    before = subject.counters()
    worker, kill = subject.pick_victim(role)
    with _busy(subject, role) as requests:
        kill()
        seconds = subject.await_replacement(role, worker)
    passed, detail = rescore(subject, [request.result() for request in requests])
    moved = subject.counters()(series) - before(series)
    detail = f"{moved} requests moved; replaced in {seconds:.0f} s; {detail}"
    row = verdict(f"{role} worker's death", passed, detail)
    yield row._replace(result="skip") if passed and not moved else row


def drain(subject: Subject) -> Iterator[CheckResult]:
    """A drain takes a while to begin, so requests keep coming until it is over."""
    worker = min(subject.workers("decode"))
    subject.remote.call("/admin/drain", {"worker": worker})
    count = 0
    with ThreadPoolExecutor(1) as pool:
        replaced = pool.submit(subject.await_replacement, "decode", worker)
        while not count or worker in subject.workers("decode"):
            with _busy(subject, "decode") as requests:
                count += len(requests)
            answers = [request.result() for request in requests]
            if replaced.done():
                break
    passed, detail = rescore(subject, answers)
    detail = f"{count} requests finished; replaced in {replaced.result():.0f} s; {detail}"
    yield verdict("drain", passed, detail)


def controller_restart(subject: Subject) -> Iterator[CheckResult]:
    if subject.settings.address:
        yield CheckResult("controller's restart", "skip", _SHARED_CLUSTER)
        return
    before = subject.status()["workers"]
    with _busy(subject, "decode") as requests:
        subject.restart_controller()
    passed, detail = rescore(subject, [request.result() for request in requests])
    after = subject.status()["workers"]
    kept = len({w["id"] for w in before} & {w["id"] for w in after if w["state"] == "ready"})
    detail = f"{kept} of {len(before)} workers were kept; {detail}"
    yield verdict("controller's restart", passed and kept == len(before), detail)


def swapped_model(subject: Subject) -> Iterator[CheckResult]:
    """The model changes on disk, and a decode worker dies. No stream may reach its successor."""
    if subject.settings.address:
        yield CheckResult("swapped model", "skip", "the model's folder is on other machines")
        return
    _swap(Path(subject.settings.model))
    others = subject.workers("decode").keys()
    before = subject.counters()
    worker, kill = subject.pick_victim("decode")
    with _busy(subject, "decode") as requests:
        kill()
        subject.await_replacement("decode", worker)
    told = [request for request in requests if _was_told(request.exception())]
    answers = [request.result() for request in requests if request not in told]
    (successor,) = subject.workers("decode").keys() - others
    after = subject.counters()
    crossed = after("decode_steps", worker=successor)
    moved = after("migrations") - before("migrations")
    (identity,) = (w["identity"] for w in subject.status()["workers"] if w["id"] == successor)
    exact = not answers or rescore(subject, answers)[0]
    passed = exact and not crossed and identity != subject.identity
    detail = f"{len(answers)} streams finished on the old model, and {len(told)} were told"
    row = verdict("swapped model", passed, detail)
    yield row._replace(result="skip") if passed and not moved else row


@contextlib.contextmanager
def _busy(subject: Subject, role: RoleName) -> Iterator[list[Future[Answer]]]:
    """Enough requests to keep a role busy. Entered once they have begun, and left at their end."""
    workers = subject.settings.worker_counts()[role]
    if role == "prefill":
        number, length, count = 8 * workers, min(1024, subject.longest_prompt), COUNT
    else:
        number, length = 2 * workers, min(40, subject.context // 2)
        count = min(256, subject.context - length - 1)
    begun = [threading.Event() for _ in range(number)]
    with ThreadPoolExecutor(number) as pool:
        requests = []
        for event in begun:
            requests.append(pool.submit(subject.ask, subject.prompt(length), count, event.set))
            requests[-1].add_done_callback(lambda _, event=event: event.set())  # type: ignore[misc]
        for event in begun[:1] if role == "prefill" else begun:
            event.wait()
        yield requests


def _swap(link: Path) -> None:
    """Point it at the same files, but for one more line in the config."""
    folder, other = link.resolve(), link.with_name("swapped")
    other.mkdir()
    for file in folder.iterdir():
        if file.name != "config.json":
            (other / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_bytes())
    (other / "config.json").write_text(json.dumps(config | {"swapped": True}))
    link.unlink()
    link.symlink_to(other)


def _was_told(error: BaseException | None) -> bool:
    return isinstance(error, grpc.RpcError) and "the model was replaced" in error.details()
