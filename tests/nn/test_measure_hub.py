"""Hugging Face architectures, tiny and with random weights."""

import math

import pytest
import torch

import slopecap as sc

transformers = pytest.importorskip("transformers")


def test_a_resnet_gets_a_finite_bound():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    report = sc.measure(model, {"pixel_values": torch.randn(2, 3, 32, 32)}, effort=0)
    first, second = (model.double().eval()(x).logits.detach() for x in report.witness)
    assert (first - second).norm() / torch.dist(*report.witness) == pytest.approx(report.lower)
    assert 0 < report.lower < report.upper < math.inf


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_text_model_is_measured_from_its_embeddings_and_blames_attention(attention):
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=8, n_layers=1, n_heads=2, hidden_dim=16, attn_implementation=attention
    )
    model, mask = transformers.DistilBertModel(config), torch.tensor([[1, 1, 1, 0]] * 2)
    example = {"attention_mask": mask, "input_ids": torch.randint(30, (2, 4))}
    report = sc.measure(model, transformers.BatchEncoding(example), effort=0)
    assert report.upper == math.inf
    assert {blocker.module for blocker in report.blockers} == {"transformer.layer.0.attention"}
    assert "attention" in report.blockers[0].reason
    model.double().eval()
    first, second = (model(inputs_embeds=x, attention_mask=mask[:1])[0] for x in report.witness)
    slope = (first - second).detach().norm() / torch.dist(*report.witness)
    assert slope == pytest.approx(report.lower) and report.lower > 0
