"""The cascade head's forward and backward passes, beside the article's loop.

python benchmarks/cascade.py
"""

import torch
from timing import interleaved

import slopecap as sc


def article_loop(v, directions):
    scores = []
    for w in directions:
        scores.append(v @ w)
        if len(scores) < len(directions):
            v = v - scores[-1][:, None] * (w / w.dot(w))
    return torch.stack(scores, 1)


def compare(features, scores, batch=64):
    head, v = sc.CascadeHead(features, scores), torch.randn(batch, features, requires_grad=True)
    incoming = torch.randn(batch, scores)
    forms = {"loop": lambda: article_loop(v, head.weight), "closed": lambda: head(v)}
    jobs = {
        name: lambda form=form: torch.autograd.grad(form(), (v, head.weight), incoming)
        for name, form in forms.items()
    }
    seconds = interleaved(jobs, rounds=15, calls=10, warm_up=5)
    difference = (forms["loop"]() - forms["closed"]()).abs().max()
    print(
        f"{scores:3} scores of {features:5} features: loop {seconds['loop'] * 1e3:6.2f} ms, "
        f"{seconds['loop'] / seconds['closed']:4.1f}x faster, differing by {difference:.1e}"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    for case in ((128, 8), (1024, 8), (2048, 8), (8192, 8), (1024, 64)):
        compare(*case)
