"""A model's architecture as data. Families write it, and layers read it."""

from dataclasses import dataclass
from typing import ClassVar

from pallas_kernels import Activation


class MixerConfig:
    """The base class of the mixers' frozen dataclasses, with what the rest of the library reads."""

    kind: ClassVar[str]
    """The mixer's name in a `Layout`."""
    caches_latents: ClassVar[bool] = False
    """Whether all heads read the same cached rows, so that a mesh splits rows in place of heads."""
    heads: int
    indexer: "IndexerConfig | None" = None
    reuses_selection: bool = False

    @property
    def title(self) -> str:
        """The mixer's name in reports, and in saved traces."""
        return self.kind

    @property
    def operators(self) -> tuple[str, ...]:
        """The `pallas_kernels` operators that the mixer needs besides matmuls and norms."""
        return ("attention", "project_and_select") if self.indexer else ("attention",)

    @property
    def split_heads(self) -> int:
        """The number of heads that tensor parallelism must divide."""
        return self.heads

    @property
    def state_shape(self) -> tuple[int, ...] | None:
        """The shape of one sequence's `Mixer.recurrent_state`, if it has one."""
        return None


@dataclass(frozen=True, kw_only=True)
class KdaConfig(MixerConfig):
    """Kimi Delta Attention (KDA). With `decay_per_head`, it is Gated DeltaNet."""

    kind: ClassVar[str] = "kda"
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int
    """The kernel size of the short convolution."""
    lower_bound: float | None = None
    """The lower bound of the log-decay. None selects the unbounded softplus form."""
    full_rank_gate: bool = False
    decay_per_head: bool = False
    silu_gate: bool = False
    """Whether the output gate is SiLU. Otherwise it is a sigmoid."""

    @property
    def title(self) -> str:
        return "Gated DeltaNet" if self.decay_per_head else "KDA"

    @property
    def operators(self) -> tuple[str, ...]:
        return ("gated_kda",)

    @property
    def split_heads(self) -> int:
        return self.key_heads

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_width, self.value_width


@dataclass(frozen=True, kw_only=True)
class KeyPoolConfig:
    """Pooled index keys: each group of `tokens` tokens has one key, and is selected as a whole."""

    tokens: int
    selects_tail: bool
    """Whether the tokens of the unfinished group are added to the selection."""


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """Block-first selection: a token looks only in the `kept` best finished blocks and the unfinished one."""

    tokens: int
    kept: int
    attended_whole: bool = False
    """Whether attention reads those blocks whole. Otherwise the indexer selects inside them."""
    outliers: int | None = None
    """A block's summary is this many of its keys. With None, it is their bounding box."""


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """The indexer of DeepSeek Sparse Attention (DSA)."""

    heads: int
    head_width: int
    top_k: int
    """The number of tokens that each token attends to."""
    eps: float
    pool: KeyPoolConfig | None = None
    shared: bool = False
    """Whether later layers reuse its selection."""
    blocks: BlockConfig | None = None

    @property
    def tokens_per_key(self) -> int:
        return self.pool.tokens if self.pool else 1

    @property
    def attended_block(self) -> int:
        """The selected positions come in whole blocks of this size, which kernels read faster."""
        return self.blocks.tokens if self.blocks and self.blocks.attended_whole else 1

    @property
    def most_selected(self) -> int:
        if self.blocks and self.blocks.attended_whole:
            return (self.blocks.kept + 1) * self.blocks.tokens
        return self.top_k + (self.pool.tokens - 1 if self.pool and self.pool.selects_tail else 0)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(MixerConfig):
    """Multi-head latent attention (MLA)."""

    kind: ClassVar[str] = "latent_attention"
    caches_latents: ClassVar[bool] = True
    heads: int
    query_rank: int | None
    latent_rank: int
    key_width: int
    shared_key_width: int
    """The key channels that all heads share and that bypass the latent: `qk_rope_head_dim`."""
    value_width: int
    gated: bool
    eps: float
    indexer: IndexerConfig | None = None
    reuses_selection: bool = False
    """Whether the layer attends to the selection of the last `shared` indexer."""

    @property
    def title(self) -> str:
        return "latent attention"

    @property
    def scale(self) -> float:
        return (self.key_width + self.shared_key_width) ** -0.5


