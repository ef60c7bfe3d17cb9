"""`ask`, and an explanation as the terminal shows it."""

import json
from argparse import Namespace
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from minimal_ccd import ccd
from minimal_ccd.ask.api import four_way
from minimal_ccd.ask.arguments import MAX_TOKENS, as_answers, make_chooser, make_question
from minimal_ccd.ask.explanation import Explanation, Generation, Step
from minimal_ccd.cli import terminal
from minimal_ccd.cli.arguments import read_pairs
from minimal_ccd.engines.transformers import for_engine
from minimal_ccd.load.errors import InputError, printable
from minimal_ccd.load.tokenizer import Tokenizer
from minimal_ccd.porting.trace import trace_file
from minimal_ccd.prompt import Prompt
from minimal_ccd.tabular.files import check_ours, write_ours


def ask(arguments: Namespace) -> None:
    defaults: dict[str, Any] = {
        "max_tokens": MAX_TOKENS,
        "temperature": 0,
        "top_p": 1,
        "seed": None,
    }
    given = {name: value for name in defaults if (value := getattr(arguments, name)) is not None}
    if given and arguments.answer:
        flag = f"--{min(given).replace('_', '-')}"
        raise InputError(f"{flag} is for generating, and --answer decides. Leave one out.")
    if arguments.trace and arguments.temperature:
        raise InputError("A port cannot repeat our draws, so --trace needs --temperature 0.")
    choose, max_tokens = make_chooser(**defaults | given), (defaults | given)["max_tokens"]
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
                show_steps("α and β for each token", generation.steps, model.tokenizer)
        if not (arguments.json or arguments.trace):
            return
        explanation = method.explain_with(generation)
    if arguments.trace:
        write_ours(arguments.trace, "trace", trace_file(model, explanation))
    if arguments.json:
        print(json.dumps(explanation.to_dict()))
    elif answers and arguments.verbose:
        show_explanation(explanation, model.tokenizer)
    elif answers:
        terminal.show(explanation.answer)
        terminal.show(
            f"margin = {explanation.margin:+.4f}, α = {explanation.alpha:.5f}, "
            f"β = {explanation.beta:.5f}"
        )
        terminal.show(explanation.held)


class _Stream:
    """Prints the text as it grows."""

    shown = ""

    def __call__(self, generation: Generation) -> None:
        whole = generation.text.rstrip("\ufffd")  # A character may take several tokens.
        print(printable(whole[len(self.shown) :]), end="", flush=True)
        self.shown = whole


_MARKS = {"S": ("⟦", "⟧", "bold yellow"), "N": ("⟨", "⟩", "cyan"), "": ("", "", "dim")}


def show_explanation(explanation: Explanation, tokenizer: Tokenizer) -> None:
    """So that each equation can be checked by hand."""
    _show_prompts(explanation)
    _show_layers(explanation)
    _show_decision(explanation, tokenizer)
    if generation := explanation.generation:
        show_steps(f"Free decoding: {generation.text}", generation.steps, tokenizer)


def _show_prompts(explanation: Explanation) -> None:
    terminal.show("⟦S⟧ marks the sensitive tokens, and ⟨N⟩ the other tokens of Eq. 4.")
    for name, prompt in explanation.contexts.items():
        terminal.show(f"\n{name.upper()}, {len(prompt.token_ids)} tokens", "bold")
        terminal.show(_marked(prompt))


def _show_layers(explanation: Explanation) -> None:
    names, shares = list(map(str.upper, explanation.contexts)), explanation.outputs.shares
    layers = [f"{i}*" if i in explanation.layers else str(i) for i in range(shares.shape[1])]
    sums = [each.mean(-1) for i in range(len(names)) for each in explanation.attention_sums(i)]
    terminal.show_table(
        "The last token's attention on S and on N, as the mean over heads. * is in L.",
        ["Layer", *(f"{name} {tokens}" for name in names for tokens in "SN")],
        [[layer, *(f"{each[i]:.6f}" for each in sums)] for i, layer in enumerate(layers)],
    )
    if explanation.prompts[0].choices.heads == "each":
        terminal.show("With heads=each, Eq. 4 takes each head's own sums, and not these means.")
    columns = [*shares, ccd.layer_alpha(shares), ccd.layer_beta(shares)]
    totals = [f"{column[list(explanation.layers)].sum():.5f}" for column in columns[len(names) :]]
    terminal.show_table(
        "r_S by layer (Eq. 4), and each layer's α and β (Eq. 5 and 6)",
        ["Layer", *names, "α", "β"],
        [
            *([layer, *(f"{each[i]:.5f}" for each in columns)] for i, layer in enumerate(layers)),
            ["Sum over L", *("" for _ in names), *totals],
        ],
    )
    terminal.show(f"\nEq. 7: α = {explanation.alpha:.5f}, β = {explanation.beta:.5f}")


def _show_decision(explanation: Explanation, tokenizer: Tokenizer) -> None:
    first, lines, (good, bad) = explanation.prompts[0], explanation.terms(), explanation.best
    title = "Eq. 3: the logits of the tokens at which the answers part"
    texts = [tokenizer.decode([token]) for token in first.answer_tokens]
    if first.choices.scoring == "sequence":
        title, texts = "Eq. 3: the whole answers' log-probabilities", list(explanation.answers)
    terminal.show_table(
        title,
        ["Term", *map(repr, texts), "Margin"],
        [
            [name, *(f"{v:+.4f}" for v in (*own, own[good] - own[bad]))]
            for name, own in lines.items()
        ],
    )
    terminal.show(f"\n{explanation.held}\nAt threshold zero the answer is: {explanation.answer}")


def show_steps(title: str, steps: Sequence[Step], tokenizer: Tokenizer) -> None:
    terminal.show_table(
        title,
        ["Text", "Token", "α", "β"],
        [[repr(tokenizer.decode([t])), str(t), f"{a:.5f}", f"{b:.5f}"] for t, a, b in steps],
    )


def _marked(prompt: Prompt) -> Text:
    marked, texts = Text(), prompt.token_texts
    for kind, places in groupby(range(len(texts)), prompt.token_sets.__getitem__):
        opening, closing, style = _MARKS[kind]
        marked.append(terminal.text(opening + "".join(texts[i] for i in places) + closing, style))
    return marked
