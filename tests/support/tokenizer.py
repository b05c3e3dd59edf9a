"""A tokenizer for the tiny checkpoints, made without a download."""

import itertools
import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<pad>", "<s>", "</s>"]
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def write_tokenizer(folder):
    """Its 935 tokens are the special ones, the bytes, and each pair of small letters."""
    merges = list(itertools.product(string.ascii_lowercase, repeat=2))
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
