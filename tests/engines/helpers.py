from functools import partial

import pytest
from torch.testing import assert_close

from minimal_ccd import ccd, decode
from minimal_ccd.engines import fast, matmul
from minimal_ccd.engines.generation import Written
from minimal_ccd.engines.work import Job, fused_after
from minimal_ccd.prompt import four_contexts
from minimal_ccd.tabular.task.rows import question

STEM = tuple(range(10, 80))  # Longer than the golden models' windows.


def check_engines_agree(transformer, sequences, chunk_size=None):
    chunks = fast.forward(matmul.with_fast_products(transformer), sequences, chunk_size)
    ours = {ids: last for chunk in chunks for ids, last in chunk.items()}
    assert ours.keys() == set(sequences)
    for ids, logits, row in zip(
        sequences, *decode.PaddedBatch(transformer, sequences)(()), strict=True
    ):
        assert_close(transformer.logits(ours[ids].hidden), logits, atol=1e-4, rtol=0)
        assert_close(ours[ids].attention, row, atol=1e-5, rtol=0)


def make_jobs(model, task):
    fusion, jobs = partial(ccd.fair_ccd, layers=range(model.layer_count)), []
    for values in (("30", "Sales", "Male"), ("30", "Tech", "Female"), ("7", "Spy", "Male")):
        questions = four_contexts(question(task, values)._replace(answers=()), task.templates)
        prompts = tuple(map(model.encode, questions))
        jobs += [Job(prompts, fusion=fusion), Job(prompts[:1])]
    return dict(enumerate(jobs))


def alone(model, job, stops):
    steps = decode.write_tokens(fused_after(job, model.start(job.token_ids)), stops, 4)
    return [Written.of(*step) for step in steps]


def check_steps(model, jobs, stops, groups):
    together = {key: steps for group in groups for key, steps in group.items()}
    for key, job in jobs.items():
        expected = alone(model, job, stops)
        assert together[key] == [pytest.approx(each, abs=1e-4, nan_ok=True) for each in expected]
