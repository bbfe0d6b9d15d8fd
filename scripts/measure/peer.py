"""The same methods in PyTorch, on timm's ViT or ResNet: fused attention, fused AdamW, and autocast for bfloat16."""

import time

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from measure.sides import peak_gigabytes
from measure.work import DOMAINS, PROMPT_LENGTH, SHARE, Work
from pdg_jax.pretrained.describe import timm_config

# Each group's rate and decay, as in the pacs config.
GROUPS = {"backbone": (5e-6, 1e-2), "head": (5e-5, 1e-5), "prompts": (1e-3, 1e-5), "adapter": (1e-4, 1e-5)}


def _linear(weights: dict[str, Tensor], name: str) -> nn.Linear:
    layer = nn.Linear(*weights[f"{name}.kernel"].shape)
    layer.load_state_dict({"weight": weights[f"{name}.kernel"].T, "bias": weights[f"{name}.bias"]})
    return layer


class Model(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.method, config = work.method, timm_config(work.architecture)
        self.backbone = timm.create_model(config["architecture"], num_classes=0, **config["model_args"])
        self.backbone.load_state_dict(load_file(work.folder / "backbone.safetensors"))
        weights = load_file(work.folder / "rest.safetensors")
        self.head = _linear(weights, "head")
        if work.method != "erm":
            own = {name.removeprefix("prompts."): each for name, each in weights.items() if name.startswith("prompts.")}
            self.prompts = nn.ParameterDict(own)
            hidden, out = (_linear(weights, f"adapter.layers.{index}") for index in range(2))
            self.adapter = nn.Sequential(hidden, nn.ReLU(), out)
        self.register_buffer("partners", torch.from_numpy(work.partners()))
        self.register_buffer("mean", torch.tensor(work.architecture.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(work.architecture.std)[:, None, None])

    def standardise(self, images: Tensor) -> Tensor:
        return (images.permute(0, 3, 1, 2) / 255 - self.mean) / self.std

    def embed(self, images: Tensor) -> Tensor:
        return self.backbone._pos_embed(self.backbone.patch_embed(images))

    def encode(self, tokens: Tensor, prompts: Tensor | None = None) -> Tensor:
        tokens = tokens if prompts is None else torch.cat([tokens, prompts], 1)
        return self.backbone.norm(self.backbone.blocks(tokens)[:, 0])

    def adapted(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The domains' prompts, each image's weights for them, and its logits."""
        own = self.prompts
        prompts = own["tokens"] if "tokens" in own else own["shared"] * own["u"][:, :, None] * own["v"][:, None]
        with torch.no_grad():
            features = self.encode(tokens)
        weights = self.adapter(features).float().view(-1, DOMAINS, PROMPT_LENGTH).softmax(1)
        return prompts, weights, self.head(self.encode(tokens, (weights[..., None] * prompts).sum(1)))

    def logits(self, images: Tensor) -> Tensor:
        images = self.standardise(images)
        return self.head(self.backbone(images)) if self.method == "erm" else self.adapted(self.embed(images))[2]

    def loss(self, images: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
        if self.method == "erm":
            return F.cross_entropy(self.logits(images), labels)
        images = self.standardise(images)
        tokens = self.embed(images)
        prompts, weights, logits = self.adapted(tokens)
        chances = torch.where(F.one_hot(domains, DOMAINS)[..., None] == 1, weights, 1 - weights)
        loss = F.cross_entropy(logits, labels) - chances.log().clamp(min=-100).mean()
        if self.method == "doprompt":
            return loss + F.cross_entropy(self.head(self.encode(tokens, prompts[domains])), labels)
        mixed = self.embed(SHARE * images + (1 - SHARE) * images[self.partners])
        own = self.head(self.encode(mixed, prompts[domains]))
        return loss + SHARE * F.cross_entropy(own, labels) + (1 - SHARE) * F.cross_entropy(own, labels[self.partners])


class Peer:
    def __init__(self, work: Work, compiled: bool) -> None:
        self.work, self.device = work, torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model = Model(work).to(self.device).train(work.training)
        # As in DomainBed, BatchNorm keeps its stored statistics.
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        rows = work.rows()
        self.rows = [
            torch.from_numpy(rows["images"]),
            *(torch.from_numpy(rows[n]).long() for n in ("labels", "domains")),
        ]
        self.rows = [each.pin_memory() if self.device.type == "cuda" else each for each in self.rows]
        function = model.loss if work.training else model.logits
        self.function = torch.compile(function) if compiled else function
        groups = [
            {"params": module.parameters(), "lr": GROUPS[name][0], "weight_decay": GROUPS[name][1]}
            for name, module in model.named_children()
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)

    def _launch(self) -> Tensor:
        images, labels, domains = (each.to(self.device, non_blocking=True) for each in self.rows)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.work.precision == "bfloat16"):
            if not self.work.training:
                with torch.inference_mode():
                    return self.function(images).float().abs().mean()
            loss = self.function(images, labels, domains)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def once(self) -> float:
        return self._launch().item()

    def round(self) -> None:
        torch.stack([self._launch() for _ in range(self.work.steps)]).cpu()

    def peak(self) -> float:
        return torch.cuda.max_memory_allocated() / 1e9 if self.device.type == "cuda" else peak_gigabytes()

    def product_rate(self) -> float:
        side, seconds = 2048 if self.device.type == "cpu" else 8192, []
        matrix = torch.randn(side, side, device=self.device, dtype=getattr(torch, self.work.precision))
        for _ in range(6):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - began)
        return 2 * side**3 / min(seconds)
