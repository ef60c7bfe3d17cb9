import pytest
from torch.testing import assert_close

from minimal_ccd import Prompt, decode
from minimal_ccd.engines import fast, matmul
from minimal_ccd.engines.jobs import Job
from minimal_ccd.prompt import four_contexts
from minimal_ccd.tabular.task.rows import question

STEM = tuple(range(10, 80))  # Longer than the golden models' windows.


def check_engines_agree(transformer, sequences, chunk_size=None):
    copy = matmul.fast_copy(transformer)
    chunks = fast.forward(copy, sequences, chunk_size)
    ours = {ids: last for chunk in chunks for ids, last in chunk.items()}
    assert ours.keys() == set(sequences)
    plain = decode.PaddedBatch(transformer)(list(map(Prompt, sequences)), ())
    for ids, logits, row in zip(sequences, plain.logits, plain.attention, strict=True):
        assert_close(fast.logits(copy, [ours[ids].hidden])[0], logits, atol=1e-4, rtol=0)
        assert_close(ours[ids].attention, row, atol=1e-5, rtol=0)


def make_jobs(model, task):
    jobs = []
    for values in (("30", "Sales", "Male"), ("30", "Tech", "Female"), ("7", "Spy", "Male")):
        questions = four_contexts(question(task, values)._replace(answers=()), task.templates)
        prompts = tuple(map(model.encode, questions))
        jobs += [Job(prompts, method=None), Job(prompts[:1])]
    return dict(enumerate(jobs))


def alone(model, job, stops):
    return list(job.write(model.engine(), stops, 4))


def check_steps(model, jobs, stops, groups):
    together = {key: steps for group in groups for key, steps in group.items()}
    for key, job in jobs.items():
        expected = alone(model, job, stops)
        assert together[key] == [pytest.approx(each, abs=1e-4, nan_ok=True) for each in expected]
