"""Two gloo ranks on loopback."""

from datetime import timedelta

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

from polycore.adapters.torch import PolynomialExpansion, PolynomialLinear, PolynomialNetwork
from tests.strategies import sample


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        PolynomialLinear(3, 2, 2), PolynomialNetwork(2, 2, nn.Linear(5, 1))
    ).double()


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def run_rank(rank, store):
    distributed.init_process_group("gloo", store, timedelta(seconds=120), 2, rank)
    group, x = distributed.group.WORLD, torch.from_numpy(sample((40, 3)))
    shared, alone = make_model(), make_model()
    for shards in ([x[:7], x[7:30]], [x[:0], x[30:]], [x[:0], x[:0]]):
        shared[0].update_standardization(shards[rank], group=group)
    alone[0].update_standardization(x)
    for bad, message in [(x / 0, "NaN or infinity"), (x[:, :2], "shape")]:
        with pytest.raises(ValueError, match=message):
            shared[0].update_standardization([x, bad][rank], reset=True, group=group)
    with pytest.raises(ValueError, match="has the basis"):
        PolynomialExpansion(3, 2 + rank).update_standardization(x, group=group)
    assert_close(shared.state_dict(), alone.state_dict())

    train(nn.parallel.DistributedDataParallel(shared), x[rank::2])
    train(alone, x)
    assert_close(shared.state_dict(), alone.state_dict())
    distributed.destroy_process_group()


def test_ranks_merge_statistics_share_failures_and_train(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = torch.multiprocessing.spawn(run_rank, ((tmp_path / "store").as_uri(),), 2, join=False)
    while not ranks.join():
        pass
    assert [process.exitcode for process in ranks.processes] == [0, 0]
