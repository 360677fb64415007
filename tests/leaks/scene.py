"""A cluster with a marker in every private place, which runs one job of each kind."""

import http.server
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote

import numpy as np

import covey
from tests.cluster import Cluster, Relay
from tests.conftest import Command
from tests.leaks.search import Markers
from tests.processes import wait_until

PROGRAMS = Path(__file__).with_name("programs")
TABLE_TEMPLATE = Path(covey.__file__).with_name("templates") / "sklearn"
NODES, DEVICE = ("north", "south", "west"), "phone"
SITES = (*NODES, DEVICE)
SHARING = "north"  # whose owner shares its logs, and takes custom and elastic jobs
_QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "UV_OFFLINE": "1"}


class Scene:
    """A marker's name starts with whose it is: a site, the coordinator, the project, a job, or the public."""

    def __init__(self, folder, mlflow_port):
        self.markers, self.folder, self.stack = Markers(), folder, ExitStack()
        self.covey = self.stack.enter_context(closing(Command(folder, forks=False)))
        self.cluster, self.notes = Cluster(self.covey), folder / "notes"
        self.jobs, self.said, self.links = {}, {}, {}
        self.mlflow = self._recorded(mlflow_port)
        self.storage = self._storage()
        self.notes.mkdir()

    def play(self):
        self.cluster.start_server(env=self._environment("coordinator"))
        self.submitter = self.cluster.env | {"COVEY_TOKEN": self.cluster.token("submitter")}
        self.submitter |= {"GIVEN": self.markers.odd("job: --secret"), "OWN_KEY": self.markers.odd("project: shell")}
        for site in SITES:
            self._start_site(site)
        self._write_projects()
        wait_until(lambda: self.cluster.online() >= set(NODES), 120)
        with ThreadPoolExecutor(16) as pool:
            runs = [pool.submit(self._run, name, command) for name, command in self._commands().items()]
            runs.append(pool.submit(self._simulate))
            self._cancel_once_the_device_has_failed()
            for run in runs:
                run.result()

    def _recorded(self, port):
        return self.stack.enter_context(closing(Relay(port, records=True)))

    def _environment(self, owner):
        """The proxy and the index are never called: all is on loopback, and no job has anything to install."""
        password = quote(self.markers.odd(f"{owner}: proxy"), safe="")
        return _QUIET | {
            "AWS_SECRET_ACCESS_KEY": self.markers.odd(f"{owner}: withheld key"),
            "NVIDIA_API_KEY": self.markers.odd(f"{owner}: withheld key with a kept prefix"),
            "DATABASE_URL": f"postgresql://me:{self.markers.word(f'{owner}: withheld database')}@db.invalid/all",
            "https_proxy": f"http://me:{password}@proxy.invalid:3128",
            "PIP_INDEX_URL": f"https://me:{self.markers.word(f'{owner}: index')}@index.invalid/simple",
        }

    def _start_site(self, site):
        word = self.markers.word
        config = {"name": site, "data": self._write_table(site), "shares": json.dumps(site == SHARING)}
        config |= {"ward": word(f"{site}: config"), "logged": word(f"{site}: log"), "raised": word(f"{site}: error")}
        flags = [*(f"--config={name}={value}" for name, value in config.items()), "--pass-env=PASSED_TOKEN"]
        flags += ["--share-logs", "--accept=custom", "--accept=elastic", "--cpu=8", "--address=127.0.0.2"] * (
            site == SHARING
        )
        flags += ["--device"] * (site == DEVICE)
        env = self._environment(site) | {"PASSED_TOKEN": self.markers.odd(f"{site}: passed on")}
        self.links[site] = self._recorded(self.cluster.port)
        self.cluster.start_node(site, *flags, url=f"http://127.0.0.1:{self.links[site].port}", env=env)

    def _write_table(self, site):
        """Its first row has a class and a category that no other row has anywhere. Each row names a patient."""
        word, rng = self.markers.word, np.random.default_rng(SITES.index(site))
        classes = [word("public: class"), "well"]
        rows = [
            [f"{word(f'{site}: cell')}{at}", at % 2 * 3 + rng.normal(), "ab"[at // 30], classes[at % 2]]
            for at in range(60)
        ]
        rows[0][2:] = word(f"{site}: rare category"), word(f"{site}: rare class")
        lines = [",".join(map(str, row)) for row in [["patient", "dose", "job", "target"], *rows]]
        return self.covey.write(f"tables/{site}.csv", "\n".join(lines))

    def _write_projects(self):
        """Each folder is as a simulation would leave it."""
        word = self.markers.word
        private_key = f"-----BEGIN PRIVATE KEY-----\n{word('project: service account')}\n-----END PRIVATE KEY-----\n"
        cell = {"cell_type": "code", "source": ["rows"], "outputs": [{"text": word("project: notebook")}]}
        files = {
            "careless.py": f"{(PROGRAMS / 'careless.py').read_text()}\n# {word('public: code')}\n",
            "data/patients.csv": f"patient,dose\n{word('project: table')},1\n",
            "patients.json": json.dumps([{"patient": word("project: records"), "dose": at} for at in range(50)]),
            "sites.toml": f'[one]\nward = "{word("project: sites")}"\n',
            "account.json": json.dumps({"type": "service_account", "private_key": private_key}),
            "secrets.yaml": f"password: {word('project: secrets.yaml')}\n",
            ".env": f"KEY={word('project: .env')}\n",
            "look.ipynb": json.dumps({"cells": [cell], "nbformat": 4}),
        }
        sources = {
            "federated": [PROGRAMS / "app.py"],
            "flower": [PROGRAMS / "flower/halves.py", PROGRAMS / "flower/pyproject.toml"],
            "table": [TABLE_TEMPLATE / "app.py"],
            "package": [PROGRAMS / "package/backend.py", PROGRAMS / "package/pyproject.toml"],
            "script": [PROGRAMS / "script.py"],
        }
        for project, paths in sources.items():
            for name, text in files.items():
                self.covey.write(f"projects/{project}/{name}", text)
            for path in paths:
                shutil.copy(path, self.folder / "projects" / project)

    def _storage(self):
        """A web server that has no files, and keeps what it was asked."""

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.server.heard.append(f"{self.path} {self.headers}")
                self.send_error(403)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        server = self.stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.heard = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.stack.callback(server.shutdown)
        return server

    def _url(self, name, host="storage.invalid"):
        password, signature = (self.markers.word(f"job: {name}'s {part}") for part in ("password", "signature"))
        return f"http://me:{password}@{host}/data?X-Amz-Signature={signature}"

    def _settings(self, job):
        settings = {"notes": self.notes, "job": job, "title": self.markers.word("public: setting")}
        settings |= {"api_key": self.markers.odd("job: setting"), "source": self._url("setting")}
        return [f"--set={name}={value}" for name, value in settings.items()]

    def _trackers(self):
        return ["--tensorboard=board", f"--mlflow=http://127.0.0.1:{self.mlflow.port}"]

    def _commands(self):
        odd = self.markers.odd
        given = ["--source=projects/script", "--secret=GIVEN", f"--env=STUDY={odd('job: --env')}"]
        given += [f"--env=WANDB_API_KEY={odd('job: secret --env')}", "projects/script/script.py", "--", self.notes]
        words = [
            "--api-key",
            odd("job: argument"),
            f"--data={self._url('argument')}",
            self.markers.word("public: word"),
        ]
        hyperparameter = f"--hyperparameter=db_password={odd('job: hyperparameter')}"
        url = self._url("input", f"127.0.0.1:{self.storage.server_port}")
        flower = [f"--set=notes={self.notes}", f"--set=api-key={odd('job: Flower setting')}"]
        return {
            "federated": ["run", "projects/federated", "--clients=3", *self._settings("federated"), *self._trackers()],
            "device": ["run", "projects/federated", "--clients=1", "--on=devices", *self._settings("device")],
            "flower": ["run", "projects/flower", "--clients=3", *flower],
            "table": ["run", "projects/table", "--clients=3", "--set=rounds=1"],
            "custom": ["submit", hyperparameter, *given, "custom", *words],
            "elastic": ["launch", *(word for word in given if word != "--"), "elastic", *words],
            "package": ["submit", "--package=projects/package", "--module=careless"],
            "input": ["submit", f"--input=data={url}", *given, "input"],
        }

    def _run(self, name, command):
        verb, *rest = command
        process = self.covey.start(verb, f"--name={name}", f"--out=out/{name}", *rest, env=self.submitter)
        self.said[name] = "".join(process.communicate(timeout=280))
        self.jobs[name] = self._job(name)
        assert self.jobs[name], self.said[name]

    def _job(self, name):
        return next((job for job in self.cluster.api("GET", "/v1/jobs") if job["name"] == name), None)

    def _cancel_once_the_device_has_failed(self):
        """The round would wait for another device."""
        path = f"/v1/jobs/{wait_until(lambda: self._job('device'), 120)['id']}"
        wait_until(lambda: "KeyError" in str(self.cluster.api("GET", f"{path}/devices/{DEVICE}")), 240)
        self.cluster.api("POST", f"{path}/cancel")

    def _simulate(self):
        command = ["run", "projects/federated", "--sites=projects/federated/sites.toml", "--out=out/simulated"]
        env = self.submitter | {"COVEY_SERVER": ""}
        process = self.covey.start(*command, *self._settings("simulated"), *self._trackers(), env=env)
        self.said["simulated"] = "".join(process.communicate(timeout=280))
