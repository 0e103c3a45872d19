"""Replace torch's spectral_norm in a critic, and load the checkpoint that it saved."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import slopecap as sc


def build(wrap=lambda layer: layer):
    convolution, dense = wrap(nn.Conv2d(3, 8, 3, padding=1)), wrap(nn.Linear(8 * 8 * 8, 1))
    return nn.Sequential(convolution, nn.LeakyReLU(0.2), nn.Flatten(), dense)


torch.manual_seed(0)
old, images = build(spectral_norm).eval(), torch.randn(4, 3, 8, 8)
checkpoint = old.state_dict()

# The same function as before, in one line.
same = sc.constrain(build(), conv="kernel").eval()
same.load_state_dict(checkpoint)
torch.testing.assert_close(same(images), old(images))

# The same weights under a true cap. The table's raw norms show what the old one let through.
capped = sc.constrain(build()).eval()
capped.load_state_dict(checkpoint)
print(sc.status(same), sc.status(capped), sep="\n\n")
