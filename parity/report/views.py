"""Writes the views that a run folder holds. To add a format, add its line here."""

from dataclasses import replace

from parity.findings.diff import Diff
from parity.report.html import to_html
from parity.report.junit import to_junit
from parity.report.markdown import to_markdown
from parity.report.news import summarize_diff
from parity.report.summary import summarize
from parity.store import Run
from parity.store.files import HTML, JUNIT, MARKDOWN, replace_file, writing


def write_views(run: Run, diff: Diff | None = None, fail_on: str = "wrong") -> None:
    """With a `diff`, the views lead with the news. JUnit fails what `fail_on` would."""
    if run.folder is None:
        raise ValueError("this run has no folder: call save_run first")
    summaries = [summarize(run)]
    if diff:
        summaries.insert(0, replace(summarize_diff(diff), title="Against the baseline"))
    views = {
        MARKDOWN: to_markdown(summaries),
        JUNIT: to_junit(run, diff, fail_on),
        HTML: to_html(run, summaries),
    }
    with writing(run.folder, f"Mend that, then run `parity report {run.folder}`."):
        for name, text in views.items():
            replace_file(run.folder / name, text.encode())
