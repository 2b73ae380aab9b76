from specfleet_cli.main import app

app(prog_name="specfleet")
