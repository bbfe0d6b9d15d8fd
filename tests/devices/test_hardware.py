"""What a run chooses for devices that are not here."""

import types

import pytest

from pdg_jax import UserError
from pdg_jax.config import RuntimeConfig
from pdg_jax.devices import hardware
from pdg_jax.devices.mesh import Layout
from tests.support import TINY


def layout_of(platform, capability=""):
    device = types.SimpleNamespace(compute_capability=capability)
    return types.SimpleNamespace(platform=platform, mesh=types.SimpleNamespace(local_devices=[device]))


@pytest.mark.parametrize(
    ("layout", "keys", "trial", "expected"),
    [
        (layout_of("gpu", "9.0"), {}, True, "bfloat16 cudnn bfloat16"),
        (layout_of("gpu", "9.0"), {}, False, "bfloat16 matmul bfloat16"),
        (layout_of("gpu", "9.0"), {"residual": "float32"}, True, "bfloat16 cudnn float32"),
        (layout_of("gpu", "9.0"), {"precision": "float32"}, True, "float32 matmul float32"),
        (layout_of("gpu", "7.0"), {}, True, "float32 matmul float32"),
        (layout_of("tpu"), {}, True, "bfloat16 matmul bfloat16"),
        (layout_of("cpu"), {"precision": "bfloat16"}, True, "bfloat16 matmul float32"),
    ],
)
def test_the_kernels(layout, keys, trial, expected, monkeypatch):
    monkeypatch.setattr(hardware, "_cudnn_works", lambda *_: trial)
    assert " ".join(hardware.choose_kernels(RuntimeConfig(**keys), layout, TINY).describe().values()) == expected


@pytest.mark.parametrize("keys", [{"attention": "cudnn"}, {"residual": "bfloat16"}])
def test_a_kernel_that_the_device_lacks_is_refused(keys):
    with pytest.raises(UserError, match="Use auto"):
        hardware.choose_kernels(RuntimeConfig(**keys), layout_of("cpu"), TINY)


@pytest.mark.parametrize("deterministic", [False, True])
def test_xla_knows_the_options_for_a_gpu(deterministic, monkeypatch):
    """The CPU's compiler reads the same options, and refuses one that it does not know."""
    layout = hardware.choose_layout(RuntimeConfig(deterministic=deterministic))
    monkeypatch.setattr(Layout, "platform", "gpu")
    assert layout.repeats_exactly == deterministic == ("xla_gpu_deterministic_ops" in layout.compiler_options)
    assert layout.jit(lambda x: 2 * x)(3) == 6
