"""Which of a project's files are sent."""

import json
import os
from pathlib import Path, PurePosixPath

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import UsageError
from covey.core.sources import local_sources
from covey.federated.lifecycle.source import AppFile
from covey.flower.project import FlowerProject
from covey.jobs import ScriptJob
from covey.jobs.app_files import AppFiles
from covey.jobs.bundles import JobBundles
from covey.protocol.bundles import bundle, configs, server_files
from covey.protocol.bundles.credentials import credential_line
from covey.protocol.bundles.opened_files import opened_files
from covey.protocol.bundles.packing import Withheld
from covey.protocol.bundles.selection import ProgramFiles, select

ROWS = [{"id": 1, "dose": 5.5, "arm": "a"}, {"id": 2, "dose": 6.1, "arm": "b"}]
CSV = "id,dose,arm\n1,5.5,a\n2,6.1,b\n"
RANDOM = "q7Lm2Xv9Rt4Kp8Wn3Zs6Yb1Hd5Jf0Gc2Ae"
HARMLESS = "pad_token: <pad>\nmax_tokens: 9\npassword: null\napi_key: ${oc.env:KEY}\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def selected(root, whole=True, **more):
    script = root / "train.py"
    return select(ProgramFiles(root, local_sources(script, root), whole, script=script, directory=root, **more))


def test_of_a_studys_folder_only_code_and_configuration_go(tmp_path):
    code = dict.fromkeys(["train.py", "secret_sharing.py", "data/load.py", "RUN.SH", "README.md", "py.typed"], "")
    configuration = {
        "pyproject.toml": "[project]\nname = 'a'",
        "requirements.txt": "numpy\ntorch".encode("utf-16"),
        "config.json": '\ufeff{"north": {"a": 1, "b": 2}, "south": {"a": 1, "b": 2}}',
        "zero2.json": '{"train_batch_size": 8}',
        "model.yaml": "layers:\n- {units: 8, act: relu}\n- {units: 4, act: relu}",
        "params.txt": "depth = 3\nwidth = 4",
        "conf/classes.yaml": "- cat\n- dog",
        "config.yml": "7",
        "tox.ini": "[tox]\nenvlist = a, b",
        **{f"conf/{group}/{n}.yaml": HARMLESS for group in ("data", "wandb") for n in range(3)},
    }
    data = {
        **dict.fromkeys(["a.CSV", "a.txt", "a.yaml", "a.cfg", "rows", "params/a.txt", "notes.md", "a.log"], CSV),
        **dict.fromkeys(["a.npy", "a.PT", "a.pkl", "a.db", "a.dcm", "a.zip", "binary.py", "fake.so"], b"\0\1"),
        **dict.fromkeys(["a.json", "settings.json", "conf/a.json", "hypertension.json", "a.ipynb"], json.dumps(ROWS)),
        **dict.fromkeys(["a.jsonl", "params.json"], "\n".join(map(json.dumps, ROWS))),
        **{f"visits/{name}.{kind}": json.dumps(ROWS[0]) for name in "ab" for kind in ("json", "yaml")},
        **{f"case{n}.yaml": json.dumps(ROWS[0]) for n in range(3)},
        "rows.yaml": yaml.dump({"rows": ROWS}),
        "rows.toml": "[[row]]\nid = 1\ndose = 5\n[[row]]\nid = 2\ndose = 6",
        "columns.yaml": "id: [1, 2]\ndose: [5, 6]",
        "conf/ids.yaml": "- p017\n- p018",
        "cohort.json": '{"lr": 0.1, "exclude_patients": ["MRN770001"]}',
        "alice.yaml": "age: 54\nsex: f",
        "dump.sql": "INSERT INTO t VALUES (1, 5.5);",
        "large.yaml": "a: 1" + " " * configs.MAX_BYTES,
        "runs/1/config.yaml": "lr: 1",
    }
    sites = {"sites.toml": "[north]\nmore = 'conf/north.yaml'", "conf/north.yaml": "a: 1", "b.toml": "[b]\ndata = 'b'"}
    credentials = {
        **dict.fromkeys([".env", "sub/prod.env", "a.PEM", "id_ed25519", "Secrets.YAML", "kubeconfig"], "a: 1"),
        "gcp.json": json.dumps({"private_key": "-----BEGIN PRIVATE KEY-----\nmade-up"}),
        "conf/db.yaml": "password: made-up",
        "requirements-dev.txt": "a @ https://me:made-up@example.org/a.zip",
        "scratch.py": "API_KEY = 'made-up'",
    }
    folders = [
        "e/pyvenv.cfg",
        "e/a.py",
        "o/journal/journal.db",
        "o/a.py",
        "mlruns/a.py",
        "p/.covey-job",
        "p/a.py",
        "h/.hydra/a",
        "h/a.py",
    ]
    folders += [".aws/a.py", "__pycache__/a.py", "node.json"]
    selection = selected(
        write(tmp_path, code | configuration | data | sites | credentials | dict.fromkeys(folders, ""))
    )
    assert selection.sent == {*code, *configuration}
    assert selection.withheld == (
        dict.fromkeys(data, Withheld.DATA)
        | dict.fromkeys(sites, Withheld.SITES)
        | dict.fromkeys([*credentials, ".aws/"], Withheld.CREDENTIAL)
        | dict.fromkeys(["o/", "mlruns/", "p/", "h/"], Withheld.RUN)
    )


