"""Cap a GPT-2's blocks, fine-tune it, and save a model that loads without slopecap.

Give a model's name to start from its weights; without one, a tiny random model stands in.
"""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import slopecap as sc

torch.manual_seed(0)
if len(sys.argv) > 1:
    model = GPT2LMHeadModel.from_pretrained(sys.argv[1])
else:
    model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2))

# shrink_only leaves what is already under the cap as it was trained. The embedding is tied to the
# output layer, so both are excluded.
sc.constrain(model, cap=50.0, shrink_only=True, exclude=["*.wte", "*.wpe", "lm_head", "*.ln_*"])

tokens, adam = torch.arange(16)[None], torch.optim.Adam(model.parameters(), 1e-4)
for _ in range(3):
    model.train()(tokens, labels=tokens).loss.backward()
    adam.step()
    adam.zero_grad()
print(sc.status(model.eval()))

with tempfile.TemporaryDirectory() as folder:
    sc.bake(model).save_pretrained(folder)
    plain = GPT2LMHeadModel.from_pretrained(folder)
    torch.testing.assert_close(plain(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)
