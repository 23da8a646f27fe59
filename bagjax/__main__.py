from bagjax.cli import app

app(prog_name="bagjax")