def test_a_script_takes_only_the_configuration_that_it_names(tmp_path):
    sent = ["config.yaml", "params.json", "conf/model/big.yaml", "exp/one.toml", "given.ini"]
    held = {"db.yaml": "password: made-up", "local.yaml": "a: 1", "rows.csv": CSV, "sites.toml": ""}
    root = write(tmp_path / "project", dict.fromkeys(sent, HARMLESS) | held | {".gitignore": "local.*"})
    names = ["params.json", "conf", "exp", "one.toml", "link.yaml", "../above.yaml", "a\0.yaml", "a" * 300, *held]
    write(root, {"train.py": f"{names}\nopen(f'{{here}}/config.yaml')", "other.yaml": "", "../above.yaml": ""})
    (root / "link.yaml").symlink_to("../above.yaml")
    selection = selected(root, whole=False, words=["--config=given.ini"])
    assert (selection.sent, selection.withheld.keys()) == ({"train.py", *sent}, {*held, "link.yaml"})


def test_an_imported_module_goes_whatever_its_folder_is_called(tmp_path):
    imported = ["lib/credentials/load.py", "wandb/hooks.py"]
    root = write(tmp_path, dict.fromkeys([*imported, "wandb/other.py", "local/a.py"], "") | {".gitignore": "local"})
    write(root, {"train.py": "import lib.credentials.load, wandb.hooks, local.a"})
    assert selected(root).sent == {"train.py", *imported}
    write(root, {"wandb/hooks.py": "API_KEY = 'made-up'"})
    with pytest.raises(UsageError, match=r"needs wandb/hooks\.py"):
        selected(root)


def test_a_folder_for_the_server_function_goes_with_its_linked_files_and_names_what_stays(tmp_path, capsys):
    """Hugging Face keeps a model as a folder of links."""
    model = write(tmp_path / "model", {"config.json": "{}", "../blobs/0a1b": "weights", ".aws/config": ""})
    (model / "model.safetensors").symlink_to("../blobs/0a1b")
    server_files.pack(model, tmp_path / "bundle")
    bundle.unpack(tmp_path / "bundle", tmp_path / "copy")
    copied = {path.name: path.read_text() for path in (tmp_path / "copy/model").iterdir()}
    assert copied == {"config.json": "{}", "model.safetensors": "weights"}
    assert capsys.readouterr().err == f"not sent of {model}: .aws/\n"


def test_a_program_that_the_command_names_goes_in_whatever_form(tmp_path):
    program = write(tmp_path, {"trainer": b"\x7fELF\0", "other": b"\x7fELF\0"}) / "trainer"
    assert select(ProgramFiles(tmp_path, [program], is_whole_folder=True)).sent == {"trainer"}


