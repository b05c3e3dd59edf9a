"""What a model's config files say of its quantization.

That gives block sizes, the refusals that need no weights, and `--dry-run`'s estimate. A matrix's
real format comes from its tensors: published lists of modules are often wrong.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from baton.errors import SetupError
from baton.model_config import ModelConfig
from baton.models.quantization.fp8 import FP8, MODELOPT_BLOCK_FP8, block_fp8
from baton.models.quantization.int4 import ROW_INT4, group_int4
from baton.models.quantization.mxfp4 import DEEPSEEK_MXFP4, MXFP4
from baton.models.quantization.nvfp4 import COMPRESSED_NVFP4, MODELOPT_NVFP4
from baton.models.quantization.weight_format import WeightFormat
from baton.models.tensor_names import published_names

_SELF_DESCRIBING = (FP8, MODELOPT_NVFP4, COMPRESSED_NVFP4, MXFP4)
_MODELOPT = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    **dict.fromkeys(["FP8_PB_WO", "FP8_BLOCK_SCALES"], MODELOPT_BLOCK_FP8[0]),
    "NVFP4": MODELOPT_NVFP4,
    "W4A16_NVFP4": MODELOPT_NVFP4,
}
_ALL_BUT_THE_HEAD = r"re:(?!.*lm_head)"
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


@dataclass(frozen=True, slots=True)
class Declaration:
    targets: tuple[tuple[re.Pattern[str], WeightFormat | None], ...] = ()
    """The first that matches a module gives its format."""
    cache_format: str = "FP8"
    """What the checkpoint's scales for keys and values are meant for."""
    unlisted: tuple[WeightFormat, ...] = ()
    """What else its maker's checkpoints may hold."""

    @property
    def formats(self) -> list[WeightFormat]:
        """Those that a matrix may be in, the likeliest first."""
        named = [form for _, form in self.targets if form]
        return list(dict.fromkeys([*named, *_SELF_DESCRIBING, *self.unlisted]))

    def expected(self, names: Iterable[str]) -> dict[str, WeightFormat]:
        @functools.cache
        def format_of(module: str) -> WeightFormat | None:
            spellings = published_names(module)
            matching = (form for target, form in self.targets if any(map(target.match, spellings)))
            return next(matching, None)

        modules = {name: _EXPERT_NUMBER.sub("0", name).removesuffix(".weight") for name in names}
        return {name: form for name, module in modules.items() if (form := format_of(module))}


def read_declaration(folder: Path, config: ModelConfig) -> Declaration:
    """A wrapper has its section at either level. ModelOpt may write only a file of its own."""
    levels = [at for at in (config, config.section("text_config")) if "quantization_config" in at]
    if not levels:
        own = ModelConfig.optional(folder / "hf_quant_config.json")
        return _modelopt(own.section("quantization")) if own.values else Declaration()
    section = levels[0].section("quantization_config")
    section = section.with_defaults(expert_dtype=config.values.get("expert_dtype"))
    if "quant_algo" in section:
        return _modelopt(section)
    section.text("quant_method")
    return _METHODS[section.choice("quant_method", *_METHODS)](section)


def _modules(patterns: Iterable[object]) -> re.Pattern[str]:
    """Each is a regular expression after `re:`, or else a glob for a module or for its parent."""
    alternatives = ["(?!)"]
    for pattern in map(str, patterns):
        if pattern.startswith("re:"):
            alternatives.append(f"(?:{pattern.removeprefix('re:')})")
        else:
            glob = re.escape(pattern).replace(r"\*", ".*")
            alternatives.append(rf"(?:.*\.)?{glob}(?:\.|$)")
    try:
        return re.compile("|".join(alternatives))
    except re.error as error:
        raise SetupError(f"quantization_config lists a bad regular expression: {error}") from None


def _skipped(section: ModelConfig) -> tuple[re.Pattern[str], None]:
    key = section.spelling("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")
    return _modules(section.items(key, [])), None


