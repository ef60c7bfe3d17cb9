"""What an accelerator needs of the fast engine, checked on stand-ins that run on the CPU."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from minimal_ccd.engines import fast, generation, shapes
from minimal_ccd.engines.attention import TreeAttention
from minimal_ccd.engines.backend import Backend
from minimal_ccd.engines.outputs import AnswerOutputs
from minimal_ccd.engines.text import perplexities
from minimal_ccd.engines.work import Job
from minimal_ccd.prompt import Prompt
from minimal_ccd.transformer import Transformer
from tests.engines.helpers import STEM, check_engines_agree, check_steps, make_jobs


class OnDevice(torch.Tensor):
    """Counts what would be a copy to or from the host. Whatever is computed from one is one too."""

    copies = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, result = function.__name__, super().__torch_function__(function, types, args, kwargs)
        is_read = name in (
            "cpu",
            "item",
            "tolist",
            "numpy",
            "nonzero",
            "__bool__",
            "__float__",
            "__int__",
        )
        is_list = name == "__getitem__" and isinstance(args[1], list)
        cls.copies += is_read or is_list or torch.Tensor in map(type, tree_leaves(args))
        return result.as_subclass(torch.Tensor) if name == "cpu" else result


@pytest.fixture
def copies(model, monkeypatch):
    monkeypatch.setattr(fast, "_CPU_BLOCK", 512)
    monkeypatch.setattr("minimal_ccd.engines.matmul.with_fast_products", lambda plain: plain)
    transformer = copy.deepcopy(model.transformer)
    for module in transformer.modules():
        for name, weight in module._parameters.items():
            module._parameters[name] = (
                weight if weight is None else weight.data.as_subclass(OnDevice)
            )

    def count(work):
        OnDevice.copies = 0
        work(Backend(replace(model, transformer=transformer)))
        return OnDevice.copies

    return count


def test_a_chunk_costs_as_many_copies_for_many_prompts_as_for_few(copies):
    def scoring(count):
        jobs = [Job((Prompt((*STEM, last), (3,), (4,), ((1,), (2,))),)) for last in range(count)]
        return lambda backend: backend.fetch(AnswerOutputs.of(backend, jobs), lambda _: None)

    assert 0 < copies(scoring(2)) == copies(scoring(60))


def test_sentences_are_ranked_together(copies):
    def ranking(count):
        return lambda backend: perplexities(
            backend, [f"Age is {age}." for age in range(10, 10 + count)]
        )

    assert 0 < copies(ranking(2)) == copies(ranking(20))


def test_padded_passes_have_few_shapes_and_the_same_results(family, loans, monkeypatch):
    monkeypatch.setattr(shapes, "PADDED_DEVICES", ("cpu",))
    seen, forward = set(), Transformer.forward

    def spy(self, tokens, positions, visible, rows, cache, *rest):
        if rest and isinstance(rest[0], TreeAttention):
            seen.update([tokens.numel(), len(rows), cache.positions.numel()])
        return forward(self, tokens, positions, visible, rows, cache, *rest)

    monkeypatch.setattr(Transformer, "forward", spy)
    ids = [(*STEM[: 40 + a], *range(100, 101 + a % 7)) for a in range(23)]
    check_engines_agree(family.transformer, ids, chunk_size=64)
    jobs = dict([*make_jobs(family, loans).items()][:3])
    check_steps(family, jobs, (), generation.write_rows(family.transformer, jobs, (), 4))
    assert len(seen) > 3 and all(size & (size - 1) == 0 for size in seen)


def test_an_accelerators_chunks_follow_its_free_memory(model, monkeypatch):
    there = copy.deepcopy(model.transformer).to("meta")

    def sizes(free):
        monkeypatch.setattr(fast, "free_memory", lambda device: free)
        return fast.chunk_size(there), fast.pool_size(there)

    (small, small_pool), (large, large_pool) = sizes(2**19), sizes(2**21)
    assert 1 < small == large / 4 and small_pool == pytest.approx(large_pool / 4, abs=1)
    assert (sizes(0)[0], sizes(2**40)[0]) == (1, 4096)


def test_attention_never_goes_to_cudnn(model, monkeypatch):
    allowed, fused = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*arguments):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return fused(*arguments)

    monkeypatch.setattr("minimal_ccd.engines.attention.scaled_dot_product_attention", spy)
    list(fast.forward(model.transformer, [STEM]))
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_the_pool_grows_with_the_weights(model, monkeypatch):
    def pool_bytes(weights):
        fake = [torch.empty(weights, dtype=torch.uint8, device="meta")]
        monkeypatch.setattr(model.transformer, "parameters", lambda: fake)
        return fast.pool_size(model.transformer) * fast._cache_bytes(model.transformer)

    sizes = [pool_bytes(weights) for weights in (2**20, 3 * 2**30, 2**36)]
    assert sizes == pytest.approx([2**28, 2**30, 2**31], rel=1e-4)


@pytest.mark.parametrize(
    ("width", "layers", "size"), [(64, 2, 2048), (2048, 24, 512), (8192, 80, 512)]
)
def test_a_cpus_chunks_shrink_as_the_keys_grow(model, monkeypatch, width, layers, size):
    monkeypatch.setattr(fast, "_cache_bytes", lambda _: 2 * layers * width * 4)
    assert fast.chunk_size(model.transformer) == size
