"""A patch discriminator."""

import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (64, 128, 256)
GROUPS = 16


class Discriminator(nn.Module):
    """Scores each patch of a picture or a clip: above 0 for real, and below 0 for a reconstruction.

    Its kernels are 3-D. A picture takes their middle slices alone, which equals a clip of one frame. Its norms see one
    sample at a time, so that neither the batch size nor the number of processes changes a score.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        sizes = zip((channels, *WIDTHS), (*WIDTHS, WIDTHS[-1]), ((1, 2, 2), (2, 2, 2), (2, 2, 2), (1, 1, 1)))
        self.convs = nn.ModuleList(nn.Conv3d(inputs, outputs, 3, stride, 1) for inputs, outputs, stride in sizes)
        self.norms = nn.ModuleList(
            [nn.Identity(), *(nn.GroupNorm(GROUPS, width) for width in (*WIDTHS[1:], WIDTHS[-1]))]
        )
        self.conv_out = nn.Conv3d(WIDTHS[-1], 1, 3, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.squeeze(2) if x.ndim == 5 else x
        for conv, norm in zip(self.convs, self.norms):
            x = F.leaky_relu(norm(_convolve(conv, x)), 0.2)  # type: ignore[arg-type]
        return _convolve(self.conv_out, x).float()


def _convolve(conv: nn.Conv3d, x: Tensor) -> Tensor:
    if x.ndim == 4:
        return F.conv2d(x, conv.weight[:, :, 1], conv.bias, conv.stride[1:], 1)
    # On a CPU with AVX-512 bf16, torch reads uninitialised memory for the weight's gradient if conv3d itself pads a
    # short clip in time.
    return F.conv3d(F.pad(x, (0, 0, 0, 0, 1, 1)), conv.weight, conv.bias, conv.stride, (0, 1, 1))