def _block(section: ModelConfig, key: str, scales: str) -> WeightFormat:
    rows, columns = map(int, section.numbers(key, 2))
    if min(rows, columns) < 1:
        raise section.error(key, "blocks can't be empty")
    return block_fp8(rows, columns, scales)


def _cache_format(section: ModelConfig) -> str:
    if not isinstance(section.values.get("kv_cache_scheme"), dict):
        named = section.text(section.spelling("kv_cache_quant_algo", "kv_cache_scheme"), "none")
        return "FP8" if named.lower() == "none" else named
    scheme = section.section("kv_cache_scheme")
    kind = "FP" if scheme.text("type", "float") == "float" else "INT"
    return f"{kind}{scheme.size('num_bits', 8)}"


def _fp8(section: ModelConfig) -> Declaration:
    section.choice("fmt", "e4m3", "float8_e4m3fn")
    has_blocks = "weight_block_size" in section
    form = _block(section, "weight_block_size", "_scale_inv") if has_blocks else FP8
    # DeepSeek-V4 lists nothing, though its compressors have 16 bits and its experts may have 4.
    experts = DEEPSEEK_MXFP4 if section.choice("expert_dtype", "fp8", "fp4") == "fp4" else form
    targets = {"compressor": None, "experts": experts, _ALL_BUT_THE_HEAD: form}
    return Declaration((_skipped(section), *((_modules([n]), f) for n, f in targets.items())))


def _mxfp4(section: ModelConfig) -> Declaration:
    return Declaration((_skipped(section), (_modules(["experts"]), MXFP4)))


def _modelopt(section: ModelConfig) -> Declaration:
    section = section.section("quantization") if "quantization" in section else section
    section.choice("has_zero_point", False)
    section.choice("pre_quant_scale", False)
    modules: dict[WeightFormat, list[str]] = {}
    algorithm = section.choice("quant_algo", None, *_MODELOPT, "MIXED_PRECISION")
    if algorithm == "MIXED_PRECISION":
        layers = section.section("quantized_layers")
        for module in layers.values:
            form = _MODELOPT[layers.section(module).choice("quant_algo", *_MODELOPT)]
            modules.setdefault(form, []).append(module)
    elif algorithm:  # Without one, only the cache has scales.
        modules[_MODELOPT[algorithm]] = [_ALL_BUT_THE_HEAD]
    targets = [(_modules(names), form) for form, names in modules.items()]
    return Declaration((_skipped(section), *targets), _cache_format(section), MODELOPT_BLOCK_FP8)


def _compressed_tensors(section: ModelConfig) -> Declaration:
    section.choice("transform_config", {})
    section.section("sparsity_config").choice("format", "dense")
    groups = section.section("config_groups")
    targets = []
    for group in map(groups.section, groups.values):
        if "weights" in group:
            names = ["*" if name == "Linear" else name for name in group.items("targets")]
            targets.append((_modules(names), _compressed_format(group.section("weights"))))
    return Declaration((_skipped(section), *targets), _cache_format(section))


def _compressed_format(weights: ModelConfig) -> WeightFormat:
    if not weights.flag("symmetric", True):
        raise weights.error("symmetric", "Baton reads no format with zero points")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise weights.error("actorder", "Baton reads no format with reordered inputs")
    if weights.choice("type", "int", "float") == "int":
        weights.size("num_bits")
        weights.choice("num_bits", 4)
        by_group = weights.choice("strategy", "group", "channel") == "group"
        return group_int4(weights.size("group_size")) if by_group else ROW_INT4
    if weights.choice("num_bits", 8, 4) == 4:
        weights.choice("group_size", 16)
        return COMPRESSED_NVFP4
    by_block = weights.choice("strategy", "tensor", "channel", "block") == "block"
    return _block(weights, "block_structure", "_scale") if by_block else FP8


_METHODS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
