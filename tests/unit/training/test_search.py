import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.errors import EdgeError
from edge_training import loop
from edge_training.export_sources import load_run_source
from edge_training.recipe import find_recipe
from edge_training.research.search import acquisition, runner
from edge_training.research.search.architecture import Architecture
from edge_training.research.search.history import SearchSettings
from edge_training.research.search.kernel import BourgainEmbedding, compute_edit_distance
from edge_training.research.search.network import MorphableNetwork, morph_network

SEEDS = st.integers(0, 10_000)


def grow_architecture(rng, length):
    architecture = Architecture.create_seed(4)
    for _ in range(length):
        architecture = architecture.apply_morph(architecture.sample_morph(rng))
    return architecture


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 10))
def test_any_chain_of_morphs_preserves_the_function(seed, length):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    network = MorphableNetwork(Architecture.create_seed(4), 3)
    (fitting, unseen) = torch.randint(255, (2, 4, 18, 18, 3))
    for _ in range(length):
        with torch.no_grad():  # as training would, between morphs
            for parameter in network.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
            network.train()(fitting)
            before = network.head(network.eval()(unseen)["features"].flatten(1))
            network = morph_network(network, network.architecture.sample_morph(rng), fitting)
            after = network.head(network(unseen)["features"].flatten(1))
        torch.testing.assert_close(after, before, rtol=1e-3, atol=1e-4)


def test_new_channels_of_a_wider_layer_can_learn():
    images = torch.randint(255, (4, 16, 16, 3))
    child = morph_network(
        MorphableNetwork(Architecture.create_seed(4), 3), acquisition.Morphism("wider", 0), images
    )
    child(images)["features"].sum().backward()
    assert child.blocks[1].convolution.weight.grad[:, 4:].abs().max() > 0


@settings(max_examples=20)
@given(SEEDS)
def test_kernel_is_valid_on_unseen_architectures(seed):
    rng = np.random.default_rng(seed)
    population = [grow_architecture(rng, rng.integers(8)) for _ in range(16)]
    matrix = acquisition.KERNEL(BourgainEmbedding(population[:6])(population))
    assert np.linalg.eigvalsh(matrix).min() > -1e-9
    assert np.allclose(matrix.diagonal(), 1)
    one, other = population[:2]
    assert compute_edit_distance(one, other) == pytest.approx(compute_edit_distance(other, one))


def test_each_morph_is_a_small_edit():
    seed = Architecture.create_seed()
    distances = {
        morph.kind: compute_edit_distance(seed, seed.apply_morph(morph))
        for morph in seed.list_morphs()
    }
    assert distances == {"deeper": 1, "wider": 0.5, "add": 1, "concat": 1}


def test_search_improves_the_score_within_its_constraints():
    rng = np.random.default_rng(0)
    evaluated = [Architecture.create_seed(4)]

    def score_architecture(architecture):
        return 0.5 + 0.03 * len(architecture.layers) - 0.03 * len(architecture.skips)

    for _ in range(8):
        child = acquisition.propose_candidate(
            evaluated,
            np.array([*map(score_architecture, evaluated)]),
            lambda proposal: (
                proposal.architecture not in evaluated and proposal.architecture.dense <= 128
            ),
            rng,
        )
        evaluated.append(child.architecture)
    assert max(map(score_architecture, evaluated)) > score_architecture(evaluated[0]) + 0.1
    assert max(candidate.dense for candidate in evaluated) <= 128


def test_failed_trials_are_skipped_and_an_interrupted_search_resumes(
    drawn_sets, tmp_path, monkeypatch
):
    recipe = find_recipe("search-paper").copy_with_overrides(
        steps=6, checks=2, batch=8, sides=[64], width=0.1, grey=True
    )
    search_settings = SearchSettings(
        recipe=recipe,
        data=drawn_sets / "classes",
        strategy="bayes",
        max_latency_ms=500,
        with_default=False,
    )
    errors = [None, loop.DivergenceError(), MemoryError(), KeyboardInterrupt(), None]
    train = loop.train
    latencies = [1000]
    measure = runner.measure_latency_ms

    def train_or_fail(*arguments, **options):
        if errors and (error := errors.pop(0)):
            raise error
        return train(*arguments, **options)

    monkeypatch.setattr(loop, "train", train_or_fail)
    monkeypatch.setattr(
        runner,
        "measure_latency_ms",
        lambda *arguments: (
            measure(*arguments) if len(errors) == 5 else latencies.pop() if latencies else 1.0
        ),
    )
    monkeypatch.setattr(
        runner.ArchitectureSearch, "_get_remaining_s", lambda self: 600.0 * bool(errors)
    )
    with pytest.raises(KeyboardInterrupt):
        runner.ArchitectureSearch(search_settings, tmp_path, 10, lambda *_: None).run()
    runner.ArchitectureSearch(search_settings, tmp_path, 10, lambda *_: None).run()
    trials = json.loads((tmp_path / "search.json").read_text())["trials"]
    assert [trial["status"] for trial in trials] == [
        "ok",
        "too_slow",
        "diverged",
        "out_of_memory",
        "interrupted",
        "ok",
        "ok",
    ]
    assert trials[-1]["role"] == "final"
    assert trials[-1]["test_accuracy_pct"] is not None
    assert (tmp_path / "search.png").exists()
    assert load_run_source(tmp_path).manifest.classes == ["healthy", "spotted"]
    with pytest.raises(EdgeError, match="other settings"):
        runner.ArchitectureSearch(
            search_settings.model_copy(update={"strategy": "random"}), tmp_path, 10, print
        )
