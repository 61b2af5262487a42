"""Laying one shape of a model over the devices: which holds which layers, and how many bytes."""

from bisect import bisect_left
from dataclasses import dataclass

from fireside.runtime.core.status import Share, held
from fireside.runtime.placement.sizes import Cost, Device, Shape, Weights

# How full a device is, in millionths of its room.
FULL = 10**6


@dataclass
class Layout:
    weights: Weights
    shape: Shape
    cost: Cost
    # The best first.
    devices: list[Device]
    # Bytes for adapters and a draft model. Like a draft head, they are never sent to a worker.
    reserved: int

    def shares(self, fewest: int = 1) -> tuple[Share, ...] | None:
        """On as few devices as hold their layers, if any do. The CPU's share is the last."""
        shares = self._device_shares(fewest) if self.shape.gpu_layers else []
        return None if shares is None else (*shares, self.host_share(shares))

    def host_share(self, others: list[Share]) -> Share:
        weights, cost, gpu = self.weights, self.cost, self._local_gpu()
        layers = len(weights.layers) - self.shape.gpu_layers
        memory = weights.embeddings + cost.host + sum(self._layer_sizes()[:layers])
        memory += sum(weights.experts[layers : self.shape.cpu_experts])
        # With no GPU to try, the one figure for work space covers the inputs too.
        if layers or not gpu:
            memory += cost.device
        # The output layer is on the last device, and Metal reads it from the CPU's own mapping.
        if in_ram(self.devices, (others[-1],)) if others else not weights.packed:
            memory -= weights.tied
        if not any(gpu and share.device == gpu.name for share in others):
            memory += self.reserved + cost.head
        return Share("CPU", layers, memory)

    def _device_shares(self, fewest: int) -> list[Share] | None:
        shape, experts = self.shape, self.weights.experts
        sizes = [
            size - (experts[layer] if layer < shape.cpu_experts else 0)
            for layer, size in enumerate(self._layer_sizes())
        ][-shape.gpu_layers :]
        teams = (self.devices[:count] for count in range(fewest, len(self.devices) + 1))
        team = next((team for team in teams if self._fill(team, sizes, FULL)), None)
        if team is None:
            return None
        # The lowest level that holds every layer spreads them by free memory.
        level = bisect_left(range(FULL), True, key=lambda n: bool(self._fill(team, sizes, n)))
        return self._fill(team, sizes, level)

    def _fill(self, team: list[Device], sizes: list[int], level: int) -> list[Share]:
        """Fill each device to `level`, from the last layer back; [] if any layer is left over.

        The best device so gets the output layer, whose logits are the most costly to send.
        """
        work = self.cost.device
        if team[0].kind == "discrete":
            # A long prompt borrows the GPU for the CPU's experts, which are copied in by the layer.
            work += max(self.weights.experts[: self.shape.cpu_experts], default=0)
        shares: list[Share] = []
        left = list(sizes)
        for device in team:
            fixed = work + (self.reserved + self.cost.head if device is self._local_gpu() else 0)
            limit = (device.room - fixed) * level // FULL
            layers, used = 0, 0
            while left and used + left[-1] <= limit:
                layers, used = layers + 1, used + left.pop()
            if layers:
                shares.insert(0, Share(device.name, layers, fixed + used))
        return [] if left else shares

    def _layer_sizes(self) -> list[int]:
        """Each layer with its part of the cache. A device's margin covers uneven parts."""
        *blocks, output = self.weights.layers
        part = self.cost.cache // max(1, sum(size > 0 for size in blocks))
        return [*(size and size + part for size in blocks), output]

    def _local_gpu(self) -> Device | None:
        return next((device for device in self.devices if device.kind != "worker"), None)


def in_ram(devices: list[Device], shares: tuple[Share, ...]) -> int:
    return held(shares, "CPU", *(device.name for device in devices if device.kind == "integrated"))
