"""A 1-D critic shaped like HiFi-GAN's scale discriminator, learning to tell tones from hiss."""

import torch
from torch import nn

import slopecap as sc


class ScaleCritic(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Conv1d(1, width, 15, padding=7),
                nn.Conv1d(width, 2 * width, 41, stride=4, groups=4, padding=20),
                nn.Conv1d(2 * width, 4 * width, 41, stride=4, groups=8, padding=20),
                nn.Conv1d(4 * width, 4 * width, 5, padding=2),
            ]
        )
        self.score = nn.Conv1d(4 * width, 1, 3, padding=1)

    def forward(self, audio):
        features = []  # for a vocoder's feature-matching loss
        for layer in self.layers:
            audio = nn.functional.leaky_relu(layer(audio), 0.1)
            features.append(audio)
        return self.score(audio).flatten(1), features


torch.manual_seed(0)
critic = sc.constrain(ScaleCritic(), cap=1.5)
adam = torch.optim.Adam(critic.parameters(), 1e-3)
for _ in range(60):
    tones = torch.sin(torch.arange(512) * torch.empty(8, 1, 1).uniform_(0.05, 0.3))
    hiss = 0.7 * torch.randn(8, 1, 512)
    loss = sc.critic_loss(critic(tones)[0], critic(hiss)[0])
    adam.zero_grad()
    loss.backward()
    adam.step()

print(f"hinge loss {loss:.2f}, from 2 at the start")
assert loss < 1
print(sc.status(critic.eval()))
