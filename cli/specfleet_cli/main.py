"""The `specfleet` command. A subcommand imports its heavy dependencies only when it runs."""

import typer

from specfleet_cli.commands import (
    bench,
    cluster,
    demo,
    draft,
    endpoint,
    gateway,
    learn,
    operator,
    plan,
    report,
    serve,
    simulate,
    sync_store,
    top,
)

app = typer.Typer(
    help="Speculative decoding on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("serve")(serve.command)
app.command("gateway")(gateway.command)
app.command("endpoint")(endpoint.command)
app.command("draft")(draft.command)
app.command("learn")(learn.command)
app.command("operator")(operator.command)
app.command("top")(top.command)
app.command("report")(report.command)
app.command("plan")(plan.command)
app.command("simulate")(simulate.command)
app.add_typer(cluster.app, name="cluster")
app.command("demo")(demo.command)
app.add_typer(bench.app, name="bench")
app.command("sync-store", hidden=True)(sync_store.command)
