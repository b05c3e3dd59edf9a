"""Have a real coding agent finish a tool loop on a scripted model. It isn't part of `make test`.

    python -m tests.router.dialects.coding_agents codex|claude PROGRAM

The agent is set up as docs/agents.md says, in an empty home. The model has it read a file, and can
give the word in that file only if the tool's result has come back.
"""

import argparse
import contextlib
import os
import re
import secrets
import subprocess
import tempfile
from pathlib import Path

from tests.router.cluster import MODEL, Loop, Service, Worker
from tests.router.dialects.scripted import Script, call, thought, write_checkpoint

CONTEXT = 2**17
TASK = "Which word is in word.txt?"
CODEX_CONFIG = """
model = "{model}"
model_provider = "baton"
model_context_window = {context}
web_search = "disabled"
features.view_image = false
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.baton]
name = "Baton"
base_url = "{url}/v1"
env_key = "BATON_API_KEY"
"""


def codex(home, url, key):
    """Its arguments, its environment, and the call with which it reads the file."""
    (home / ".codex").mkdir()
    config = CODEX_CONFIG.format(model=MODEL, context=CONTEXT, url=url)
    (home / ".codex/config.toml").write_text(config)
    arguments = ["exec", "--skip-git-repo-check", TASK]
    return arguments, {"BATON_API_KEY": key}, call("exec_command", cmd="cat word.txt")


def claude(home, url, key):
    environment = dict(
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_API_KEY=key,
        ANTHROPIC_MODEL=MODEL,
        ANTHROPIC_DEFAULT_HAIKU_MODEL=MODEL,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_TELEMETRY="1",
    )
    return ["--print", TASK], environment, call("Read", file_path=str(home / "work/word.txt"))


def run(set_up, program, home, stack):
    word, key = f"word-{secrets.token_hex(4)}", secrets.token_hex(16)
    (home / "work").mkdir()
    (home / "work/word.txt").write_text(word)
    folder = write_checkpoint(home / "model", CONTEXT)
    script, loop = Script(folder), stack.enter_context(contextlib.closing(Loop()))
    sizes = dict(max_model_len=CONTEXT, num_blocks=CONTEXT // 8)
    workers = [Worker(loop, "prefill", folder, **sizes), script.start_decode(loop, folder, **sizes)]
    service = Service(loop, folder, api_key=key, **sizes)
    for each in [*workers, service]:
        stack.callback(each.stop)
    service.set_workers(*workers)
    arguments, environment, reading = set_up(home, service.url, key)

    def answer(prompt):
        found = re.search(r"<tool_response>.*(word-[0-9a-f]{8})", prompt, re.DOTALL)
        if found or reading in prompt:
            return f"It is {found[1]}." if found else f"The tool failed: {prompt[-500:]!r}"
        return thought("I should read it.") + reading

    script.answer = answer
    environment |= dict(HOME=str(home), PATH=os.environ["PATH"])
    options = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, timeout=500)
    done = subprocess.run([program, *arguments], cwd=home / "work", env=environment, **options)
    refused = service.total("baton_request_failures_total")
    print(f"The agent said: {done.stdout.strip()}")
    print(f"Prompts of {[len(job.prompt) for job in script.jobs]} tokens; {refused:g} refused.")
    print(f"{sum(worker.computed() for worker in workers):g} prompt tokens were computed.")
    return (done.returncode, done.stdout.strip(), refused) == (0, f"It is {word}.", 0)


def main():
    agents = {"codex": codex, "claude": claude}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("agent", choices=agents)
    parser.add_argument("program")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        passed = run(agents[given.agent], given.program, Path(home), stack)
    raise SystemExit(0 if passed else "The tool loop failed.")


if __name__ == "__main__":
    main()
