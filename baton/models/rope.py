"""RoPE frequencies, for each way that a config can stretch them."""

import functools
import logging
import math

import torch
from torch import Tensor

from baton.layers.causal_lm import Rope
from baton.model_config import ModelConfig

logger = logging.getLogger(__name__)

_ORIGINAL = "original_max_position_embeddings"
_INHERITED = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", _ORIGINAL)
_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_MROPE_KEYS = {"mrope_section", "mrope_interleaved"}
_KEYS = {
    *_INHERITED, "rope_type", "type", "factor", "attention_factor", "low_freq_factor",
    "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
    "short_factor", "long_factor",
}  # fmt: skip
_IGNORED_KEYS = {"attn_factor", "extrapolation_factor", "finetuned"}
"""From YaRN's first implementation. transformers passes over them."""


@functools.cache
def _warn_once(key: str) -> None:
    logger.warning("The config's RoPE setting %s is ignored, as in transformers.", key)


class RopeSettings:
    def __init__(self, config: ModelConfig, layer_type: str = "full_attention") -> None:
        """`layer_type` picks the settings, where each type of layer has its own."""
        # People add a rope_scaling to files that already have rope_parameters.
        saved, scaling = config.section("rope_parameters"), config.section("rope_scaling")
        if saved.values.keys() & _LAYER_TYPES:
            if layer_type not in saved:
                raise config.error("rope_parameters", f"it has nothing for {layer_type}")
            saved = saved.section(layer_type)
            if "longrope" in (saved.values.get("rope_type"), saved.values.get("type")):
                raise config.error("rope_parameters", "longrope must apply to every layer")
        self._section = section = scaling if scaling.values else saved
        self._type = section.choice(section.spelling("rope_type", "type"), *_TYPES)
        values = config.values | saved.values
        inherited = {key: values[key] for key in _INHERITED if key in values}
        self._settings = ModelConfig(inherited | section.values, config.where)

    @property
    def theta(self) -> float:
        return self._settings.positive("rope_theta", 10_000)

    def longest_context(self, declared: int) -> int:
        """YaRN is switched on by its section alone, without raising the declared length."""
        if self._type == "yarn":
            return max(declared, int(self._factor * self._original))
        return declared

    @property
    def short_context(self) -> int | None:
        """Where longrope changes frequencies. One cache can't mix the two sets."""
        values = self._settings.values
        differ = values.get("short_factor") != values.get("long_factor")
        return self._original if self._type == "longrope" and differ else None

    @property
    def softmax_factor(self) -> float:
        """What DeepSeek multiplies the attention's scale by."""
        if self._type == "default":
            return 1.0
        return self._yarn_gain(self._settings.number("mscale_all_dim", 0)) ** 2

    def rope(
        self, dim: int, max_model_len: int, partial: bool = False, mrope: bool = False
    ) -> Rope:
        """In a `partial` family, a config may turn only the first part of a head.

        `mrope` gives a token a position on each of three axes. For text the three are equal.
        """
        settings, section, theta = self._settings, self._section, self.theta
        for key in sorted(section.values.keys() - _KEYS - (_MROPE_KEYS if mrope else set())):
            if key not in _IGNORED_KEYS:
                problem = "Baton doesn't know that RoPE setting; to serve without it, remove it"
                raise section.error(key, problem)
            _warn_once(key)
        share = settings.positive("partial_rotary_factor", 1)
        if self._type != "proportional":
            if not partial:
                settings.choice("partial_rotary_factor", 1.0)
            dim = int(dim * share)
        if share > 1 or (share < 1 and (dim == 0 or dim % 2)):
            raise settings.error("partial_rotary_factor", "RoPE turns pairs of a head's dimensions")
        periods = theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)  # Over 2 pi.
        match self._type:
            case "linear":
                return Rope(1 / periods / self._factor)
            case "llama3":
                low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
                turns = self._original / (2 * math.pi * periods)
                return Rope(self._blend(periods, kept=(turns - low) / (high - low)))
            case "proportional":  # The slow pairs don't turn at all.
                turning = torch.arange(len(periods)) < share * dim // 2
                return Rope(turning / periods / settings.positive("factor", 1))
            case "yarn":
                return self._yarn(periods, theta)
            case "longrope":
                return self._longrope(periods, max_model_len)
        return Rope(1 / periods)

    @property
    def _original(self) -> int:
        return self._settings.size(self._settings.spelling(_ORIGINAL, "max_position_embeddings"))

    @property
    def _factor(self) -> float:
        settings = self._settings
        if "factor" not in settings and self._type in ("yarn", "longrope"):
            return settings.size("max_position_embeddings") / self._original
        return settings.positive("factor")

    def _blend(self, periods: Tensor, kept: Tensor) -> Tensor:
        """Fast dimensions keep their frequency; slow ones are slowed by the whole factor."""
        kept = kept.clamp(0, 1)
        return (1 - kept) / (self._factor * periods) + kept / periods

    def _yarn_gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self._factor, 1))

    def _yarn(self, periods: Tensor, theta: float) -> Rope:
        settings = self._settings
        pairs = len(periods)

        def pair_that_turns(times: float) -> float:
            return pairs * math.log(self._original / (2 * math.pi * times), theta)

        low = pair_that_turns(settings.number("beta_fast", 0) or 32)
        high = pair_that_turns(settings.number("beta_slow", 0) or 1)
        if settings.flag("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        kept = 1 - (torch.arange(pairs) - low) / (high - low or 0.001)

        own, shared = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
        gain = self._yarn_gain(1)
        if own and shared:
            gain = self._yarn_gain(own) / self._yarn_gain(shared)
        return Rope(self._blend(periods, kept), settings.number("attention_factor", gain))

    def _longrope(self, periods: Tensor, max_model_len: int) -> Rope:
        key = "long_factor" if max_model_len > self._original else "short_factor"
        stretch = torch.tensor(self._settings.numbers(key, len(periods)))
        gain = math.sqrt(1 + math.log(max(self._factor, 1), self._original))
        return Rope(1 / (stretch * periods), self._settings.number("attention_factor", gain))
