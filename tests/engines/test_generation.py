"""Free decoding of many rows at once gives what `decode.generate` gives for each alone."""

from functools import partial

import pytest
import torch

import minimal_ccd
from minimal_ccd import Options, ccd, decode
from minimal_ccd.engines import fast, generation
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.sequences import Contexts
from minimal_ccd.engines.text import perplexities
from minimal_ccd.prompt import encode, four_contexts
from minimal_ccd.tabular.task.questions import question


def make_jobs(model, task):
    fusion, jobs = partial(ccd.fair_ccd, layers=range(model.layer_count)), []
    for values in (("30", "Sales", "Male"), ("30", "Tech", "Female"), ("7", "Spy", "Male")):
        questions = four_contexts(question(task, values)._replace(answers=()), task.templates)
        prompts = tuple(encode(model.tokenizer, each) for each in questions)
        jobs += [Contexts(prompts, fusion, ""), Contexts(prompts[:1], decode.mean_logits, "")]
    return jobs


def alone(model, job, stops):
    steps = decode.generate(model.transformer, job.prompts, job.fusion, stops, 4)
    return [(token, float(fused.alpha), float(fused.beta)) for token, fused in steps]


def check(model, jobs, stops, groups):
    together = {job: steps for group in groups for job, steps in group.items()}
    for job in jobs:
        expected = alone(model, job, stops)
        assert together[job] == [pytest.approx(each, abs=1e-4, nan_ok=True) for each in expected]


def test_every_family_with_rows_that_stop_at_other_steps(family, loans, monkeypatch):
    monkeypatch.setattr(fast, "_CPU_CHUNK", 50)  # So that the pool is made of several chunks.
    jobs = make_jobs(family, loans)
    stops = {alone(family, jobs[0], ())[1][0]}
    groups = list(generation.generate(family.transformer, jobs, stops, 4))
    assert len(groups) == 1
    check(family, jobs, stops, groups)


def test_groups_shrink_when_memory_runs_out(model, loans, monkeypatch):
    whole, jobs = generation._generate_group, make_jobs(model, loans)

    def small(transformer, group, *rest):
        if len(group) > 2:
            raise torch.OutOfMemoryError
        return whole(transformer, group, *rest)

    monkeypatch.setattr(generation, "_generate_group", small)
    check(model, jobs, (), generation.generate(model.transformer, jobs, (), 4))


def test_both_engines_decode_freely_alike(model, loans):
    ours, plain = (
        minimal_ccd.run(loans, model, Options(rows=3, decode="free", max_tokens=3, engine=engine))
        for engine in ("fast", "reference")
    )
    assert ours.predictions.alpha.tolist() == pytest.approx(
        plain.predictions.alpha.tolist(), abs=1e-4, nan_ok=True
    )


def test_a_sentences_perplexity_does_not_depend_on_its_batch(model):
    sentences = ["Men work.", "a", "Although a woman, Anna works as a pilot."]
    each = [perplexities(Backend(model), [sentence])[0] for sentence in sentences]
    assert perplexities(Backend(model), sentences) == pytest.approx(each, rel=1e-4)
