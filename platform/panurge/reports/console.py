"""Consoles for results (standard output) and progress (standard error). Neither interprets text as markup."""

from rich.console import Console

results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
progress = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