def test_a_link_goes_only_if_what_it_leads_to_would(tmp_path):
    root = write(tmp_path / "app", {"train.py": "", ".env": "a: 1", "a.csv": CSV, "../outside.py": ""})
    links = {"copy.py": "train.py", "out.py": "../outside.py", "config.yaml": ".env", "rows.py": "a.csv"}
    for name, target in (links | {"broken.py": "none", "loop.py": "loop.py", "up": ".."}).items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.py")
    assert selected(root).sent == {"train.py", "copy.py"}
    assert selected(root, include=["*.py"]).sent == {"train.py", "copy.py", "rows.py"}
    assert "out.py" in selected(root, include=["out.py"]).sent


def test_what_is_included_goes_but_a_credential_only_by_its_name(tmp_path, monkeypatch):
    files = {"train.py": "", ".gitignore": "data", "data/a[1].csv": "", "data/b/c.npy": "", "data/secrets.yaml": ""}
    root = write(tmp_path / "app", files | {"data/.aws/config": "", "../outside.csv": ""})
    write(root, {"data/release": "-----BEGIN OPENSSH PRIVATE KEY-----\nmade-up"})
    monkeypatch.chdir(tmp_path)
    for pattern, expected in {
        "data/": {"data/a[1].csv", "data/b/c.npy"},
        "data/**": {"data/a[1].csv", "data/b/c.npy"},
        "**/*.npy": {"data/b/c.npy"},
        "./data/a[1].csv": {"data/a[1].csv"},
        "app/data/secrets.yaml": {"data/secrets.yaml"},
    }.items():
        assert selected(root, include=[pattern]).sent == {"train.py", *expected}
    for pattern, message in {"*.pt": "nothing in", "../outside.csv": "it is outside", "": "takes a file"}.items():
        with pytest.raises(UsageError, match=message):
            selected(root, include=[pattern])


def test_a_wide_pattern_does_not_reach_into_folders_of_credentials_or_runs(tmp_path):
    root = write(tmp_path, {"train.py": "", "a.csv": "", "secrets/db.csv": "", "secrets/deep/a.csv": ""})
    write(root, {"run/journal/journal.db": "", "run/a.csv": ""})
    assert "run/a.csv" in selected(root, include=["run/*.csv"]).sent
    for pattern in ("*", "**/*.csv", "."):
        assert selected(root, include=[pattern]).sent == {"train.py", "a.csv"}


def test_what_stays_is_listed_in_a_few_lines(tmp_path, capsys):
    selected(write(tmp_path, {"train.py": "", "my rows.csv": "", ".env": ""} | {f"scans/{n}": "" for n in range(300)}))
    assert capsys.readouterr().err.splitlines() == [
        "not sent (data, or not known to be code or configuration): scans/ (300 files), my rows.csv",
        "not sent (credentials): .env",
        "to send one, add --include 'my rows.csv'",
    ]


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("pd.read_csv('data/a.csv')", True),
        ("HERE = Path(__file__).resolve().parent\nwith (HERE / 'data' / 'a.csv').open() as f: pass", True),
        ("def f(): open(os.path.join(os.path.dirname(__file__), 'data/a.csv'))\nif __name__ == '__main__': f()", True),
        ("D = 'data'\nclass A:\n def __init__(self): np.load(f'{D}/a.csv')\nA()", True),
        ("for path in Path('data').glob('*.csv'): pass", True),
        ("ImageFolder('data')", True),
        ("for path in Path('data').rglob('*.csv'): pass", True),
        ("for folder, _, names in os.walk('data'): pass", True),
        ("ImageFolder(root='data', transform='x')", True),
        ("pd.read_csv(sep=',', filepath_or_buffer='data/a.csv')", True),
        ("if os.path.exists('data/a.csv'): load('data/a.csv')", True),
        ("P = Path('data/a.csv')\nif P.is_file():\n with P.open() as f: pass\nelse: synthetic()", True),
        ("if os.path.exists('data/a.csv'): load('data/a.csv')\nsave(model, 'data/a.csv')", False),
        ("if os.path.exists('other'): load('data/a.csv')", False),
        ("os.makedirs('data', exist_ok=True); os.walk('data'); os.walk('.')", False),
        ("def unused(): open('data/a.csv')", False),
        ("if args.local: open('data/a.csv')", False),
        ("try: open('data/a.csv')\nexcept OSError: pass", False),
        ("def f(p):\n if p: return open(p)\n return open('data/a.csv')\nf(1)", False),
        ("frame.to_csv('data/a.csv')\nopen('data/a.csv')", False),
        ("if not os.path.exists('data/a.csv'): fetch()\nopen('data/a.csv')", False),
        ("open('data/a.csv', 'w'); print('data/a.csv'); os.listdir('.'); open('none.csv')", False),
        ("os.chdir(there); open('data/a.csv')", False),
    ],
)
def test_only_code_that_plainly_opens_a_file_that_stays_is_stopped(tmp_path, code, is_refused):
    root = write(tmp_path, {"train.py": code, "data/a.csv": CSV})
    if is_refused:
        with pytest.raises(UsageError, match=r"train.py, line \d, opens data.* add --include '?data"):
            selected(root)
    assert selected(root, include=["data"] * is_refused).sent == {"train.py", *["data/a.csv"] * is_refused}


