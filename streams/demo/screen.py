"""Drawing the story: live in a terminal, or as plain lines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from reweigh.streams.demo.script import BEST, MODELS
from reweigh.streams.demo.story import SCORED, Moment, Story

COLOURS = dict(zip(MODELS, ("magenta", "cyan", "blue", "yellow"), strict=True))
MOMENT_STYLES = {"break": "red", "alert": "yellow", "bench": "bold green", "release": "green"}
BARS = "▁▂▃▄▅▆▇█"
FULL_STORY_S = 45
WIDEST = 100
LINE_EVERY_SECONDS = 5

Show = Callable[[list[Moment]], None]


@contextmanager
def screen(console: Console, story: Story, page: str) -> Iterator[Show]:
    """Yield the function that shows the story as it now stands, given the moments that are new."""
    if not console.is_interactive:
        console.print(f"Live page: {page}")
        yield _plain_lines(console, story)
        return
    with Live(console=console, auto_refresh=False) as live:
        yield lambda _: live.update(_dashboard(story, page, min(console.width, WIDEST)), refresh=True)


def _plain_lines(console: Console, story: Story) -> Show:
    due = LINE_EVERY_SECONDS

    def show(moments: list[Moment]) -> None:
        nonlocal due
        for moment in moments:
            console.print(f"{_clock(moment.at)}  {moment.text}", soft_wrap=True)
        if story.now >= due:
            due += LINE_EVERY_SECONDS
            weights = ", ".join(f"{name} {story.weights[name]:.0%}" for name in MODELS)
            losses = ", ".join(f"{name} {_loss(story.recent[name])}" for name in (*MODELS, "ensemble"))
            console.print(f"{_clock(story.now)}  {_counts(story).plain}", soft_wrap=True)
            console.print(f"        weights: {weights}\n        true loss now: {losses}", soft_wrap=True)

    return show


def _dashboard(story: Story, page: str, width: int) -> RenderableType:
    title = Table.grid("", Column(justify="right"))
    title.width = width
    title.add_row(
        Text.assemble(("reweigh", "bold"), ("  simulated card payments, on a real Kafka", "dim")),
        Text(f"{min(story.now, story.script.seconds):.0f} of {story.script.seconds:g} s", "dim"),
    )
    moments = Table.grid(Column(style="dim", no_wrap=True), "", padding=(0, 2))
    for kind, moment in story.moments.items():
        moments.add_row(_clock(moment.at), Text(moment.text, MOMENT_STYLES.get(kind, "")))
    link = Text.assemble(("Live page: ", "dim"), (page, "underline"), ("   Ctrl-C stops", "dim"))
    return Group(title, link, _models(story, width), _counts(story), "", moments)


def _models(story: Story, width: int) -> Table:
    span = max(width - 54, 6)
    table = _table("weight over time" if span >= 16 else "", "weight", "loss by\nlabels", "true loss\nnow", "")
    table.columns[1].justify, table.columns[1].width = "left", span
    table.columns[-1].justify, table.columns[-1].width = "left", len("benched")
    learner = story.status.learner if story.status else None
    for name in MODELS:
        expert = learner.experts[name] if learner else None
        state = Text()
        if expert and (expert.benched or expert.alert):
            state = Text("benched", "bold red") if expert.benched else Text("alert", "bold yellow")
        table.add_row(
            Text(name, COLOURS[name]),
            Text(_sparkline(story, name, span), COLOURS[name]),
            f"{story.weights[name]:.0%}",
            _loss(expert.loss if expert else None),
            _loss(story.recent[name]),
            state,
        )
    table.add_row(
        "ensemble", "", "", _loss(learner.loss if learner else None), _loss(story.recent["ensemble"]), style="bold"
    )
    return table


def _sparkline(story: Story, name: str, span: int) -> str:
    seconds = story.script.seconds
    columns = {min(int(at / seconds * span), span - 1): weights[name] for at, weights in story.history}
    line, bar = "", " "
    for column in range(max(columns, default=-1) + 1):
        if (weight := columns.get(column)) is not None:
            bar = BARS[min(int(weight * len(BARS)), len(BARS) - 1)] if weight >= 0.005 else "·"
        line += bar
    return line


def _counts(story: Story) -> Text:
    figures = {
        "predictions": story.predictions,
        "a second": story.throughput,
        "labels learned": story.learned,
        "awaiting a label": story.unlabelled,
    }
    return Text(", ").join(Text.assemble((f"{value:,.0f}", "bold"), f" {name}") for name, value in figures.items())


def print_summary(console: Console, story: Story) -> None:
    columns = {"before the break": story.phases["before"], "while broken": story.phases["broken"]}
    columns |= {"once mended": story.phases["mended"], "whole run": story.whole}
    table = _table(*columns)
    for name in SCORED:
        cells = []
        for losses in columns.values():
            least = min((loss for other in SCORED if (loss := losses[other]) is not None), default=-1.0)
            cells.append(Text(_loss(losses[name]), "green" if losses[name] == least else ""))
        table.add_row(Text(name, COLOURS.get(name, "")), *cells, style="bold" if name == "ensemble" else "")
    console.print()
    console.print(
        Text.assemble(("Summary", "bold"), ("  mean squared error on the simulated truth; lower is better", "dim"))
    )
    console.print(table)
    for sentence in (*_verdicts(story), "Try it on a log of your own, with no Kafka: reweigh replay FILE --delay 7d"):
        console.print(sentence, width=min(console.width, WIDEST), soft_wrap=not console.is_interactive)


def _verdicts(story: Story) -> Iterator[str]:
    moments = story.moments
    if "break" in moments and "bench" in moments:
        benched = f"The guard benched {BEST} {moments['bench'].at - moments['break'].at:.1f} s after it broke"
        lead = story.labels_can_tell_at - moments["bench"].at
        yield f"{benched}, {lead:.1f} s ahead of the labels." if lead > 0 else f"{benched}; labels were first."
    elif "break" in moments:
        yield f"The run ended before the guard had benched {BEST}; the full story takes a minute."
    losses = {name: loss for name in MODELS if (loss := story.whole[name])}
    if losses and (ensemble := story.whole["ensemble"]):
        best = min(losses, key=losses.__getitem__)
        change = ensemble / losses[best] - 1
        side = "below" if change < 0 else "above"
        yield f"Over the whole run, the ensemble's loss was {abs(change):.0%} {side} the best model's ({best})."
        if change > 0 and story.now < FULL_STORY_S:
            yield "A short run is mostly the wait for the first labels and for the guard; try the full minute."
    if not story.finished:
        yield "Stopped early, with events and labels still on their way."
    yield (
        f"{story.sent.events:,} events, {story.predictions:,} predictions, {story.repeats} repeats. "
        f"{story.learned:,} of {story.sent.labels:,} labels learned."
    )


def _table(*headers: str) -> Table:
    columns = (Column(header, justify="right", no_wrap=True) for header in headers)
    return Table(
        Column(no_wrap=True), *columns, box=box.SIMPLE_HEAD, header_style="dim", border_style="dim", pad_edge=False
    )


def _loss(loss: float | None) -> str:
    return "-" if loss is None else f"{loss:.4f}"


def _clock(seconds: float) -> str:
    return f"{seconds:4.1f} s"
