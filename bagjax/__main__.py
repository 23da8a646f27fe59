from bagjax.cli import start

start()
