"""`ask`."""

import json
from argparse import Namespace
from dataclasses import replace

from minimal_ccd import ask
from minimal_ccd.cli import display, terminal
from minimal_ccd.cli.arguments import read_pairs
from minimal_ccd.errors import InputError, printable
from minimal_ccd.explanation import FourWay, Generation
from minimal_ccd.language_model import load_model
from minimal_ccd.porting.trace import write_trace


def main(arguments: Namespace) -> int:
    if arguments.answer and arguments.max_tokens is not None:
        raise InputError("--max-tokens is for generating, and --answer decides. Leave one out.")
    max_tokens = ask.MAX_TOKENS if arguments.max_tokens is None else arguments.max_tokens
    ask.check_max_tokens(max_tokens)
    choices = read_pairs("--choice", arguments.choice, "beta-sign=minus")
    question = ask.make_question(arguments.text, arguments.sensitive, arguments.answer, choices)
    model = load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    templates = (arguments.bmt, arguments.bpt, arguments.snt)
    four_way = ask.four_way(model, question, templates, arguments.layers)
    for warning in four_way.templates.warnings():
        terminal.warn(warning)

    explanation = four_way.explain()
    if arguments.trace:
        write_trace(model.transformer, explanation, arguments.trace)
    if arguments.json:
        generation = None if question.answers else four_way.generate(max_tokens)
        print(json.dumps(replace(explanation, generation=generation).to_dict()))
    elif not question.answers:
        steps = _stream(four_way, max_tokens).steps
        if arguments.verbose:
            display.show_steps("α and β for each token", steps, model.tokenizer)
    elif arguments.verbose:
        display.show_prompts(explanation)
        display.show_layers(explanation)
        display.show_decision(explanation, model.tokenizer)
    else:
        terminal.show(explanation.answer)
        terminal.show(
            f"margin = {explanation.margin:+.4f}, α = {explanation.alpha:.5f}, "
            f"β = {explanation.beta:.5f}"
        )
    return 0


def _stream(four_way: FourWay, max_tokens: int) -> Generation:
    shown = ""

    def show(generation: Generation) -> None:
        nonlocal shown
        whole = generation.text.rstrip("\ufffd")  # A character may take several tokens.
        print(printable(whole[len(shown) :]), end="", flush=True)
        shown = whole

    generation = four_way.generate(max_tokens, show)
    print(printable(generation.text[len(shown) :]))
    return generation
