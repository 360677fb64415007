"""Which variables a job inherits. tests/test_leaks.py checks it on real nodes."""

import os
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.errors import UsageError
from covey.core.process import variables
from covey.core.secrets.redaction import Redactor

OF_THE_MACHINE = """
    PATH HOME LANG LC_ALL TZ TMPDIR XDG_CACHE_HOME HF_HOME TRITON_CACHE_DIR LD_LIBRARY_PATH PYTHONPATH
    CUDA_VISIBLE_DEVICES CUBLAS_WORKSPACE_CONFIG NCCL_IB_PKEY NCCL_SOCKET_IFNAME ROCR_VISIBLE_DEVICES
    HSA_OVERRIDE_GFX_VERSION XLA_FLAGS PYTORCH_CUDA_ALLOC_CONF TF_FORCE_GPU_ALLOW_GROWTH TOKENIZERS_PARALLELISM
    OMP_NUM_THREADS VECLIB_NUM_THREADS https_proxy NO_PROXY SSL_CERT_FILE REQUESTS_CA_BUNDLE PIP_INDEX_URL
    UV_DEFAULT_INDEX UV_KEYRING_PROVIDER HF_HUB_OFFLINE AWS_ENDPOINT_URL DO_NOT_TRACK FLWR_TELEMETRY_ENABLED
""".split()  # noqa: SIM905
PRIVATE = """
    AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AZURE_CLIENT_SECRET GOOGLE_APPLICATION_CREDENTIALS HF_TOKEN WANDB_API_KEY
    DATABASE_URL PGPASSWORD SSH_AUTH_SOCK KUBECONFIG SLURM_JWT STUDY_NAME NVIDIA_API_KEY UV_PUBLISH_TOKEN
    UV_INDEX_LAB_PASSWORD UV_TOKEN_STAGING PIP_PASSWORD LC_SECRET TF_VAR_database TF_TOKEN_example_org HF_HUB_TOKEN
    APPTAINER_DOCKER_PASSWORD APPTAINERENV_ANY CUDA_LICENSE_KEY
""".split()  # noqa: SIM905
OURS = ["COVEY_TOKEN", "COVEY_TICKET", "COVEY_DATABASE"]


@pytest.fixture
def environment(monkeypatch):
    environment = dict.fromkeys([*OF_THE_MACHINE, *PRIVATE, *OURS], "x")
    monkeypatch.setattr(variables, "os", SimpleNamespace(environ=environment))  # pytest writes to the real one
    monkeypatch.setattr(variables, "_passed_on", None)
    return environment


def test_a_users_own_command_hands_on_all_but_coveys_own(environment):
    assert list(variables.inherited()) == list(variables.without_tokens(environment)) == OF_THE_MACHINE + PRIVATE
    assert variables.withheld() == []


def test_a_service_hands_on_what_describes_the_machine_and_what_its_owner_names(environment):
    variables.restrict(["HF_TOKEN"])
    assert list(variables.inherited()) == [*OF_THE_MACHINE, "HF_TOKEN"]
    assert set(variables.withheld()) == set(PRIVATE) - {"HF_TOKEN"}


@pytest.mark.parametrize(
    ("name", "words"),
    [("HF_TOKEN=hunter2", "no value"), ("A,B", "repeat it"), ("COVEY_TOKEN", "never"), ("UNSET", "export it")],
)
def test_a_name_that_cannot_be_passed_on_is_refused(environment, name, words):
    with pytest.raises(UsageError, match=words) as refusal:
        variables.restrict([name])
    assert "hunter2" not in str(refusal.value)


def test_a_failure_is_explained_only_if_it_names_a_variable_that_the_job_lacks(environment):
    variables.restrict([])
    assert variables.advice_on_missing("KeyError: 'STUDY_NAME'").endswith("--pass-env STUDY_NAME")
    assert not variables.advice_on_missing("KeyError: 'STUDY_NAME'", given={"STUDY_NAME"})
    assert not variables.advice_on_missing("KeyError: 'STUDY_NAMES' on PATH")


@given(
    st.text("qz@:/ %é", min_size=6),
    st.sampled_from(
        [
            ("https_proxy", "http://me:{}@proxy:3128"),
            ("HTTP_PROXY", "me:{}@proxy:3128"),
            ("PIP_EXTRA_INDEX_URL", "https://a/simple https://me@lab:{}@b/simple"),
            ("UV_INDEX", "lab=https://token-{}@b/simple"),
        ]
    ),
)
def test_a_password_in_a_kept_url_is_masked(password, variable):
    name, pattern = variable
    password = f"q{password}z"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", {name: pattern.format(quote(password, safe=""))})
        redactor = Redactor(variables.inherited_secrets())
        assert redactor.whole(os.environ[name]) == pattern.replace("token-", "").format("***")
        assert password not in redactor.whole(f"token-{password}")
