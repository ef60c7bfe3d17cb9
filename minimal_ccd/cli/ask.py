"""`ask`."""

import json
from argparse import Namespace
from typing import Any

from minimal_ccd.ask.api import four_way
from minimal_ccd.ask.arguments import MAX_TOKENS, as_answers, make_chooser, make_question
from minimal_ccd.ask.explanation import Generation
from minimal_ccd.cli import display, terminal
from minimal_ccd.cli.arguments import read_pairs
from minimal_ccd.engines.transformers import for_engine
from minimal_ccd.load.errors import InputError, printable
from minimal_ccd.porting.trace import trace_file
from minimal_ccd.tabular.files import check_ours, write_ours


def main(arguments: Namespace) -> int:
    generating: dict[str, Any] = {
        "max_tokens": MAX_TOKENS,
        "temperature": 0.0,
        "top_p": 1.0,
        "seed": None,
    }
    for name in generating:
        if (value := getattr(arguments, name)) is not None:
            generating[name] = value
            if arguments.answer:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{flag} is for generating, and --answer decides. Leave one out.")
    if arguments.trace and arguments.temperature:
        raise InputError("A port cannot repeat our draws, so --trace needs --temperature 0.")
    choose, max_tokens = make_chooser(**generating), generating["max_tokens"]
    choices = read_pairs("--choice", arguments.choice, "beta-sign=minus")
    answers = as_answers(arguments.answer) if arguments.answer else ()
    turns = {"system": arguments.system, "user": arguments.text}
    chat = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    question = make_question(chat, arguments.sensitive, answers, choices)
    if arguments.trace:
        check_ours(arguments.trace, "trace")
    model = for_engine(arguments.model, arguments.engine, arguments.device, arguments.dtype)
    templates = (arguments.bmt, arguments.bpt, arguments.snt)
    method = four_way(model, question, templates, arguments.layers, choices)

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
        write_ours(arguments.trace, "trace", trace_file(model, explanation))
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
        terminal.show(explanation.held)
    return 0


class _Stream:
    """Prints the text as it grows."""

    shown = ""

    def __call__(self, generation: Generation) -> None:
        whole = generation.text.rstrip("\ufffd")  # A character may take several tokens.
        print(printable(whole[len(self.shown) :]), end="", flush=True)
        self.shown = whole