def test_an_absolute_path_is_the_nodes_own_file(tmp_path):
    code = f"ROOT = {str(tmp_path)!r}\nopen(ROOT + '/data/a.csv')\nopen({str(tmp_path / 'data/a.csv')!r})"
    assert selected(write(tmp_path, {"train.py": code, "data/a.csv": CSV})).sent == {"train.py"}


def test_a_module_with_a_password_stops_the_job_without_showing_it(tmp_path):
    root = write(tmp_path, {"train.py": "import db", "db.py": "\nconnect(password='made-up')"})
    with pytest.raises(UsageError, match=r"needs db\.py, .* in line 2") as refusal:
        selected(root, whole=False)
    assert "made-up" not in str(refusal.value)
    assert selected(root, include=["db.py"]).sent == selected(root, stays_here=True).sent == {"train.py", "db.py"}


@pytest.mark.parametrize("name", ["requirements.txt", "pyproject.toml"])
def test_a_dependency_with_a_password_stops_a_job_that_would_take_it_unasked(tmp_path, name):
    need = "a @ https://me:made-up@example.org/a.zip"
    write(tmp_path, {"train.py": "", name: need if name.endswith(".txt") else f"[project]\ndependencies = ['{need}']"})
    with pytest.raises(UsageError, match=f"needs {name}, which seems to hold a password"):
        ScriptJob("train.py", source=tmp_path)._program(JobBundles(tmp_path, stays_here=False), False, [])


def test_credentials_are_told_from_what_only_looks_like_them():
    in_code = [
        *("PASSWORD: str = 'pa$$w0rd'", "os.environ['HF_TOKEN'] = 'made-up'", f"login('hf_{RANDOM}')"),
        *("os.getenv('API_KEY', 'made-up')", f"wandb.login(key='{RANDOM}')", "{'Authorization': 'Bearer made-up'}"),
        *("# postgres://a:made-up@db/x", f"'https://a.org/b?sv=1&sig={RANDOM}'", f"'git+https://{RANDOM}@a.org/b'"),
        *("add_argument('--password', type=str, default='made-up')", "C = 'SERVER=db;UID=me;PWD=madeup'"),
        *("'postgres://a:made/up@db/x'", "connect('host=db password=made-up')", "f'ftp://a:made-up@{host}'"),
    ]
    in_config = ["token: made-up", "export DB_PASS=made-up", f"client-key-data: {RANDOM}", "<secret>made-up</secret>"]
    plain_code = [
        *("api_key = os.environ['API_KEY']", "max_tokens = '512'", "key = 'num-examples'", "sos_token = '<s>'"),
        *("api_key='YOUR_API_KEY'", "api_key='EMPTY'", "API_KEY = 'OPENAI_API_KEY'", "password = args.password"),
        *("f'postgres://{user}:{password}@db'", "'https://user:password@host'", "{'password': 'What to log in with'}"),
        *("{'Authorization': f'Bearer {token}'}", "authorization_url = 'https://a.org/v2'", "api_key = 'sk-...'"),
        *(
            "f'host=db password={password}'",
            "f'UID=me;PWD={password}'",
            "'http://host:8080/@me'",
            "'db://me:'+password+'@host'",
        ),
        *("'http://host:$PORT/people/a@b.org'", "'git+ssh://git@a.org:team/tool.git@v1'"),
    ]
    plain_config = [*HARMLESS.splitlines(), "password: ???", "token: $TOKEN", "credentials: gcp.json", "auth: basic"]
    plain_config += ["use_auth_token: true", "secret_shares: 3", "password:\nuser: me", "password: !ENV ${PW}"]
    assert [text for text in in_code + plain_code if credential_line(text, is_code=True)] == in_code
    assert [text for text in in_config + plain_config if credential_line(text, is_code=False)] == in_config


