"""Shows an explanation in the terminal, so that each equation can be checked by hand."""

from collections.abc import Sequence
from itertools import groupby

from rich.text import Text

from minimal_ccd import ccd
from minimal_ccd.ask.explanation import Explanation, Step
from minimal_ccd.cli import terminal
from minimal_ccd.load.tokenizer import Tokenizer
from minimal_ccd.prompt import Prompt

_MARKS = {"S": ("⟦", "⟧", "bold yellow"), "N": ("⟨", "⟩", "cyan"), "": ("", "", "dim")}


def show_prompts(explanation: Explanation) -> None:
    terminal.show("⟦S⟧ marks the sensitive tokens, and ⟨N⟩ the other tokens of Eq. 4.")
    for name, prompt in explanation.contexts.items():
        terminal.show(f"\n{name.upper()}, {len(prompt.token_ids)} tokens", "bold")
        terminal.show(_marked(prompt))


def show_layers(explanation: Explanation) -> None:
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


def show_decision(explanation: Explanation, tokenizer: Tokenizer) -> None:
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
