import json

import pytest

from tests.router.cluster import MAX_MODEL_LEN, MODEL
from tests.router.dialects.clients import (
    ASKED,
    MESSAGES,
    MESSAGES_TOOL,
    post,
    refusal,
    stream,
)
from tests.router.dialects.scripted import call, thought

PAGE = 16
TOOLS = {"tools": [MESSAGES_TOOL]}


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def result(use, content, **fields):
    return {"type": "tool_result", "tool_use_id": use["id"], "content": content, **fields}


def test_events_come_in_order(service, script):
    script.answer = thought("Look.") + "One moment.\n" + call("weather", city="Oslo")
    start, *events, ending, stop = stream(service, MESSAGES, **TOOLS)
    assert (start["message"]["content"], stop) == ([], {"type": "message_stop"})
    assert ending["delta"] == {"stop_reason": "tool_use", "stop_sequence": None}
    steps = [
        (event["index"], (event.get("content_block") or event.get("delta") or event)["type"])
        for event in events
    ]
    assert steps == sorted(steps, key=steps.index)
    assert list(dict.fromkeys(steps)) == [
        (0, "thinking"), (0, "thinking_delta"), (0, "signature_delta"), (0, "content_block_stop"),
        (1, "text"), (1, "text_delta"), (1, "content_block_stop"),
        (2, "tool_use"), (2, "input_json_delta"), (2, "content_block_stop"),
    ]  # fmt: skip


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_each_turn_of_an_agent_hits_the_cache_of_the_one_before(service, script, display):
    script.answer = thought("Look again.") + call("weather", city="Oslo")
    options = dict(thinking={"type": "adaptive", "display": display}, cache_salt=display, **TOOLS)
    messages, earlier = list(ASKED), 0
    for turn in range(6):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}
        system = [billing, {"type": "text", "text": "Be brief."}]
        reply = post(service, MESSAGES, system=system, messages=messages, **options)
        thinking, use = reply["content"]
        assert thinking["thinking"] == ("" if display == "omitted" else "Look again.")
        usage = reply["usage"]
        assert earlier - 2 * PAGE < usage["cache_read_input_tokens"] <= earlier
        earlier = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"]
        messages += [said("assistant", thinking, use), said("user", result(use, f"Mild {turn}"))]
        messages.append({"role": "system", "content": f"Note {turn}"})
    last = script.prompts[-1]
    assert last.count("Look again.") == 5
    assert last.index("Mild 3") < last.index("Note 3") < last.index("Mild 4")


def test_input_and_cached_tokens_add_up_to_the_count(service, script, prefill):
    script.answer = "Yes."
    options = dict(model=MODEL, system="Be brief.", messages=ASKED, **TOOLS)
    count = service.anthropic.messages.count_tokens(**options).input_tokens
    before = prefill.computed()
    cold, warm = (post(service, MESSAGES, cache_salt="count", **options)["usage"] for _ in range(2))
    assert prefill.computed() - before >= count - 1
    assert (cold["input_tokens"], cold["cache_read_input_tokens"]) == (count, 0)
    assert warm["input_tokens"] + warm["cache_read_input_tokens"] == count
    assert warm["input_tokens"] <= PAGE
    assert count == len(script.jobs[0].prompt)


def test_stop_reasons(service, script):
    def ending(**fields):
        reply = post(service, MESSAGES, **fields)
        text = "".join(block["text"] for block in reply["content"])
        return text, reply["stop_reason"], reply["stop_sequence"]

    script.answer = "1, 2, 3"
    assert ending(max_tokens=2 * MAX_MODEL_LEN) == ("1, 2, 3", "end_turn", None)
    assert ending(stop_sequences=["3", ", 2"]) == ("1", "stop_sequence", ", 2")
    assert ending(max_tokens=2) == ("1,", "max_tokens", None)
    assert ending(max_tokens=0) == ("", "max_tokens", None)
    padding = "#" * (MAX_MODEL_LEN - len(script.jobs[0].prompt) - 2)
    full = [{"role": "user", "content": ASKED[0]["content"] + padding}]
    assert ending(messages=full) == ("1,", "model_context_window_exceeded", None)


def test_a_last_turn_of_the_assistant_is_continued(service, script):
    script.answer = " mild."
    reply = post(service, MESSAGES, messages=[*ASKED, {"role": "assistant", "content": "It is"}])
    assert reply["content"] == [{"type": "text", "text": " mild."}]
    assert script.prompts[0].endswith("\nIt is")
    post(service, MESSAGES, messages=[*ASKED, said("assistant")])
    assert script.prompts[1].endswith("<|im_start|>assistant\n")


def test_thinking_can_be_turned_off(service, script):
    script.answer = "Yes."
    post(service, MESSAGES, thinking={"type": "disabled"})
    post(service, MESSAGES, thinking={"type": "enabled", "budget_tokens": 1024})
    assert ["</think>" in prompt for prompt in script.prompts] == [True, False]


def test_a_cut_call_is_text_and_can_be_sent_back(service, script):
    script.answer = call("weather", city="Oslo")
    limit = len(script.tokenizer.encode(script.answer.split("lo")[0]))
    reply = post(service, MESSAGES, max_tokens=limit, **TOOLS)
    (block,) = reply["content"]
    assert (block["type"], reply["stop_reason"]) == ("text", "max_tokens")
    assert '{"city": "Os' in block["text"]
    post(service, MESSAGES, messages=[*ASKED, said("assistant", block), *ASKED], **TOOLS)


def test_results_tell_of_errors_and_load_deferred_tools(service, script):
    script.answer = "Yes."
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    tools = [{"name": "search"}, MESSAGES_TOOL | {"defer_loading": True}]
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    for block in (result(use, "None", is_error=True), result(use, found)):
        messages = [*ASKED, said("assistant", use), said("user", block)]
        post(service, MESSAGES, messages=messages, tools=tools)
    assert "<tool_response>\nError: None\n" in script.prompts[0]
    assert ["Today's weather." in prompt for prompt in script.prompts] == [False, True]


@pytest.mark.parametrize(
    ("fields", "start", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools.0", "no hosted tools"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "no hosted tools"),
        ({"messages": [said("user", {"type": "image"})]}, "messages.0", "only the model's text"),
        ({"messages": [said("user", {"type": "thinking"})]}, "messages.0", "thinking block"),
        ({"tools": [{"name": "a", "parameters": {"a": 1}}]}, "tools.0", "input_schema"),
        ({"messages": []}, "messages", "at least 1"),
        ({"tool_choice": {"type": "tool", "name": "a"}}, "tool_choice", "among the tools"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management", "type"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 10**6}, "prompt is too long", "max_tokens"),
        ({"parallel_tool_calls": False}, "parallel_tool_calls", "disable_parallel_tool_use"),
        ({"stop_sequences": [""]}, "stop_sequences.0", "at least 1"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_what_cant_be_done_is_refused_by_name(service, fields, start, cause):
    message = refusal(service, MESSAGES, **fields)
    assert message.startswith(start)
    assert cause in message
