"""`constrain` and the first eval pass of a ResNet-50, which proves every layer's norm.

python benchmarks/first_eval.py
"""

import time

import torch
from transformers import ResNetConfig, ResNetForImageClassification

import slopecap as sc

BUILDS = {
    "trained": lambda: ResNetForImageClassification.from_pretrained("microsoft/resnet-50"),
    "freshly initialised": lambda: ResNetForImageClassification(ResNetConfig(num_labels=1000)),
}

if __name__ == "__main__":
    for name, build in BUILDS.items():
        model, started = build().eval(), time.perf_counter()
        with torch.no_grad():
            sc.constrain(model)(torch.randn(1, 3, 224, 224))
        print(f"{name}: {time.perf_counter() - started:.1f} s", flush=True)
