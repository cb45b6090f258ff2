"""A few trained rows in the place of those of a frozen embedding or output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from primus_kernels.layers.host import Getter, Host

_ALIGNMENT = 64  # of the fused loss's hidden width


class TokenRows:
    def __init__(self, host: Host, tokens: Sequence[int], rows: Getter, frozen: Getter) -> None:
        """`rows` is whole on every tensor rank, and `frozen` is split by token."""
        self.rows, self.frozen, self._tensor, count = rows, frozen, host.tensor, len(frozen())
        self._tokens = torch.tensor(tokens, device=host.device)
        places = self._tokens - host.tensor.rank * count
        self._own = ((places >= 0) & (places < count)).nonzero().flatten()
        self._places = places[self._own]

    def after_lookup(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """`embedded` is this tensor rank's part of the first axis of `tokens`."""
        tokens = tokens.chunk(self._tensor.size)[self._tensor.rank]
        found = torch.searchsorted(self._tokens, tokens.contiguous()).clamp_(max=len(self._tokens) - 1)
        # In fp32, since the backward adds up thousands of gradients for each row.
        trained = embedding(found, self.rows().float()).to(embedded.dtype)
        return torch.where((self._tokens[found] == tokens)[..., None], trained, embedded)

    def widened(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Hidden states and a frozen weight whose logits are right, and whose gradient reaches the rows.

        Each row gets a further column, which is 1 for its token in the weight and 0 in the hidden states. The
        gradient of that column is the gradient of the token's logit, which the fused loss does not return.
        """
        rows, width = self.rows()[self._own], hidden.size(1)
        spare = len(rows) + -(width + len(rows)) % _ALIGNMENT
        weight = pad(self.frozen().detach(), (0, spare))
        marks = torch.eye(len(rows), spare, dtype=rows.dtype, device=rows.device)
        weight[self._places] = torch.cat([rows.detach(), marks], 1)
        zeros = hidden.detach() @ (rows - rows.detach()).T
        return torch.cat([hidden, pad(zeros, (0, spare - len(rows)))], 1), weight

    def in_logits(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """For Megatron's own output layer. `hidden` has the whole sequence."""
        return logits.index_copy(-1, self._places, (hidden @ self.rows()[self._own].T).to(logits.dtype))
