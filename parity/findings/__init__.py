"""From rows to findings, news and an exit status. Nothing here imports torch."""
