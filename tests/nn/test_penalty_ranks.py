"""A penalty-only step under DistributedDataParallel, on two processes over loopback."""

import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import slopecap as sc

SETTINGS = [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}]


def gradients(wrap, part):
    """Of two steps: DistributedDataParallel complains of a first only during the second."""
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.LeakyReLU(), nn.Flatten(), nn.Linear(16, 1)
    critic, found = wrap(sc.constrain(nn.Sequential(*layers))), []
    for real in torch.randn(2, 6, 2, 4, 4):
        critic.zero_grad()
        sc.gradient_penalty(critic, real[part], kind="r1").backward()
        found += [parameter.grad.clone() for parameter in critic.parameters()]
    return found


def test_two_ranks_get_one_process_s_gradients(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=environment)
        for rank in "01"
    ]
    try:
        assert [process.wait(120) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    expected = [gradients(lambda critic: critic, slice(None))] * len(SETTINGS)
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / rank), expected)


def run_rank(rank, folder):
    store, wait = f"file://{folder}/store", timedelta(seconds=60)
    dist.init_process_group("gloo", store, wait, world_size=2, rank=rank)
    found = [
        gradients(lambda net, s=settings: DistributedDataParallel(net, **s), slice(rank, None, 2))
        for settings in SETTINGS
    ]
    torch.save(found, f"{folder}/{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
