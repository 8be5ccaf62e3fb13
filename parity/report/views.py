"""Writes the views that a run folder holds. To add a format, add its line here."""

from dataclasses import replace
from pathlib import Path

from parity.findings.diff import Diff
from parity.report.html import to_html
from parity.report.junit import news_to_junit, to_junit
from parity.report.markdown import to_markdown
from parity.report.news import news_to_csv, summarize_diff
from parity.report.parts import Summary
from parity.report.trace import summarize_any
from parity.store import Run
from parity.store.files import HTML, JUNIT, MARKDOWN, replace_file, writing


def write_views(
    run: Run, diff: Diff | None = None, fail_on: str = "wrong", lead: Summary | None = None
) -> None:
    """The views begin with the news in `diff`, or with `lead`. JUnit fails what `fail_on` would."""
    if run.folder is None:
        raise ValueError("this run has no folder: call save_run first")
    own = summarize_any(run, diff, fail_on)
    summaries = [*filter(None, [lead]), own]
    if diff:
        news = replace(summarize_diff(diff), title="Against the baseline", context=[], command="")
        summaries.insert(0, news)
    views = {
        MARKDOWN: to_markdown(summaries),
        JUNIT: to_junit(run, diff, fail_on),
        HTML: to_html(run, summaries),
    }
    with writing(run.folder, f"Mend that, then run `parity report {run.folder}`."):
        for name, text in views.items():
            replace_file(run.folder / name, text.encode())
    if diff:
        write_news(diff, run.folder, fail_on)


def write_news(diff: Diff, folder: Path, fail_on: str = "wrong") -> list[str]:
    """Returns the files' names. They are not a run's own, so `folder` may be a run folder."""
    views = {
        "news.csv": news_to_csv(diff),
        "news.md": to_markdown([summarize_diff(diff)]).encode(),
        "news.xml": news_to_junit(diff, fail_on).encode(),
    }
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in views.items():
            replace_file(folder / name, data)
    return list(views)
