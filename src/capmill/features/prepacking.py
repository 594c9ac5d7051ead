"""CPU inference optimisation: prepacked oneDNN weights and fused residual blocks."""

from collections.abc import Mapping

from torch import Tensor, nn

from capmill.runtime.onednn import PrepackedConvolution, PrepackedLinear


class _FusedResidualBlock(nn.Module):
    """A residual block with a ReLU after each inner convolution and after the sum.

    It may overwrite its input.
    """

    def __init__(self, convolutions: list[PrepackedConvolution], shortcut: nn.Module) -> None:
        super().__init__()
        *self.inner, self.last = convolutions
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for convolution in self.inner:
            y = convolution(y, "relu")
        return self.last.apply_with_residual(self.shortcut(x), y)


def prepack_network(network: nn.Module, residuals: Mapping[type[nn.Module], str]) -> None:
    """Prepack in place. `residuals` maps each residual block class to its shortcut attribute."""
    for name, child in network.named_children():
        prepack_network(child, residuals)
        if type(child) is nn.Linear:
            setattr(network, name, PrepackedLinear(child))
        elif type(child) is nn.Conv2d or type(child) is nn.Conv3d:
            if child.padding_mode == "zeros" and not isinstance(child.padding, str):
                setattr(network, name, PrepackedConvolution(child))
        elif type(child) in residuals:
            setattr(network, name, _fuse_block(child, getattr(child, residuals[type(child)])))


def _fuse_block(block: nn.Module, shortcut: nn.Module | None) -> nn.Module:
    """Return `block` unchanged if it has other layers, such as normalisation or attention."""
    shortcut = shortcut or nn.Identity()
    excluded = set(shortcut.modules())
    layers = [m for m in block.modules() if m not in excluded and not list(m.children())]
    if not {type(layer) for layer in layers} <= {PrepackedConvolution, nn.ReLU, nn.Identity}:
        return block
    return _FusedResidualBlock([m for m in layers if isinstance(m, PrepackedConvolution)], shortcut)
