"""The multi-scale CNN of Araújo et al. (2017), and the same with a support vector machine as its last layer."""

from itertools import combinations

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from wsi_engine.model.networks.base import Arguments, Network, channels_first

FEATURES = 128
_STAGES = ((3, 16, 0, 3), (16, 32, 0, 2), (32, 64, 1, 2), (64, 64, 1, 3), (64, 32, 0, 3))
"""The paper's Table 1: channels in, channels out, padding, pooling."""


class MultiscaleArguments(Arguments):
    batch_norm: bool = False
    """For training only: `for_inference` folds it into the convolutions."""


class MultiscaleCnn(Network):
    """Five stages of convolution and pooling, then three dense layers: 243,716 parameters for four classes."""

    arguments: MultiscaleArguments

    def __init__(self, arguments: MultiscaleArguments) -> None:
        super().__init__()
        self.arguments = arguments
        self.convolutions = nn.ModuleList(nn.Conv2d(wide, wider, 3, padding=pad) for wide, wider, pad, _ in _STAGES)
        self.norms = nn.ModuleList(
            nn.BatchNorm2d(channels) if arguments.batch_norm else nn.Identity() for _, channels, _, _ in _STAGES
        )
        self.dense = nn.Sequential(
            nn.Flatten(), nn.Linear(32 * 4 * 4, 256), nn.ReLU(), nn.Linear(256, FEATURES), nn.ReLU()
        )
        self.head = nn.Linear(FEATURES, arguments.classes)

    def embed(self, tiles: Tensor) -> Tensor:
        # ReLU follows pooling, not the reverse as in the paper: the result is the same, from far fewer values.
        maps = self.first_maps(tiles)
        for convolution, norm, (*_, pool) in zip(self.convolutions[1:], self.norms[1:], _STAGES[1:], strict=True):
            maps = norm(functional.max_pool2d(convolution(maps), pool)).relu()
        features: Tensor = self.dense(maps)
        return features

    def first_maps(self, tiles: Tensor) -> Tensor:
        maps: Tensor = self.norms[0](self._first_stage(channels_first(tiles))).relu()
        return maps

    def _first_stage(self, pixels: Tensor) -> Tensor:
        """Subtract each tile's channel means, convolve and pool."""
        first, pool = self.convolutions[0], _STAGES[0][3]
        assert isinstance(first, nn.Conv2d)
        means, weight = pixels.mean(dim=(2, 3), keepdim=True), first.weight / 64
        if self.training:  # in 16 bits, the form below would lose the difference between two large numbers
            return functional.max_pool2d(functional.conv2d(pixels - means, weight, first.bias), pool)
        # The means only shift each map by a constant. Taking that off after pooling saves a third of the time a tile.
        shift = functional.conv2d(means, weight.sum(dim=(2, 3), keepdim=True))
        return functional.max_pool2d(functional.conv2d(pixels, weight, first.bias), pool) - shift

    @torch.no_grad()
    def for_inference(self) -> "MultiscaleCnn":
        if not self.arguments.batch_norm:
            return self.eval()
        folded = type(self)(self.arguments.model_copy(update={"batch_norm": False}))
        weights = {name: value for name, value in self.state_dict().items() if not name.startswith("norms.")}
        for index, norm in enumerate(self.norms):
            assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
            scale = norm.weight / (norm.running_var + norm.eps).sqrt()
            if (scale < 0).any():  # a negative scale would turn the pooled maximum into a minimum
                return self.eval()
            weight, bias = f"convolutions.{index}.weight", f"convolutions.{index}.bias"
            weights[weight] = weights[weight] * scale.view(-1, 1, 1, 1)
            weights[bias] = (weights[bias] - norm.running_mean) * scale + norm.bias
        folded.load_state_dict(weights)
        return folded.eval()


class SvmArguments(MultiscaleArguments):
    support_vectors: int = Field(ge=1, le=1_000_000)


class RbfSvm(nn.Module):
    """A one-against-one RBF support vector machine, as tensor operations that every backend knows."""

    centre: Tensor
    scale: Tensor
    """Standardises the features, and includes the root of the kernel's gamma."""
    vectors: Tensor
    weights: Tensor
    intercepts: Tensor
    first: Tensor
    second: Tensor

    def __init__(self, support_vectors: int, classes: int) -> None:
        super().__init__()
        pairs = torch.tensor(list(combinations(range(classes), 2)))
        self.register_buffer("centre", torch.zeros(FEATURES))
        self.register_buffer("scale", torch.ones(FEATURES))
        self.register_buffer("vectors", torch.zeros(FEATURES, support_vectors))
        self.register_buffer("weights", torch.zeros(support_vectors, len(pairs)))
        self.register_buffer("intercepts", torch.zeros(len(pairs)))
        self.register_buffer("first", functional.one_hot(pairs[:, 0], classes).float())
        self.register_buffer("second", functional.one_hot(pairs[:, 1], classes).float())

    def margins(self, features: Tensor) -> Tensor:
        """For each pair of classes, how far a tile lies on the side of the first."""
        points = (features - self.centre) * self.scale
        lengths = (points * points).sum(dim=1, keepdim=True) + (self.vectors * self.vectors).sum(dim=0)
        return (2 * points @ self.vectors - lengths).exp() @ self.weights + self.intercepts

    def forward(self, features: Tensor) -> Tensor:
        """A class's logit is the log chance that it wins all its contests, each a sigmoid of the margin."""
        margins = self.margins(features).clamp(-10, 10)
        return -((1 + (-margins).exp()).log() @ self.first + (1 + margins.exp()).log() @ self.second)


class MultiscaleSvm(MultiscaleCnn):
    """The paper's CNN+SVM: the machine reads the activations of the second dense layer."""

    def __init__(self, arguments: SvmArguments) -> None:
        super().__init__(arguments)
        self.head = RbfSvm(arguments.support_vectors, arguments.classes)
