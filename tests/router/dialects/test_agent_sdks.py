"""Agent libraries finish a tool loop on their defaults."""

import agents
import pydantic_ai
import pytest
from agents.models import get_default_model

from tests.router.cluster import MODEL
from tests.router.dialects.clients import QUESTION
from tests.router.dialects.scripted import call, thought

pytestmark = pytest.mark.anyio


def weather(city: str) -> str:
    """Today's weather."""
    return f"{len(city)} degrees in {city}"


@pytest.fixture(autouse=True)
def model(script):
    """It can only repeat what the tool has told it."""

    def answer(prompt):
        if "<tool_response>" in prompt:
            return prompt.rpartition("<tool_response>\n")[2].partition("\n")[0]
        may_think = not prompt.rstrip().endswith("</think>")
        return thought("Look.") * may_think + call("weather", city="Oslo")

    script.answer = answer


def point_at(service, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{service.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", service.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


async def test_the_openai_agents_sdk(new_service, prefill, decode, monkeypatch):
    """In one test, since the SDK's connections are global and belong to one event loop."""
    agents.set_tracing_disabled(True)  # It would upload each run.
    point_at(new_service(prefill, decode, served_model_name=get_default_model()), monkeypatch)
    agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(weather)])
    whole = await agents.Runner.run(agent, QUESTION)
    streamed = agents.Runner.run_streamed(agent, QUESTION)
    assert [event async for event in streamed.stream_events()]
    assert whole.final_output == streamed.final_output == "4 degrees in Oslo"


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
async def test_pydantic_ai(service, monkeypatch, provider, streamed):
    point_at(service, monkeypatch)
    async with pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[weather]) as agent:
        if streamed:
            async with agent.run_stream(QUESTION) as result:
                output = await result.get_output()
        else:
            output = (await agent.run(QUESTION)).output
    assert output == "4 degrees in Oslo"
