"""`ask`."""

import json
from argparse import Namespace

from minimal_ccd.arguments import MAX_TOKENS, as_answers, make_chooser, make_question
from minimal_ccd.ask import four_way
from minimal_ccd.cli import display, terminal
from minimal_ccd.cli.arguments import read_pairs
from minimal_ccd.errors import InputError, printable
from minimal_ccd.explanation import Generation
from minimal_ccd.language_model import load_model
from minimal_ccd.porting.trace import write_trace


def main(arguments: Namespace) -> int:
    if arguments.answer and arguments.max_tokens is not None:
        raise InputError("--max-tokens is for generating, and --answer decides. Leave one out.")
    max_tokens = MAX_TOKENS if arguments.max_tokens is None else arguments.max_tokens
    choose = make_chooser(max_tokens, 0, 1, None)
    choices = read_pairs("--choice", arguments.choice, "beta-sign=minus")
    answers = as_answers(arguments.answer) if arguments.answer else ()
    question = make_question(arguments.text, arguments.sensitive, answers, choices)
    model = load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    templates = (arguments.bmt, arguments.bpt, arguments.snt)
    method = four_way(model, question, templates, arguments.layers)
    for warning in method.templates.warnings():
        terminal.warn(warning)

    if answers:
        explanation = method.explain()
    else:
        stream = None if arguments.json else _Stream()
        generation = method.write(max_tokens, choose, stream)
        if stream:
            print(printable(generation.text[len(stream.shown) :]))
            if arguments.verbose:
                display.show_steps("α and β for each token", generation.steps, model.tokenizer)
        if not (arguments.json or arguments.trace):
            return 0
        explanation = method.explain_with(generation)
    if arguments.trace:
        write_trace(model.transformer, explanation, arguments.trace)
    if arguments.json:
        print(json.dumps(explanation.to_dict()))
    elif answers and arguments.verbose:
        display.show_prompts(explanation)
        display.show_layers(explanation)
        display.show_decision(explanation, model.tokenizer)
    elif answers:
        terminal.show(explanation.answer)
        terminal.show(
            f"margin = {explanation.margin:+.4f}, α = {explanation.alpha:.5f}, "
            f"β = {explanation.beta:.5f}"
        )
    return 0


class _Stream:
    """Prints the text as it grows."""

    shown = ""

    def __call__(self, generation: Generation) -> None:
        whole = generation.text.rstrip("\ufffd")  # A character may take several tokens.
        print(printable(whole[len(self.shown) :]), end="", flush=True)
        self.shown = whole
