"""Seconds for a collective, within a node and between nodes."""

import math
from typing import NamedTuple

from primus_core.hardware import Hardware


class Group(NamedTuple):
    """`size` ranks, each `stride` after the last."""

    hardware: Hardware
    size: int
    stride: int

    @property
    def _local(self) -> int:
        return min(self.size, max(self.hardware.gpus_per_node // self.stride, 1))

    def gather(self, whole: float) -> float:
        """An all-gather to `whole` bytes or a reduce-scatter from them. An all-reduce is one of each."""
        card = self.hardware
        # A node's members each run a ring through their own network card.
        rate = (
            card.link_gb_s
            if self._local == self.size
            else min(card.link_gb_s, card.network_gb_s * self._local)
        )
        return self._seconds(whole * (self.size - 1) / self.size / rate)

    def all_to_all(self, sent: float) -> float:
        near, far = self._local - 1, self.size - self._local
        return self._seconds(
            sent / self.size * max(near / self.hardware.link_gb_s, far / self.hardware.network_gb_s)
        )

    def send(self, sent: float) -> float:
        """To a neighbour, over the slowest link that the group has."""
        pair = self._replace(size=2, stride=1 if self._local == self.size else self.hardware.gpus_per_node)
        return pair.all_to_all(2 * sent)

    def _seconds(self, nanoseconds: float) -> float:
        card = self.hardware
        latency = card.link_latency_us if self._local == self.size else card.network_latency_us
        return nanoseconds * 1e-9 / card.collective_efficiency + latency * 1e-6 * math.log2(self.size)
