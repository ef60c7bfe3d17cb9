"""Sees that no option is ignored in silence: it is used, refused, or named in a warning."""

from collections.abc import Collection, Iterator
from dataclasses import fields, replace

from minimal_ccd.errors import InputError
from minimal_ccd.tabular.evaluation.fitting import Methods
from minimal_ccd.tabular.evaluation.saved_fit import Fit
from minimal_ccd.tabular.evaluation.split import FittingRows
from minimal_ccd.tabular.options import Options, flag

_ONLY_FOR_FITTING = ("train", "calibration_rows", "selection_threshold", "layers")
_ATTENTION_CHOICES = ("beta-sign", "heads", "sensitive", "other")


def changed_options(options: Options) -> set[str]:
    default = Options()
    return {f.name for f in fields(options) if getattr(options, f.name) != getattr(default, f.name)}


def adopt_fit(options: Options, saved: Fit, given: Collection[str]) -> Options:
    """The options with a saved fit's own settings. Refuses a given one that says otherwise."""
    for name in _ONLY_FOR_FITTING:
        if name in given:
            raise InputError(
                f"{flag(name)} only affects fitting, and a saved fit is already made. Leave it "
                "out, or fit again without --fit."
            )
    if options.decode == "free" and saved.threshold != "zero":
        raise InputError("The saved fit cuts a margin, and --decode free has none.")
    adopted = replace(
        options,
        threshold=saved.threshold,
        target=saved.target,
        sizes=saved.sizes,
        choices=saved.choices,
    )
    pairs = [
        *(
            (flag(n), getattr(options, n), getattr(saved, n))
            for n in ("threshold", "target")
            if n in given
        ),
        *((f"--size {name}", value, adopted.size(name)) for name, value in options.sizes.items()),
        *((f"--choice {k}", value, saved.choices.get(k)) for k, value in options.choices.items()),
    ]
    for name, asked, fitted in pairs:
        if asked != fitted:
            raise InputError(
                f"The saved fit was made with {name} {fitted}, not {asked}. Leave that option out, "
                "or fit again without --fit."
            )
    return adopted


def unused_options(
    options: Options,
    given: Collection[str],
    methods: Methods,
    parts: Collection[str],
    rows: FittingRows,
) -> Iterator[str]:
    """Such an option cannot change a result, so a script that passes it keeps working."""
    each = methods.values()
    reads_attention = any(method.reads_attention for method in each)
    needs = {
        "calibration_rows": (rows.calibration, "no threshold or strength is fitted"),
        "selection_threshold": (any(m.pool for m in each), "no method selects demonstrations"),
        "layers": (reads_attention, "no method reads attention"),
        "max_tokens": (options.decode == "free", "--decode is not free"),
    }
    for name, (is_used, reason) in needs.items():
        if name in given and not is_used:
            yield f"{flag(name)} has no effect, because {reason}."

    used = {name for method in each for name in method.sizes}
    by_part = {"study.sets": "templates", "study.variants": "stability"}
    if names := [n for n in options.sizes if n not in used and by_part.get(n) not in parts]:
        yield f"--size {', '.join(names)} has no effect, because no method or part here uses it."
    if not reads_attention and (keys := [k for k in options.choices if k in _ATTENTION_CHOICES]):
        yield f"--choice {', '.join(keys)} has no effect, because no method reads attention."
    if "placement" in options.choices and not any(method.has_context for method in each):
        yield "--choice placement has no effect, because no method has a context to place."
