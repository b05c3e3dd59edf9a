"""Expert parallelism across attention groups: every rank sees every token, in fixed shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.layers.builder import Builder


class TokenExchange:
    def __init__(self, build: Builder, experts: int) -> None:
        self._ranks, self._experts = build.mesh.data, experts
        group, groups = self._ranks.rank, self._ranks.size
        self._of_group = range(group * experts // groups, (group + 1) * experts // groups)
        self._load = build.expert_load()

    def gather(
        self, x: Tensor, chosen: Tensor, weights: Tensor, most_tokens: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """All groups' tokens, each padded to `most_tokens` with ones that choose no expert."""
        routes = torch.cat([chosen.float(), weights], dim=1)
        if padding := most_tokens - len(x):
            x = F.pad(x, (0, 0, 0, padding))
            routes = F.pad(routes, (0, 0, 0, padding), value=self._experts)
        chosen, weights = self._ranks.gather_tokens(routes).chunk(2, dim=1)
        self._load += ((chosen >= self._of_group.start) & (chosen < self._of_group.stop)).sum()
        return self._ranks.gather_tokens(x), chosen.long(), weights

    def scatter(self, results: Tensor, tokens: int) -> Tensor:
        return self._ranks.scatter_sums(results)[:tokens]
