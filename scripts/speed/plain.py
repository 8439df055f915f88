"""The networks on standard PyTorch layers: the benchmark's peers, and the tests' reference implementations."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qlib_film.nn import encoders, noise, recurrent


class TCN(nn.Module):
    def __init__(self, tuned: Any) -> None:
        super().__init__()
        self.blocks = tuned.blocks

    def forward(self, windows: Tensor, modulate: encoders.Modulate = encoders.skip_modulation) -> Tensor:
        x = windows.transpose(1, 2)
        for layer, block in enumerate(self.blocks):
            shortcut = block.shortcut
            skip = functional.conv1d(x, shortcut.weight[:, :, None], shortcut.bias) if shortcut else x
            active = block.conv(functional.pad(x, (2 * block.conv.dilation[0], 0))).relu()
            x = skip + functional.dropout(active, block.dropout, self.training)
            x = modulate("blocks", layer, x.permute(2, 0, 1)).permute(1, 2, 0)
        return x.mean(2)


class LSTM(nn.Module):
    def __init__(self, tuned: Any) -> None:
        super().__init__()
        self.lstm = nn.LSTM(tuned.first.input_size, tuned.width, 2, batch_first=True, dropout=tuned.dropout.rate)
        self.lstm.load_state_dict(dict(zip(self.lstm.state_dict(), tuned.state_dict().values(), strict=True)))

    def forward(self, windows: Tensor) -> Tensor:
        return self.lstm(windows)[0][:, -1]


class ITransformer(nn.Module):
    def __init__(self, tuned: Any) -> None:
        super().__init__()
        self.embedding, self.layers, self.norm = tuned.embedding, tuned.layers, tuned.norm

    def forward(self, windows: Tensor, modulate: encoders.Modulate = encoders.skip_modulation) -> Tensor:
        tokens = modulate("embedding", 0, self.embedding(windows.transpose(1, 2)))
        for index, layer in enumerate(self.layers):
            heads = (part.unflatten(2, (layer.HEADS, -1)).transpose(1, 2) for part in layer.qkv(tokens).chunk(3, 2))
            attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            tokens = modulate("blocks", index, layer.attention_norm(tokens + layer.dropout(layer.out(attended))))
            tokens = layer.feed_norm(tokens + layer.dropout(layer.feed(tokens)))
        return self.norm(tokens).flatten(1)


class GRU(nn.Module):
    def __init__(self, tuned: Any) -> None:
        super().__init__()
        self.cell = tuned.cell

    def forward(self, windows: Tensor) -> Tensor:
        return self.cell(windows.transpose(0, 1))[0][-1]


_PLAIN: dict[type, Any] = {
    encoders.TCN: TCN,
    encoders.LSTM: LSTM,
    encoders.ITransformer: ITransformer,
    recurrent.GRU: GRU,
    noise.Dropout: lambda tuned: nn.Dropout(tuned.rate),
}


def make_plain_copy(network: nn.Module) -> nn.Module:
    """Return a copy of `network` on standard layers, with the same weights in the same order."""

    def replace_children(parent: nn.Module) -> None:
        for name, child in parent.named_children():
            setattr(parent, name, _PLAIN[type(child)](child) if type(child) in _PLAIN else child)
            replace_children(getattr(parent, name))

    plain: Any = copy.deepcopy(network)
    replace_children(plain)
    plain.is_built_in = False
    return plain.to(next(network.parameters()).device).train(network.training)


def compute_list_mle(scores: Tensor, labels: Tensor) -> Tensor:
    ascending = scores[labels.argsort(stable=True)]
    return (torch.logcumsumexp(ascending, 0) - ascending).mean()
