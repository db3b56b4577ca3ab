"""Inference for hybrid linear attention models in JAX."""

from importlib.metadata import version

from hla_jax import evaluation, nn, plots, training
from hla_jax.analysis.difference import Difference, diff
from hla_jax.analysis.inspection import Inspection, inspect
from hla_jax.analysis.recording import save_trace
from hla_jax.analysis.verdict import Verification
from hla_jax.analysis.verification import verify
from hla_jax.cache.tiers.counts import TierStats
from hla_jax.creating import create
from hla_jax.engine.completion import Completion, Stream
from hla_jax.engine.engine import Event
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.speculation.draft import Draft, DraftStep
from hla_jax.engine.stats import Stats
from hla_jax.engine.tracing import LayerTrace, Trace
from hla_jax.errors import (
    BusyError,
    CapacityError,
    CheckpointError,
    ConfigError,
    DeadlineError,
    DistributedError,
    HlaError,
    NonFiniteError,
    PromptError,
)
from hla_jax.families.registry import register_family
from hla_jax.layers.user_hooks import HookContext
from hla_jax.llm import LLM
from hla_jax.loading import load, load_tokenizer
from hla_jax.planning.planner import plan
from hla_jax.planning.report import Plan
from hla_jax.prompts.replies import CallDelta, Delta
from hla_jax.prompts.tokenizer import Tokenizer
from hla_jax.sessions.session import Session
from hla_jax.tools.demo.trainer import train
from hla_jax.training.loop import finetune

__version__ = version("hla-jax")
__all__ = [
    "LLM",
    "BusyError",
    "CallDelta",
    "CapacityError",
    "CheckpointError",
    "Completion",
    "ConfigError",
    "DeadlineError",
    "Delta",
    "Difference",
    "DistributedError",
    "Draft",
    "DraftStep",
    "EngineConfig",
    "Event",
    "HlaError",
    "HookContext",
    "Inspection",
    "LayerTrace",
    "NonFiniteError",
    "Plan",
    "PromptError",
    "Session",
    "Stats",
    "Stream",
    "TierStats",
    "Tokenizer",
    "Trace",
    "Verification",
    "create",
    "diff",
    "evaluation",
    "finetune",
    "inspect",
    "load",
    "load_tokenizer",
    "nn",
    "plan",
    "plots",
    "register_family",
    "save_trace",
    "train",
    "training",
    "verify",
]
