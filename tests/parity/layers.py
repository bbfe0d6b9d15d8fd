"""Comparing a converted backbone with a PyTorch model, layer by layer."""

import jax
import numpy as np
import timm
import torch

import pdg_jax
from pdg_jax.files.storage import write_json, write_tensors
from pdg_jax.models.binders import backbone_binder
from pdg_jax.pretrained.describe import timm_config
from pdg_jax.pretrained.translate import to_timm
from pdg_jax.pretrained.weights import Weights

TOLERANCE = 1e-4
TOKENS = ("token", "pos_embed", "position", "class_embedding", "latent", "probe")


def perturbed(model, spread=0.02):
    """Fresh biases are 0, norms 1 and LayerScale near 0, and would hide a mix-up of any of them."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tokens = any(part in name for part in TOKENS)
            tensor += torch.randn_like(tensor) * (0.3 if tensor.ndim == 1 or tokens else spread)
        for name, tensor in model.named_buffers():
            if name.endswith("running_var"):
                tensor += torch.rand_like(tensor)
            elif name.endswith("running_mean"):
                # Around 0, or the ReLUs of a narrow network would all be shut.
                tensor += 0.3 * torch.randn_like(tensor)
    return model.eval()


def assert_same_layers(weights, size, blocks, features):
    """`features` maps NCHW images to the library's features, running `blocks` on the way."""
    images = np.random.default_rng(0).normal(size=(2, size, size, 3)).astype(np.float32)
    theirs = []

    def keep(out):
        out = (out[0] if type(out) is tuple else out).clone()
        theirs.append(out.permute(0, 2, 3, 1) if out.ndim == 4 else out)

    hooks = [blocks[0].register_forward_pre_hook(lambda _, inputs: keep(inputs))]
    hooks += [block.register_forward_hook(lambda _, inputs, out: keep(out)) for block in blocks]
    with torch.no_grad():
        keep(features(torch.from_numpy(images).permute(0, 3, 1, 2)))
    for hook in hooks:
        hook.remove()

    weights = weights.resized(size)

    def layers(params):
        backbone = backbone_binder(weights.architecture)(params)
        found = [backbone.embed(images)]
        for index in range(len(blocks)):
            found.append(backbone.advance(found[-1], index, index + 1))
        return [*found, backbone(images)]

    ours = jax.jit(layers)(weights.params)
    assert [each.shape for each in ours] == [tuple(each.shape) for each in theirs]
    for index, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert not torch.equal(*expected), f"Layer {index} no longer depends on the image, and so would hide a fault."
        margin = TOLERANCE * expected.abs().max().item()
        np.testing.assert_allclose(found, expected, rtol=0, atol=margin, equal_nan=False, err_msg=f"layer {index}")


# What `convert` asks about a plain ViT that has no config.
PLAIN = {"activation": "gelu", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def converted(source, tmp_path, **given):
    return Weights.load(str(pdg_jax.convert(source, tmp_path / "converted", **given)))


def transformers_blocks(model):
    return next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))


def timm_blocks(model):
    if isinstance(model, timm.models.ResNet):
        return [block for name, stage in model.named_children() if name.startswith("layer") for block in stage]
    return model.blocks


def timm_features(model):
    """Without the classifier. Where timm gives all tokens, they are joined as Virchow's model card does it."""

    def features(images):
        out = model.forward_head(model.forward_features(images), pre_logits=True)
        return out if out.ndim == 2 else torch.cat([out[:, 0], out[:, model.num_prefix_tokens :].mean(1)], dim=1)

    return features


def assert_timm_takes_it_back(weights, size, tmp_path):
    """And that the folder, read again, is the same model."""
    weights, folder = weights.resized(size), tmp_path / "back"
    write_tensors(folder / "model.safetensors", to_timm(weights.params, weights.architecture))
    write_json(folder / "config.json", timm_config(weights.architecture))
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    assert_same_layers(weights, size, timm_blocks(model), timm_features(model))
    again = Weights.load(str(folder))
    if again.fingerprint != weights.fingerprint or again.resized(size).architecture != weights.architecture:
        assert_same_layers(again, size, timm_blocks(model), timm_features(model))
