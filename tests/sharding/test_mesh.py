import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from sharding import MeshError
from sharding.degrees import Degrees
from sharding.mesh import make_mesh

from support.meshes import needs_devices


@pytest.mark.parametrize("text", ["sp=2,tp=4", "\ufeff TP = 4 ,\r\n Sp=2, ", "pp=1 sp=2 tp=4 attn_tp=4"])
def test_a_mesh_as_people_type_it(text):
    assert Degrees.parse(text) == Degrees(sp=2, tp=4, attn_tp=4)
    assert str(Degrees.parse(text)) == "sp=2,tp=4"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "'' is not an axis with a size"),
        ("tp", "'tp' is not an axis with a size"),
        ("tp=0", "'tp=0' is not an axis with a size from 1 up"),
        ("tp=-1", "'tp=-1' is not"),
        ("tp=2.0", "'tp=2.0' is not"),
        ("cp=2", "no axis 'cp'; choose from pp, dp, sp, ep, tp and attn_tp"),
        ("tp=2,tp=2", "names tp twice"),
        ("tp=2," * 100, "longer than 200"),
    ],
)
def test_a_misspelt_mesh(text, message):
    with pytest.raises(MeshError, match=message):
        Degrees.parse(text)


@needs_devices
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "sp=4,tp=4",
            'needs 16 devices, and JAX has 8 on cpu.* fit: "sp=2,tp=4", "sp=4,tp=2"|"sp=4,tp=2", "sp=2,tp=4"',
        ),
        ("sp=999999999,pp=999999999", "needs 999,999,998,000,000,001 devices"),
        ("tp=4,attn_tp=3", 'attn_tp=3 does not divide tp=4. The nearest meshes that fit: "tp=4"'),
    ],
)
def test_a_mesh_that_does_not_fit_names_the_nearest(text, message):
    with pytest.raises(MeshError, match=message):
        make_mesh(text)


@needs_devices
def test_a_jax_mesh_keeps_its_devices_in_their_places():
    devices = np.reshape(jax.devices()[:1:-1], (3, 1, 2))
    mesh = make_mesh(Mesh(devices, ("tp", "data", "pp")))
    assert str(mesh) == "pp=2,tp=3"
    assert [list(stage.devices.flat) for stage in mesh.stages] == devices[:, 0].T.tolist()
    with pytest.raises(MeshError, match="no axis 'x'"):
        make_mesh(Mesh(devices, ("x", "y", "pp")))


@needs_devices
def test_layers_that_do_not_divide_go_to_the_middle_stages():
    assert [len(run) for run in make_mesh("pp=4").degrees.runs(93)] == [23, 24, 23, 23]
    assert make_mesh("pp=3").degrees.runs(5) == [range(2), range(2, 4), range(4, 5)]
