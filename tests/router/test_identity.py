"""A stream, a hand-off and a prompt keep to one model, whatever happens to its files."""

import json
import shutil

import grpc
import pytest
from safetensors.torch import load_file, save_file

from tests.router.cluster import wait_until
from tests.support.oracle import assert_exact, random_prompt

PROMPT = random_prompt(40)
GREEDY = dict(temperature=0, logprobs=0, ignore_eos=True, timeout=60)


@pytest.fixture(scope="module")
def retrained(folder, tmp_path_factory):
    """It differs only far from the start, the middle and the end of one tensor."""
    changed = shutil.copytree(folder, tmp_path_factory.mktemp("models") / "retrained")
    tensors = load_file(changed / "model.safetensors")
    tensors["lm_head.weight"][1000:20_000] *= -2
    save_file(tensors, changed / "model.safetensors")
    return changed


def assert_from(folder, pieces):
    tokens = [token for piece in pieces for token in piece.token_ids]
    logprobs = [entry.logprob for piece in pieces for entry in piece.logprobs]
    assert_exact(folder, PROMPT, tokens, logprobs)
    return len(tokens)


def test_a_stream_ends_with_an_error_rather_than_go_on_with_other_weights(
    new_service, new_worker, new_wire, decode, folder, retrained
):
    wire, other = new_wire(decode), new_worker("decode", retrained)
    service = new_service(wire, prefill=0)
    stream = service.client.stream(PROMPT, max_tokens=4000, **GREEDY)
    pieces = [next(stream)]
    service.set_workers(wire, other)
    wire.cut()
    with pytest.raises(grpc.RpcError, match="the model was replaced") as caught:
        pieces.extend(stream)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert_from(folder, pieces)
    assert_from(retrained, [service.client.generate(PROMPT, max_tokens=20, **GREEDY)])


def test_a_draining_worker_keeps_the_streams_that_no_other_can_continue(
    new_service, new_worker, prefill, folder, retrained, caplog
):
    old, new = new_worker("decode"), new_worker("decode", retrained)
    service = new_service(prefill, old)
    with old.gate() as gate:
        gate.release(2)
        stream = service.client.stream(PROMPT, max_tokens=30, **GREEDY)
        first = next(stream)
        service.set_workers(prefill, old, new)
        old.drain()
        wait_until(lambda: "draining" in [worker["state"] for worker in service.workers()])
        computed = prefill.computed()
        assert_from(retrained, [service.client.generate(PROMPT, max_tokens=20, **GREEDY)])
    assert assert_from(folder, [first, *stream]) == 30
    assert (prefill.computed(), service.total("baton_handoff_retries_total")) == (computed, 0)
    assert len({worker["identity"] for worker in service.workers()}) == 2
    assert "2 different models" in caplog.text


def test_the_router_takes_up_the_tokenizer_of_its_workers_new_model(
    new_service, new_worker, decode, folder, tmp_path
):
    renumbered = shutil.copytree(folder, tmp_path / "renumbered")
    tokenizer = json.loads((renumbered / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Hello"], vocabulary["World"] = vocabulary["World"], vocabulary["Hello"]
    (renumbered / "tokenizer.json").write_text(json.dumps(tokenizer))
    link = tmp_path / "current"
    link.symlink_to(folder)
    service = new_service(decode, folder=link, prefill=0)
    before, other = service.client.tokenize("Hello"), new_worker("decode", renumbered)

    def hello():
        answer = service.client.generate("Hello", max_tokens=4, **GREEDY)
        return answer.token_ids, [entry.logprob for entry in answer.logprobs]

    service.set_workers(decode, other)
    for _ in range(3):
        assert_exact(folder, before, *hello())
    assert other.computed() == 0

    link.unlink()
    link.symlink_to(renumbered)
    service.set_workers(other)
    assert_exact(folder, [vocabulary["Hello"]], *hello())
    assert service.client.tokenize("Hello") == [vocabulary["Hello"]] != before

    service.set_workers(decode)
    with pytest.raises(grpc.RpcError, match="tokenizer differs"):
        hello()
    assert service.http("/health").status == 503
    assert "No worker has the router's tokenizer" in service.router.fleet.mismatches()[0]
    link.unlink()
    link.symlink_to(folder)
    wait_until(lambda: service.http("/health").status == 200)
    assert_exact(folder, before, *hello())


def test_a_lost_tokenizer_is_the_servers_fault_and_its_path_is_only_logged(
    new_service, new_worker, folder, tmp_path, caplog
):
    copied = shutil.copytree(folder, tmp_path / "secret-place")
    service = new_service(new_worker("decode", copied), prefill=0)
    (copied / "tokenizer.json").rename(tmp_path / "moved")
    body = {"prompt": "a", "structured_outputs": {"regex": "b"}}
    status, text = service.http("/v1/completions", body)
    assert (status, "secret-place" in text, "secret-place" in caplog.text) == (500, False, True)
    caplog.get_records("call").clear()
    (tmp_path / "moved").rename(copied / "tokenizer.json")
    assert service.http("/v1/completions", body).status == 200