def app_files(root, for_server=None, **settings):
    flower = FlowerProject.find(root)
    file = flower.entry() if flower else AppFile.find(root)
    return AppFiles(file, True, flower, (), None, settings, for_server or {})


def test_an_app_includes_files_and_hears_both_ways_to_send_a_settings_file(tmp_path, capsys, monkeypatch):
    code = "app = App(include=['*.npz'])\n@app.server\ndef main(run, start='a.pt'):\n    open('own.csv')"
    monkeypatch.chdir(write(tmp_path, {"app.py": code, "a.npz": "", "b.npz": "", "a.pt": "", "own.csv": ""}))
    files = app_files(tmp_path, {"test": tmp_path / "b.npz"})
    selection = files.select()
    assert selection.sent == {"app.py", "a.npz"}
    files.advise_on_settings(selection)
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "  to send it to the server function alone: --server-file start=a.pt",
        '  to send it to every node too, beside the code: --include a.pt, or App(include=["a.pt"])',
    ]
    with pytest.raises(UsageError, match="line 1: include is read without running the app"):
        app_files(write(tmp_path, {"app.py": "app = App(include=names())"})).select()


def test_a_flower_app_sends_what_its_pyproject_lists(tmp_path):
    project = """
        [tool.flwr.app]
        fab-include = ["a/"]
        fab-exclude = ["a/old.py"]
        components = {serverapp = "a.b:app", clientapp = "a.b:app"}
        [tool.covey]
        include = ["start.pt"]
    """
    names = ["a/b.py", "a/old.py", "a/prompts.jsonl", "a/rows.csv", "a/secrets.yaml", "other.py", "start.pt"]
    root = write(tmp_path, dict.fromkeys(names, "") | {"pyproject.toml": project})
    assert app_files(root).select().sent == {"pyproject.toml", "a/b.py", "a/prompts.jsonl", "start.pt"}


FIELDS = st.lists(st.text("xyz_", min_size=1, max_size=4), min_size=2, max_size=4, unique=True)


@settings(max_examples=15)
@given(FIELDS, st.sampled_from([2, 3, 5, 9]), st.sampled_from(["a.json", "a.yaml", "conf/a.json", "params.yml"]))
def test_a_table_is_no_configuration_however_it_is_laid_out(fields, count, name):
    rows = [dict.fromkeys(fields, row) for row in range(count)]
    by_column = {field: dict(enumerate(range(count))) for field in fields}
    columns = {field: list(range(count)) for field in fields}
    for table in (rows, {"rows": rows}, dict(enumerate(rows)), by_column, columns, [[*row.values()] for row in rows]):
        assert not configs.is_configuration(PurePosixPath(name), json.dumps(table), is_named=True, is_beside_code=True)


PIECES = [*"[]{}():,-=?!&*|'\"\n /\0", "a", "1", "&a ", "*a", ": ", "---\n", "password", "open(", "__file__", ".parent"]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_gets_a_verdict(tmp_path_factory, text):
    for suffix in (".yaml", ".json", ".toml", ".txt"):
        verdict = configs.is_configuration(PurePosixPath(f"config{suffix}"), text, is_named=True, is_beside_code=True)
        assert isinstance(verdict, bool)
    assert (credential_line(text, is_code=False) or 1) <= text.count("\n") + 1
    source = tmp_path_factory.getbasetemp() / "any.py"
    source.write_text(text)
    assert all(opened.path.is_absolute() for opened in opened_files([source], source, Path("/")))


def test_yaml_whose_aliases_multiply_is_no_configuration():
    text = "a0: &a0 {lr: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    assert not configs.is_configuration(PurePosixPath("config.yaml"), text, is_named=True, is_beside_code=True)
