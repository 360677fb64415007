"""Small models that are hard to parallelise, each with its data and its loss."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 64


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.attend, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.attend(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self, width=16, depth=2):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.uniform_(module.weight, -0.03, 0.03)

    def forward(self, x):
        x = self.tokens(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class Awkward(nn.Module):
    """It has batch normalisation, a frozen layer, a buffer, a layer that is never used, and one for few samples."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8).requires_grad_(False)
        stages = (nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(2))
        self.stages = nn.Sequential(*stages)
        self.unused, self.rare, self.last = nn.Linear(8, 8), nn.Linear(8, 1), nn.Linear(8, 1)
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x):
        hidden, is_rare = self.stages(self.first(x) + self.shift), x[:, :1] > 1.5
        return self.last(hidden) + (self.rare(hidden) * is_rare if is_rare.any() else 0)


def in_place():
    """A linear layer returns a view, and this changes it."""
    return nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, VOCABULARY))


def gpt2():
    import transformers

    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, **sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return transformers.GPT2LMHeadModel(config)


def texts(count, length=9):
    """Each counts up from some number."""
    return (torch.arange(count)[:, None] * 7 % 8 + torch.arange(length)) % VOCABULARY


def text_loss(model, rows):
    outputs = model(rows[:, :-1])
    return functional.cross_entropy(getattr(outputs, "logits", outputs).flatten(0, 1), rows[:, 1:].flatten())


def points(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(1))


def point_loss(model, rows):
    return functional.mse_loss(model(rows), rows[:, 1:2])
