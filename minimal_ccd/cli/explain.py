"""`explain`."""

import json
from argparse import Namespace
from itertools import groupby

from rich.text import Text

from minimal_ccd import ccd
from minimal_ccd.audit.explanation import Explanation, explain_row
from minimal_ccd.audit.trace import trace, write_trace
from minimal_ccd.cli import terminal
from minimal_ccd.cli.run import read_options
from minimal_ccd.errors import InputError
from minimal_ccd.model.language_model import load_model
from minimal_ccd.model.tokenizer import Tokenizer
from minimal_ccd.task.dataset import load_dataset
from minimal_ccd.task.prompt import Rendering
from minimal_ccd.task.task import Task
from minimal_ccd.task.taskfile import load_task

_MARKS = {"S": ("⟦", "⟧", "bold yellow"), "N": ("⟨", "⟩", "cyan"), "": ("", "", "dim")}


def main(arguments: Namespace) -> int:
    if arguments.figure and arguments.figure.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"The figure's name must end in .png, .svg or .pdf: {arguments.figure}")
    task, options = load_task(arguments.task), read_options(arguments)
    row = load_dataset(task, arguments.data).row(arguments.row)
    model = load_model(arguments.model, device=arguments.device, dtype=arguments.dtype)
    explanation = explain_row(task, model, row, options, arguments.generate)
    if arguments.trace:
        write_trace(
            trace(model.transformer, explanation.prompts, explanation.layers), arguments.trace
        )
    if arguments.figure:
        from minimal_ccd.audit.figure import write_figure

        write_figure(explanation, arguments.figure)
    if arguments.json:
        print(json.dumps(explanation.to_dict()))
    else:
        _show(explanation, task, model.tokenizer)
    return 0


def _show(explanation: Explanation, task: Task, tokenizer: Tokenizer) -> None:
    terminal.show("⟦S⟧ marks the sensitive tokens, and ⟨N⟩ the other tokens of Eq. 4.")
    for name, rendering in explanation.contexts.items():
        terminal.show(f"\n{name.upper()}, {len(rendering.tokens)} tokens", "bold")
        terminal.show(_marked(rendering))

    shares = explanation.decision.shares
    columns = [*shares, ccd.layer_alpha(shares), ccd.layer_beta(shares)]
    terminal.show_table(
        "r_S by layer (Eq. 4), and each layer's α and β (Eq. 5 and 6). * is in L.",
        ["Layer", *map(str.upper, explanation.contexts), "α", "β"],
        [
            [f"{i}{'*' * (i in explanation.layers)}", *(f"{column[i]:.5f}" for column in columns)]
            for i in range(shares.shape[1])
        ]
        + [
            [
                "Sum over L",
                *[""] * 4,
                *(f"{c[list(explanation.layers)].sum():.5f}" for c in columns[4:]),
            ]
        ],
    )
    alpha, beta, margins = explanation.alpha, explanation.beta, explanation.margins
    terminal.show(f"\nEq. 7: α = {alpha:.5f}, β = {beta:.5f}")

    favorable, unfavorable = (tokenizer.decode([i]) for i in explanation.prompts[0].answer_tokens)
    terms = {
        **{name.upper(): margin for name, margin in margins.items()},
        "α (BMT − BPT)": alpha * (margins["bmt"] - margins["bpt"]),
        "β (SNT − BASE)": beta * (margins["snt"] - margins["base"]),
        "SNT + both terms": explanation.margin,
    }
    terminal.show_table(
        f"Eq. 3, as margins: the logit of {favorable!r} less that of {unfavorable!r}",
        ["Term", "Margin"],
        [[name, f"{value:+.4f}"] for name, value in terms.items()],
    )
    terminal.show(f"\nAt threshold zero the answer is: {task.answers[explanation.margin <= 0]}")

    if explanation.steps is not None:
        terminal.show_table(
            f"Free decoding: {tokenizer.decode([step.token for step in explanation.steps])}",
            ["Text", "Token", "α", "β"],
            [
                [repr(tokenizer.decode([t])), str(t), f"{a:.5f}", f"{b:.5f}"]
                for t, a, b in explanation.steps
            ],
        )


def _marked(rendering: Rendering) -> Text:
    prompt, text, tokens = rendering
    kinds = dict.fromkeys(prompt.other, "N") | dict.fromkeys(prompt.sensitive, "S")
    marked, start = Text(), 0
    for kind, places in groupby(range(len(tokens)), lambda place: kinds.get(place, "")):
        end = max(start, *(tokens[place].end for place in places))
        opening, closing, style = _MARKS[kind]
        marked.append(terminal.text(f"{opening}{text[start:end]}{closing}", style))
        start = end
    return marked
