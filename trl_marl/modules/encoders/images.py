"""The convolutions that read one image."""

from torch import Tensor, nn

from trl_marl.errors import UsageError
from trl_marl.modules.encoders.layers import Activate, orthogonal
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.structure import Image
from trl_marl.network_settings import CnnSettings

# The least side, with its kernel and stride. On 84 x 84 they give DQN's (Mnih et al. 2015).
_BY_SIDE = ((64, 8, 4), (10, 4, 2), (0, 3, 1))


class Convolutions(nn.Module):
    """Maps ``[..., height, width, channels]`` to ``[..., self.width]``."""

    def __init__(self, image: Image, settings: CnnSettings, activate: Activate) -> None:
        super().__init__()
        *sides, channels = image.channels_last
        self.layers, self.activate = ModuleList[nn.Conv2d](), activate
        for index, outputs in enumerate(settings.channels):
            room = min(sides) + 2 * settings.padding
            kernel, stride = next(rule[1:] for rule in _BY_SIDE if min(sides) >= rule[0])
            kernel = settings.kernels[index] if settings.kernels else min(kernel, room)
            stride = settings.strides[index] if settings.strides else stride
            if kernel > room:
                raise UsageError(
                    f"Layer {index + 1} of the CNN has a kernel of {kernel}, but by then the image "
                    f"'{image.name}' is {sides[0]} x {sides[1]}. Lower model.cnn.kernels or "
                    "strides, or raise model.cnn.padding."
                )
            layer = nn.Conv2d(channels, outputs, kernel, stride, settings.padding)
            self.layers.append(orthogonal(layer))
            sides = [(side + 2 * settings.padding - kernel) // stride + 1 for side in sides]
            channels = outputs
        self.width = channels * sides[0] * sides[1]

    def forward(self, pixels: Tensor) -> Tensor:
        # The channels stay last in memory, which is where convolutions are fastest.
        x = pixels.reshape(-1, *pixels.shape[-3:]).permute(0, 3, 1, 2)
        for layer in self.layers:
            x = self.activate(layer(x))
        return x.permute(0, 2, 3, 1).reshape(*pixels.shape[:-3], self.width)
