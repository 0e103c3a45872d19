import json

import numpy as np
import pytest
import torch
from metrics.extractor_files import image_set, network, noise, scripted
from scipy.spatial.distance import cdist

from slopecap import SlopecapError, load_images
from slopecap.data import SAMPLE
from slopecap.metrics import (
    Evaluator,
    evaluator,
    frechet_distance,
    kernel_distance,
    memorisation,
    precision_and_recall,
)


@pytest.fixture
def file(tmp_path):
    return scripted(tmp_path / "net.pt")


def test_scores_are_of_the_network_s_features_and_record_their_source(tmp_path, file):
    real, samples = noise(40), noise(35, seed=2) // 2 + 60
    scores = Evaluator(image_set(tmp_path, real), file)(samples.split(6))
    a, b = (network()(images / 255).flatten(1) for images in (samples, real))
    record = json.loads(json.dumps(scores.record()))
    assert record["frechet"] == pytest.approx(frechet_distance(a, b), rel=1e-3)
    assert record["kid"] == pytest.approx(kernel_distance(a, b), rel=1e-3)
    assert (record["precision"], record["recall"]) == precision_and_recall(a, b)
    assert (record["extractor"], record["sample_count"], record["real_count"]) == ("net.pt", 35, 40)
    assert "fid" not in record


def test_scores_ignore_batching_and_leave_the_random_state_alone(tmp_path, file):
    real, samples, state = image_set(tmp_path, noise(20)), noise(37, seed=2), torch.get_rng_state()
    score = Evaluator(real, file)
    assert score([samples]) == score(samples.split(5))
    assert torch.equal(torch.get_rng_state(), state)


def test_real_features_are_cached_by_images_extractor_and_count(tmp_path, file):
    def computes(real, **options):
        calls = []
        scores = Evaluator(real, file, progress=lambda *call: calls.append(call), **options)
        results.append(scores([noise(9, seed=2)]))
        return bool(calls)

    real, results = image_set(tmp_path, noise(20)), []
    assert computes(real) and not computes(real) and results[0] == results[1]
    assert computes(real, real_count=10) and computes(image_set(tmp_path, noise(20, seed=3)))
    scripted(file, network()[:3])
    assert computes(real)


def test_copies_are_found_in_the_whole_set_and_shown_first(tmp_path, file, monkeypatch):
    monkeypatch.setattr(evaluator, "_SAMPLES_AT_ONCE", 16)
    real, samples = noise(60), noise(40, seed=2)
    samples[37], samples[3] = real[59], real[7] // 8 * 8
    scores = Evaluator(image_set(tmp_path, real), file, real_count=10)([samples])
    assert (scores.copied, scores.real_count, scores.searched_count) == (2 / 40, 10, 60)
    assert torch.equal(scores.neighbours[:2, 0], samples[[37, 3]])
    assert torch.equal(scores.neighbours[:2, 1], real[[59, 7]])

    shown = Evaluator(image_set(tmp_path, real), file)([samples]).neighbours
    features = [network()(images / 255).flatten(1).detach() for images in (shown[:, 0], real)]
    assert torch.equal(shown[:, 2], real[cdist(*features).argmin(1)])


def test_nearest_images_match_a_full_table(monkeypatch):
    monkeypatch.setattr(memorisation, "_IMAGES_AT_ONCE", 7)
    samples, real = noise(12, seed=2), noise(30)
    table = cdist(samples.flatten(1), real.flatten(1))
    indices, ratios = memorisation.nearest_images(samples, real)
    np.testing.assert_array_equal(indices, table.argmin(1))
    np.testing.assert_allclose(ratios, table.min(1) / np.sort(table)[:, 9], rtol=1e-4)


def test_unseen_real_images_are_not_copies_and_repeats_hide_none():
    images = load_images(SAMPLE).images
    train, unseen = images[::2], images[1::10]
    assert (memorisation.nearest_images(unseen, train)[1] < memorisation.COPY_RATIO).mean() < 0.01
    assert not memorisation.nearest_images(train[:50], train[:100].repeat(3, 1, 1, 1))[1].any()


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "2 samples, not 0"), ([noise(4) / 255], "uint8"), ([noise(4, 1)], r"\(3, 8, 8\)")],
)
def test_bad_samples_are_named(tmp_path, file, batches, message):
    with pytest.raises(SlopecapError, match=message):
        Evaluator(image_set(tmp_path, noise(5)), file)(batches)
