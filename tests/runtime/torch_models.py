"""Small networks of common kinds, exported in each way that PyTorch has."""

import torch
from torch import nn
from torch.nn import functional


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        return self.head(self.layers(x).mean(1)).log_softmax(-1)


class Decoder(nn.Module):
    """Causal attention, spelled out."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.positions = nn.Embedding(64, 32)

    def forward(self, x):
        batch, length, width = x.shape
        steps = torch.arange(length)
        x = x + self.positions(steps)
        parts = self.qkv(self.norm(x)).split(width, -1)
        q, k, v = (part.view(batch, length, 4, 8).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(2, 3) / 8**0.5).masked_fill(steps > steps[:, None], -torch.inf)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width)
        y = x + functional.gelu(self.out(mixed), approximate="tanh")
        return y, y[:, -1].argmax(-1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, activation):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation)

        self.top, self.middle = block(3, 8, nn.LeakyReLU(0.1)), block(8, 12, nn.Hardswish())
        self.bottom, self.merge = block(12, 16, nn.SiLU()), block(22, 8, nn.ReLU6())
        self.up = nn.ConvTranspose2d(16, 10, 3, stride=2, padding=1, output_padding=1, groups=2)
        self.gate, self.norm = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8)
        self.head = nn.Conv2d(16, 2, 3, padding=2, dilation=2, padding_mode="reflect")

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(functional.max_pool2d(top, 2))
        bottom = self.bottom(functional.avg_pool2d(middle, 3, 2, 1))
        y = self.merge(torch.cat([self.up(bottom), middle], 1))
        y = self.norm(y * functional.hardsigmoid(self.gate(functional.adaptive_avg_pool2d(y, 1))))
        smooth = functional.interpolate(y, top.shape[2:], mode="bilinear", align_corners=True)
        y = smooth + functional.interpolate(y, scale_factor=2)
        return self.head(torch.cat([y, top], 1)).softmax(1)


class Audio(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(2, 12, 7, stride=2, padding=3),
            nn.ReLU(),
            nn.BatchNorm1d(12),
            nn.ConstantPad1d((4, 0), 0.0),
            nn.Conv1d(12, 12, 3, dilation=2, groups=12),
            nn.GLU(1),
            nn.MaxPool1d(3, 2, 1),
            nn.ConvTranspose1d(6, 4, 4, stride=2),
            nn.Tanh(),
        )

    def forward(self, x):
        y = self.layers(x)
        return y, y.amax(-1) + y.pow(2).sum(-1).sqrt()


# Each network, an input's shape, and its dynamic dims.
NETWORKS = {
    "encoder": (Encoder, (2, 10, 32), [0]),
    "decoder": (Decoder, (2, 10, 32), [0, 1]),
    "unet": (UNet, (2, 3, 16, 24), [0, 2, 3]),
    "audio": (Audio, (2, 2, 64), [0, 2]),
}


def export_all(folder):
    for name, (network, shape, dynamic) in NETWORKS.items():
        torch.manual_seed(0)
        model, x = network(), torch.randn(shape)
        model(x)  # fits the batch norms
        axes = {"dynamic_axes": {"x": {axis: f"dim{axis}" for axis in dynamic}}, "dynamo": False}
        exporters = {
            # Fused attention, which the encoder calls, came with opset 14.
            "oldest": {**axes, "opset_version": 14 if network is Encoder else 11},
            "opset17": {**axes, "opset_version": 17},
            "dynamo": {"dynamic_shapes": [dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)]},
        }
        for exporter, options in exporters.items():
            path = folder / f"{name}_{exporter}.onnx"
            torch.onnx.export(model.eval(), (x,), path, input_names=["x"], **options)
