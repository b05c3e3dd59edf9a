"""One stream on SmolLM2 with and without n-gram drafts, through real prefill and decode workers.

python -m benchmarks.speculation

The two services take turns at each prompt. Rates are from the first token to the last.
"""

import asyncio
import time

from transformers import PreTrainedTokenizerFast

from tests.support.fleet import Cluster, cluster, job
from tests.support.models import smollm

CODE = """def summarize(orders):
    total = 0
    count = 0
    for order in orders:
        if order.status == "paid":
            total = total + order.amount
            count = count + 1
    if count == 0:
        return None
    return {"total": total, "count": count, "average": total / count}
"""
NOTE = (
    "The library will close at six on Friday so that the heating can be repaired. Books that are "
    "due on that day may be returned on Monday without a fine. The reading room on the second "
    "floor will stay open until eight, and the staff at the front desk can help anyone who needs "
    "to renew a card. We thank you for your patience, and we hope to see you again next week."
)
RECORDS = (
    '[{"city": "Lisbon", "country": "Portugal", "river": "Tagus"}, {"city": "Vienna", "country": '
    '"Austria", "river": "Danube"}, {"city": "Cairo", "country": "Egypt", "river": "Nile"}]'
)
PROMPTS = {
    "Edit or quote": [
        f"Rename the variable count to paid in this function, and give the whole function:\n{CODE}",
        f"Add type hints to this function:\n{CODE}",
        f"Repeat this notice word for word, but change Friday to Thursday:\n{NOTE}",
        f"Correct the spelling in this text:\n{NOTE.replace('repaired', 'repared')}",
        f"Give this JSON again, with Cairo changed to Luxor:\n{RECORDS}",
    ],
    "Open chat": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper.",
        "What should I think about before adopting a dog?",
        "Explain inflation to a teenager.",
        "Suggest a plan for a weekend in the mountains.",
    ],
}
MAX_TOKENS, ROUNDS = 128, 2
FAST = dict(dtype="auto", num_blocks=500)


async def decode(service: Cluster, prompt: list[int], end: int) -> tuple[list[int], float]:
    times = []

    async def note(_: object) -> None:
        times.append(time.perf_counter())

    request = job(prompt, MAX_TOKENS, stop_token_ids=[end], logprobs=None)
    (answer,) = await service.run(request, after_output=note)
    return answer.tokens, times[-1] - times[0]


async def compare(name: str, prompts: list[list[int]], end: int, *services: Cluster) -> None:
    names = "draft_tokens_total", "accepted_draft_tokens_total"
    before = [services[1].metric(series) for series in names]
    runs = [[await decode(each, prompt, end) for each in services] for prompt in prompts * ROUNDS]
    plain, drafting = (
        sum(len(tokens) - 1 for tokens, _ in side) / sum(seconds for _, seconds in side)
        for side in zip(*runs, strict=True)
    )
    drafted, accepted = (services[1].metric(n) - b for n, b in zip(names, before, strict=True))
    same = sum(one[0] == other[0] for one, other in runs)
    print(
        f"{name:<14}{plain:8.1f}{drafting:8.1f}{drafting / plain:7.2f}"
        f"{accepted:8.0f} of {drafted:<5.0f}{accepted / max(drafted, 1):5.0%}"
        f"{same:6} of {len(runs)}"
    )


async def main() -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smollm())
    print("Tokens/s         plain   ngram  ratio  drafts accepted       same text")
    async with (
        cluster(smollm(), **FAST) as plain,
        cluster(smollm(), **FAST, speculative="ngram") as drafting,
    ):
        for name, texts in PROMPTS.items():
            chats = [[{"role": "user", "content": text}] for text in texts]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
            await compare(name, prompts, tokenizer.eos_token_id, plain, drafting)


if __name__ == "__main__":
    asyncio.run(main())
