"""A checkpoint's files in, a transformer and its tokenizer out. Knows nothing of fairness."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
