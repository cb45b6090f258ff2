"""What lies around the router and the experts: the shared expert, Gemma 4's norms and Nemotron's latent width."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import embedding

from primus_kernels.layers.host import Scope
from primus_kernels.layers.linear import Linear
from primus_kernels.layers.micro_batch import MicroBatch
from primus_kernels.layers.mlp import MLP
from primus_kernels.layers.norm import RMSNorm
from primus_kernels.layers.router import Router

Step = Callable[[Tensor], Tensor]


class Branches:
    def __init__(
        self, scope: Scope, experts: int, shared_expert: Any, latent_size: int | None, norms: bool
    ) -> None:
        hidden = self._hidden = scope.host.hidden_size
        self._mlp = shared_expert and MLP(scope / "shared_expert", **vars(shared_expert))

        def norm(name: str) -> Step:
            return RMSNorm(scope / f"{name}_norm") if norms else _unchanged

        self._before_router, self._before_shared, self._after_shared = map(
            norm, ("router", "shared_pre", "shared_post")
        )
        self.before_experts, self.after_experts = norm("routed_pre"), norm("routed_post")
        self._expert_scales = scope.parameter("per_expert_scale", experts) if norms else None
        if latent_size:
            self.before_experts = Linear(scope, {"fc1_latent_proj": latent_size}, hidden, "none")
            self.after_experts = Linear(scope, {"fc2_latent_proj": hidden}, latent_size, "none")

    def route(self, router: Router, x: Tensor, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        if not self._expert_scales:
            return router(x, batch)
        weights, chosen = router(self._before_router(x) * self._hidden**-0.5, batch)
        # An embedding's backward adds in the same order every time, where indexing would not.
        return weights * embedding(chosen, self._expert_scales().float()[:, None])[..., 0], chosen

    def shared(self, x: Tensor) -> Tensor:
        return self._after_shared(self._mlp(self._before_shared(x)))


def _unchanged(x: Tensor) -> Tensor:
    return x
