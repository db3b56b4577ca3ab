"""The mix and the norms without loops: their definitions have none."""

from pallas_kernels.loop_free import rewritten
from pallas_kernels.residual import reference

norm = rewritten(reference.norm)
mix_norm = rewritten(reference.mix_norm)
