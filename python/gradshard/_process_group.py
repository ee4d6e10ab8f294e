"""The rendezvous of `Cluster.from_process_group`."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from ._engine import InvalidArgument, PeerError


class Rendezvous:
    """C++'s Rendezvous, over a collective of `group`.

    The group's store is not used: any host can read it, and its keys may outlive an elastic
    restart, which the hosts' restart counts do not reliably distinguish.
    """

    def __init__(self, group: dist.ProcessGroup | None, timeout_seconds: float) -> None:
        if not dist.is_initialized():
            raise InvalidArgument(
                "from_process_group: torch.distributed is not initialized; call "
                "torch.distributed.init_process_group() first, or use Cluster.local()"
            )
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidArgument(
                "from_process_group: group must be a ProcessGroup that contains this process, "
                f"got {group!r}"
            )
        if not timeout_seconds > 0:
            raise InvalidArgument(
                f"from_process_group: timeout must be positive, got {timeout_seconds}"
            )
        self._group = group
        self._timeout = timedelta(seconds=timeout_seconds)
        self.rank = group.rank()
        self.size = group.size()
        self.interface_name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        self.coordinator_host = os.environ.get("MASTER_ADDR", "")

    def all_gather(self, record: bytes) -> list[bytes]:
        has_host_backend = "cpu:" in dist.get_backend_config(self._group)
        device = "cpu" if has_host_backend else self._group.bound_device_id or "cuda"
        local = torch.tensor(list(record), dtype=torch.uint8, device=device)
        gathered = [torch.empty_like(local) for _ in range(self.size)]
        try:
            self._group.allgather(gathered, local, self._timeout).wait()
        except RuntimeError as error:
            raise PeerError(
                f"from_process_group: rank {self.rank} cannot exchange addresses with all "
                f"{self.size} ranks of the group: {error}"
            ) from error
        return [tensor.cpu().numpy().tobytes() for tensor in gathered]
