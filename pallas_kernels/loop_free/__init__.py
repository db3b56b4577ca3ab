"""Keeps a computation within the StableHLO operations that Ascend's public PJRT plugin converts."""

from pallas_kernels.loop_free.rewriter import rewritten

__all__ = ["rewritten"]
