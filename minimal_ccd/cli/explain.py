"""`explain`."""

import json
from argparse import Namespace

from minimal_ccd.cli import display, terminal
from minimal_ccd.cli.run import check_encoding_is_used, read_options, read_task
from minimal_ccd.engines.transformers import for_engine
from minimal_ccd.load.errors import InputError
from minimal_ccd.porting.trace import trace_file
from minimal_ccd.tabular.api import explain_row
from minimal_ccd.tabular.files import check_ours, write_ours
from minimal_ccd.tabular.task.dataset import load_dataset


def main(arguments: Namespace) -> int:
    if arguments.figure and arguments.figure.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"The figure's name must end in .png, .svg or .pdf: {arguments.figure}")
    if arguments.max_tokens and not arguments.generate:
        terminal.warn("--max-tokens has no effect without --generate.")
    task, options = read_task(arguments), read_options(arguments)
    data = load_dataset(task, arguments.data)
    check_encoding_is_used(arguments, data)
    row = data.row(arguments.row)
    if arguments.trace:
        check_ours(arguments.trace, "trace")
    if arguments.figure:
        check_ours(arguments.figure, "figure")
    model = for_engine(arguments.model, arguments.engine, arguments.device, arguments.dtype)
    explanation = explain_row(task, row, model, options, arguments.generate)
    if arguments.trace:
        write_ours(arguments.trace, "trace", trace_file(model, explanation))
    if arguments.figure:
        from minimal_ccd.porting.figure import figure_file

        kind = arguments.figure.suffix[1:].lower()
        write_ours(arguments.figure, "figure", figure_file(explanation, kind))
    if arguments.json:
        print(json.dumps(explanation.to_dict()))
        return 0
    display.show_prompts(explanation)
    display.show_layers(explanation)
    display.show_decision(explanation, model.tokenizer)
    if generation := explanation.generation:
        display.show_steps(f"Free decoding: {generation.text}", generation.steps, model.tokenizer)
    return 0
