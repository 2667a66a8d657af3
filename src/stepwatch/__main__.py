from stepwatch.cli import app

app(prog_name="stepwatch")
