"""Constrained models on two gloo ranks. Each rank runs this file as a script."""

import copy
import os
import subprocess
import sys

import torch
from torch import distributed, nn
from torch.testing import assert_close

import slopecap as sc


def test_ddp_and_fsdp2_match_one_process():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node", "2", __file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("matched") == 4


def shard(model):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.init_device_mesh("cpu", (2,))
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def compare(wrap):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 6), nn.LayerNorm(6)
    alone, x = sc.constrain(nn.Sequential(*layers), learn_scale=True), torch.randn(4, 2, 4, 4)
    shared = wrap(copy.deepcopy(alone))
    for model, batch in ((alone, x), (shared, x.chunk(2)[distributed.get_rank()])):
        sgd = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(4):
            (model(batch).sin().mean() + model(2 * batch).cos().mean()).backward()
            sgd.step()
            sgd.zero_grad()
    for mine, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
        assert_close(mine.full_tensor() if wrap is shard else mine, theirs)
    rows = zip(sc.status(shared.eval()), sc.status(alone.eval()), strict=True)
    assert all(abs(mine.raw_norm - theirs.raw_norm) < 1e-4 for mine, theirs in rows)
    with torch.no_grad():
        assert_close(shared(x), alone(x))
    print("matched", flush=True)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    compare(nn.parallel.DistributedDataParallel)
    compare(shard)
    distributed.barrier()
    os._exit(0)  # gloo's threads may abort an interpreter that is shutting down