@dataclass(frozen=True)
class RotaryConfig:
    """Rotary position embedding (RoPE)."""

    frequencies: tuple[float, ...]
    """Radians per position. With n frequencies, the i-th rotates a head's channels i and n + i."""
    scale: float = 1.0
    """A factor on the rotated channels, as in YaRN."""


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(MixerConfig):
    """Grouped-query attention (GQA)."""

    kind: ClassVar[str] = "attention"
    heads: int
    key_heads: int
    head_width: int
    rotary: RotaryConfig
    gated: bool = False
    """Whether each head's query is followed by a gate for its output, in the same matrix."""
    head_norm: bool = False
    gain_offset: float = 0.0
    """An offset added to the stored weights of the per-head RMSNorms."""
    bias: bool = False
    output_bias: bool = False

    @property
    def title(self) -> str:
        return "grouped-query attention"

    @property
    def split_heads(self) -> int:
        return self.key_heads


@dataclass(frozen=True)
class MlpConfig:
    kind: ClassVar[str] = "mlp"
    active: ClassVar[int] = 0
    """The number of routed experts for each token, as in `MoeConfig`."""
    width: int
    activation: Activation = Activation()  # noqa: RUF009 (frozen)
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """A mixture of experts (MoE), of which each token uses `active`."""

    kind: ClassVar[str] = "moe"
    experts: int
    active: int
    expert: MlpConfig
    shared: MlpConfig | None = None
    shared_gate: bool = False
    softmax: bool = False
    """Whether the router uses a softmax. Otherwise scores are sigmoids, and a bias shifts the choice."""
    renormalise: bool = True
    scale: float = 1.0
    groups: int = 1
    active_groups: int = 1
    latent_width: int | None = None
    latent_norm: bool = False
    mxfp4: bool = False
    """Whether the routed experts are MXFP4. A checkpoint's other formats do not show in its `ModelConfig`."""


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    feed_forward: MlpConfig | MoeConfig


@dataclass(frozen=True)
class PlainResiduals:
    """The usual residual stream: one running sum."""

    gain_offset: float = 0.0
    """An offset added to the stored weights of the RMSNorms that read the stream."""


@dataclass(frozen=True)
class AttentionResiduals:
    block_layers: int


@dataclass(frozen=True)
class HyperConnections:
    """Several residual streams, which each sublayer mixes with weights that depend on the token."""

    streams: int
    iterations: int
    """The iterations of Sinkhorn's method, which makes the mix doubly stochastic."""
    eps: float


@dataclass(frozen=True)
class GeluMlpConfig:
    """An ungated MLP with the tanh approximation of GELU."""

    width: int


@dataclass(frozen=True)
class GeluProjectorConfig:
    eps: float
    rotated: bool = False
    """Whether a last matrix turns the features into a residual stream that QuaRot has rotated."""


@dataclass(frozen=True)
class GatedProjectorConfig:
    mlp: MlpConfig


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    width: int
    layers: int
    heads: int
    head_width: int
    eps: float
    patch: int
    """A patch's side, in pixels."""
    merge: int
    """The side, in patches, of the square that becomes one token."""
    mlp: MlpConfig | GeluMlpConfig
    projector: GeluProjectorConfig | GatedProjectorConfig
    rotary_base: float = 10000.0
    interleaved_rotary: bool = False
    """Whether RoPE pairs adjacent channels, alternating column and row, or else halves, rows first."""
    patch_frames: int = 1
    """A patch holds this many copies of its pixels."""
    position_grid: tuple[int, int] | None = None
    """The size of a learnt position embedding, which is resampled to each image's grid."""
    clip_frames: int = 1
    """The most frames that are averaged into one set of tokens."""
    patch_bias: bool = False
    attention_bias: bool = False
    head_norm: bool = False

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_frames * self.patch**2


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    width: int
    eps: float
    layers: tuple[LayerConfig, ...]
    max_positions: int
    residuals: PlainResiduals | AttentionResiduals | HyperConnections = PlainResiduals()
    tied_head: bool = False
    vision: VisionConfig | None = None
    first_layer: int = 0
    """The index of `layers[0]` in the whole model, if only a range of layers is loaded."""

    @property
    def numbers(self) -> range:
        """The indices of `layers` in the whole model."""
        return range(self.first_layer, self.first_layer + len(self.layers))

    @property
    def indexers(self) -> list[IndexerConfig]:
        return [indexer for layer in self.layers if (indexer := layer.mixer.indexer)]

    def selection_of(self, layer: int) -> IndexerConfig:
        """Returns the indexer whose selection a sparse layer attends to: its own, or the last one before."""
        return next(each.mixer.indexer for each in self.layers[layer::-1] if each.mixer.indexer)

    @property
    def depth(self) -> int:
        """The number of sublayers up to the end of `layers`."""
        return 2 * self.numbers.stop
