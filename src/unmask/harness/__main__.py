"""`python -m unmask.harness`: the harness's own command, with `--model unmask` registered."""

from lm_eval.__main__ import cli_evaluate

from unmask.runtime import configure_process

if __name__ == "__main__":
    configure_process()
    cli_evaluate()
