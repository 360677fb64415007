"""What the user types, and the configuration beside a script, reach the job as they are."""

import json
import math

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from covey.cli import cli
from covey.cli.command import CheckedCommand
from covey.core.text.pairs import SpeltFloat, guess
from covey.jobs.options import hyperparameter_fields
from covey.runtimes.execution.conventions.sagemaker import argument_for

TYPED = {"version": "1.10", "id": "007", "lr": "1e-3", "drop": "0.10", "go": "yes", "commit": "12e4567", "n": "3"}


def test_hyperparameters_and_a_job_files_numbers_reach_the_script_as_typed(covey):
    covey.write(
        "train.py",
        """
        import json, os, sys
        stored = json.load(open(os.environ["SM_INPUT_CONFIG_DIR"] + "/hyperparameters.json"))
        variables = {name[6:].lower(): text for name, text in os.environ.items() if name.startswith("SM_HP_")}
        print(json.dumps([sys.argv[1:], stored, variables, json.loads(os.environ["SM_HPS"]), os.environ["PY"]]))
        """,
    )
    covey.write("job.toml", 'script = "train.py"\nargs = ["-v", 2.50]\nenv.PY = 3.10\nhyperparameters.cuda = 11.10')
    flags = [f"--hyperparameter={name}={text}" for name, text in TYPED.items()]
    words, stored, variables, values, python = json.loads(covey("submit", "job.toml", *flags).stderr)
    typed = TYPED | {"cuda": "11.10"}
    arguments = {flag.lstrip("-"): text for flag, text in zip(words[::2], words[1::2], strict=True)}
    assert (arguments, stored, variables, python) == (typed | {"v": "2.50"}, typed, typed, "3.10")
    assert values == typed | {"lr": 0.001, "drop": 0.1, "n": 3}


def test_a_number_with_a_last_zero_stays_a_number_unless_it_is_a_version():
    typed = {"gamma": "2.50", "scale": "1.20", "lr": "0.10", "python": "3.10", "numpy_version": "1.20"}
    fields = hyperparameter_fields({name: guess(text, SpeltFloat) for name, text in typed.items()})
    assert json.loads(json.dumps(fields["hyperparameters"])) == typed | {"gamma": 2.5, "scale": 1.2, "lr": 0.1}


@given(st.tuples(st.integers(0, 999), st.text("0159", max_size=4), st.sampled_from(["", "e3", "E-05", "e999"])))
def test_any_number_keeps_its_spelling(parts):
    text = f"{parts[0]}{'.' * bool(parts[1])}{parts[1]}{parts[2]}"
    fields = json.loads(json.dumps(hyperparameter_fields({"a": guess(text, SpeltFloat)}), allow_nan=False))
    value = fields["hyperparameters"]["a"]
    assert fields["spellings"].get("a", argument_for(value)) == text
    assert value == text or math.isclose(value, float(text))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("submit a.py --sign a --sign=b", "--sign is given more than once ('a', 'b'), and takes only one"),
        ("launch --source 1 --source 2 a.py", "--source is given more than once"),
        ("submit a.py --input train=a --inputs train=b", "--input train is given more than once"),
        ("token create --role viewer --role admin", "--role is given more than once"),
    ],
)
def test_a_flag_that_would_drop_a_value_is_refused(covey, words, message):
    assert message in covey(*words.split(), status=2).stderr


def test_an_amount_or_a_setting_may_be_overridden_and_a_scripts_own_flags_are_its_own(capsys):
    def parsed(verb, words):
        return commands[verb].make_context(verb, words.split()).params

    commands = typer.main.get_command(cli).commands
    assert parsed("submit", "--cpu 1 --cpu 2 --env A=1 --env A=2 --env B=1 --name a --name a")["cpu"] == 2
    said = capsys.readouterr().err.splitlines()
    assert said == [f"{flag} is given more than once; the last one holds" for flag in ("--env A", "--cpu")]
    assert len(parsed("submit", "a.py -- --sign a --sign b")["words"]) == 5
    assert len(parsed("launch", "a.py --sign a --sign b")["words"]) == 5
    verbs = [verb for command in commands.values() for verb in getattr(command, "commands", {0: command}).values()]
    assert all(isinstance(verb, CheckedCommand) for verb in verbs)
