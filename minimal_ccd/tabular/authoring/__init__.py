"""`init` and `templates`: they write task files, and no run imports them."""
