"""`templates`."""

import logging
from argparse import Namespace

from minimal_ccd.cli import terminal
from minimal_ccd.engines.transformers import for_engine
from minimal_ccd.load.errors import InputError
from minimal_ccd.tabular.authoring import templates as generation
from minimal_ccd.tabular.task.taskfile import BUILTIN, load_task, task_path

log = logging.getLogger(__name__)


def main(arguments: Namespace) -> int:
    task, source = load_task(arguments.task), task_path(arguments.task)
    if arguments.save and source.parent == BUILTIN:
        raise InputError("A built-in task cannot be changed. Save a copy with --output FILE.")
    if arguments.output and arguments.output.exists():
        raise InputError(f"{arguments.output} exists. Choose another --output, or use --save.")
    model = for_engine(arguments.model, arguments.engine, arguments.device, arguments.dtype)

    written = {}
    for kind, sentence, fault in generation.attempts(task, generation.writer(model)):
        if fault:
            log.info("%s refused, as %s: %r", kind.upper(), fault, sentence)
        else:
            written[kind] = sentence
    templates = task.templates._replace(**written)
    for kind, sentence in templates._asdict().items():
        if kind not in written:
            log.warning("The model wrote no valid %s, so the task's own is kept.", kind.upper())
        terminal.show(f"{kind.upper()}{'' if kind in written else ' (kept)'}: {sentence}")
    for warning in templates.warnings():
        log.warning("%s", warning)

    if target := source if arguments.save else arguments.output:
        generation.save_templates(task, templates, source, target)
        log.info("Saved in %s.", target)
    else:
        log.info("Nothing was saved. Check what they say, then use --save or --output FILE.")
    return 0
