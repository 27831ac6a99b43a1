import torch

from frcnn.stages.matching import Match
from frcnn.stages.sampling import random_keys, sample_by_object, sample_randomly


def test_every_candidate_and_every_pair_is_equally_likely():
    draws = 20000
    positive = (torch.arange(60) < 20).expand(draws, -1)
    keys = random_keys(torch.arange(draws), torch.arange(60))
    got = sample_randomly(
        Match(None, positive, ~positive, None, None), keys, count=20, positive_fraction=0.25
    )
    chosen = torch.zeros(draws, 60).scatter(1, got.indices, 1.0)
    assert (chosen[:, :20].mean(0) - 5 / 20).abs().max() < 0.015
    assert (chosen[:, 20:].mean(0) - 15 / 40).abs().max() < 0.015
    together = (chosen[:, :20].T @ chosen[:, :20] / draws)[~torch.eye(20, dtype=torch.bool)]
    assert (together - 5 / 20 * 4 / 19).abs().max() < 0.015


def test_keys_never_tie_and_depend_on_the_images_own_seed_alone():
    counters = torch.arange(300_000).expand(3, -1)
    keys = random_keys(torch.tensor([7, 8, 7]), counters)
    assert len(keys[0].unique()) == 300_000
    assert torch.equal(keys[0], keys[2])
    assert not torch.equal(keys[0].argsort()[:10], keys[1].argsort()[:10])


def test_sampling_by_object_gives_each_its_turn_and_is_random_within_it():
    draws, owners = 4000, torch.tensor([0] * 30 + [1] * 2 + [2] + [3] * 7 + [0] * 20)
    positive = (torch.arange(60) < 40).expand(draws, -1)
    keys = random_keys(torch.arange(draws), torch.arange(60))
    got = sample_by_object(Match(owners.expand(draws, -1), positive, ~positive, None, None), keys, 22, 0.5)
    assert got.valid.all() and got.positive.sum(1).unique().tolist() == [11]
    assert {tuple(owners[row].bincount().tolist()) for row in got.indices[:, :11]} == {(4, 2, 1, 4)}
    chosen = torch.zeros(draws, 60).scatter(1, got.indices, 1.0).mean(0)
    expected = torch.tensor([4 / 30] * 30 + [1] * 3 + [4 / 7] * 7 + [11 / 20] * 20)
    assert (chosen - expected).abs().max() < 0.03
