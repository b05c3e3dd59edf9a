"""Published chat templates, from the `trl` package, and small tokenizers that have their tokens."""

import importlib.metadata
import re

from transformers import AddedToken

from router.text.tokenizer import load_tokenizer
from tests.support.tokenizer import write_tokenizer

PUBLISHED = [
    "cohere2", "deepseek_r1_distill", "deepseekv3", "gemma3", "gemma4_v5", "glm4moe", "gptoss",
    "lfm2_2_5", "llama3", "llama3_1", "muse_glimmer", "nemotron_3_nano", "phi3_5", "qwen2_5",
    "qwen3", "qwen3_6",
]  # fmt: skip
_TOKEN = re.compile(
    r"""<\|"\|>|<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|\[gMASK\]|<sop>"""
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>|\uff5cDSML\uff5c"
)


def published_template(name):
    """Importing `trl` would need its dependencies, which `make test` leaves out."""
    file = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return file.read_text(encoding="utf-8")


def tokenizer_for(source, folder, special, more=""):
    """It serves the template `source`, and has a token for each one that that or `more` spells."""
    write_tokenizer(folder)
    loaded = load_tokenizer(folder).loaded
    spellings = sorted(set(_TOKEN.findall(source + more)))
    loaded.add_tokens([AddedToken(text, normalized=False, special=special) for text in spellings])
    loaded.chat_template = source
    loaded.save_pretrained(folder)
    return load_tokenizer(folder)
