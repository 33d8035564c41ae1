"""The settings of a normal-mode call."""

from dataclasses import dataclass

from ._shapes import Kind, streaming_size


@dataclass
class Config:
    """ferry sizes its rings itself, so only `num_sms` counts. None of it changes a result."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return max(streaming_size(kind, hidden_bytes // 2) for kind in Kind(num_ranks).for_hints())

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """One window serves both kinds of link."""
        return 0
