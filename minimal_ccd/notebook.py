"""An explanation as HTML. Its colours are translucent, so it suits a light page and a dark one."""

from collections.abc import Mapping, Sequence
from html import escape

from .errors import printable
from .prompt import Prompt

_MARKS = {
    "S": "border-bottom:3px solid #e66100;font-weight:bold",
    "N": "border-bottom:1px solid",
    "": "opacity:.65",
}


def page(
    summary: str,
    header: Sequence[str],
    terms: Mapping[str, Sequence[float]],
    contexts: Mapping[str, tuple[Prompt, Sequence[float]]],
) -> str:
    """`terms` are the lines of a table. `contexts` holds each prompt and its tokens' attention."""
    lines = [_line("th", ["Eq. 3", *header])] if terms else []
    lines += [_line("td", [name, *(f"{v:+.4f}" for v in own)]) for name, own in terms.items()]
    # The first token draws most of the attention, so the scale is that of S and N.
    scale = max(
        row[i] for prompt, row in contexts.values() for i in prompt.sensitive + prompt.other
    )
    prompts = "".join(
        f'<p><b>{name.upper()}</b></p><div style="white-space:pre-wrap;overflow-wrap:anywhere;'
        f'font-family:monospace;line-height:1.7">{_tokens(prompt, row, scale or 1)}</div>'
        for name, (prompt, row) in contexts.items()
    )
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_text(summary)}</b></p>'
        f"<table>{''.join(lines)}</table>"
        f'<p>The lines mark <span style="{_MARKS["S"]}">S</span> and '
        f'<span style="{_MARKS["N"]}">N</span>. The shade is the last token\'s attention, as the '
        f"mean over the heads and L.</p>{prompts}</div>"
    )


def _tokens(prompt: Prompt, attention: Sequence[float], scale: float) -> str:
    spans = []
    for text, kind, share in zip(prompt.token_texts, prompt.token_sets, attention, strict=True):
        shade = 0.6 * min(1, share / scale) ** 0.5
        style = f"{_MARKS[kind]};background:rgba(30,130,255,{shade:.2f})"
        spans.append(f'<span title="{share:.5f}" style="{style}">{_text(text)}</span>')
    return "".join(spans)


def _line(tag: str, cells: Sequence[str]) -> str:
    style = "text-align:right;padding:.1em .6em"
    return f"<tr>{''.join(f'<{tag} style={style!r}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"


def _text(text: str) -> str:
    return escape(printable(text))
