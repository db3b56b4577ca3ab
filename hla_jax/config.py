"""A model's architecture as data. Families write it, and layers read it."""

from dataclasses import dataclass

from pallas_kernels import Activation


@dataclass(frozen=True)
class KdaConfig:
    heads: int
    head_width: int
    taps: int
    lower_bound: float | None
    """Of the log-decay. None selects the unbounded softplus form."""
    full_rank_gate: bool


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_width: int
    top_k: int
    eps: float


@dataclass(frozen=True)
class LatentAttentionConfig:
    heads: int
    query_rank: int | None
    latent_rank: int
    key_width: int
    shared_key_width: int
    """Key channels that all heads share and that bypass the latent."""
    value_width: int
    gated: bool
    eps: float
    indexer: IndexerConfig | None = None


@dataclass(frozen=True)
class MlpConfig:
    width: int
    activation: Activation


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    active: int
    expert: MlpConfig
    shared: MlpConfig | None
    renormalise: bool
    scale: float
    groups: int = 1
    active_groups: int = 1
    latent_width: int | None = None
    latent_norm: bool = False
    mxfp4: bool = False


@dataclass(frozen=True)
class LayerConfig:
    mixer: KdaConfig | LatentAttentionConfig
    feed_forward: MlpConfig | MoeConfig


@dataclass(frozen=True)
class PlainResiduals:
    """One running sum."""


@dataclass(frozen=True)
class AttentionResiduals:
    block_layers: int


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    width: int
    eps: float
    layers: tuple[LayerConfig, ...]
    residuals: PlainResiduals | AttentionResiduals
    max_positions: int
    tied_head: bool = False
