import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from sharding import collectives, experts

from support.meshes import mesh_of, needs_devices, on
from support.operators import small_integers
from support.traffic import collectives as compiled_collectives

pytestmark = needs_devices


def test_no_token_is_dropped_under_any_skew():
    rng, tokens, used, axes = np.random.default_rng(0), 64, 500, ("ep",)
    x, shares, factors = (small_integers(rng, *shape) for shape in ((512, 3), (512, 2), (16,)))

    def route(x, ids, shares, factors):
        def own(x, ids, shares):
            return x * jnp.where(ids < 0, 0, factors[ids] * shares).sum(axis=1, keepdims=True)

        own_used = used - collectives.index(axes) * tokens
        load = collectives.psum(experts.device_loads(ids, own_used, 2, 8), axes)
        return experts.dispatch_and_combine(own, x, ids, shares, own_used, 2, axes), load

    run = on(mesh_of(ep=8), route, P("ep"), (P("ep"), P()))
    even = np.argsort(rng.random((512, 16)))[:, :2]
    assert experts.capacity(tokens, 2, 8) < tokens / 2, "so the skewed ones take three rounds"
    for ids in (even, np.tile([5, 4], (512, 1)), np.stack([np.full(512, 15), even[:, 0] % 15], axis=1)):
        out, load = run(x, ids, shares, factors)
        expected = x * (factors[ids] * shares).sum(axis=1, keepdims=True)
        np.testing.assert_array_equal(out, np.where(np.arange(512)[:, None] < used, expected, 0))
        assert load.tolist() == np.bincount(ids[:used].ravel() // 2, minlength=8).tolist()
    kinds = {each.kind for each in compiled_collectives(run.lower(x, even, shares, factors))}
    assert kinds == {"all-to-all", "all-reduce"}
