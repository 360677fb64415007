"""Which of this process's environment variables the code of a job inherits.

A command that the submitter runs hands on all but Covey's own. A node, a worker or a coordinator runs other people's
code, so it calls `restrict` as it starts. From then on a job inherits only what describes the machine, and what the
owner has named. Like the environment itself, that holds for the whole process.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate

from covey.core.errors import UsageError, sample
from covey.core.secrets.redaction import is_secret_name
from covey.core.secrets.secret_finder import SecretFinder

# Tells a worker or a server function's process the names that were kept from it, so that it can explain a failure.
WITHHELD = "COVEY_WITHHELD"

_OF_THE_MACHINE = {
    "the user and the locale": """
        PATH HOME USER LOGNAME SHELL HOSTNAME TERM NO_COLOR TZ TZDIR LANG LANGUAGE LOCPATH LC_.+
    """,
    "folders and caches": """
        TMPDIR TEMP TMP XDG_.+ .+_CACHE(_?DIR|_HOME|_PATH)? HF_HOME TORCH_HOME KERAS_HOME TFDS_DATA_DIR NLTK_DATA
        SCIKIT_LEARN_DATA MPLCONFIGDIR MPLBACKEND
    """,
    "libraries and compilers": """
        LD_.+ LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH CC CXX FC
        (C|CXX|CPP|LD)FLAGS MAX_JOBS JAVA_HOME CARGO_HOME RUSTUP_HOME GLIBC_TUNABLES MALLOC_.+ PYTHON[A-Z_0-9]+
        VIRTUAL_ENV CONDA_PREFIX PYENV_(ROOT|VERSION) MODULEPATH MODULESHOME LOADEDMODULES LMOD_(CMD|DIR)
    """,
    "accelerators and their networks": """
        (CUDA|CUDNN|CUBLAS|NVIDIA|NVCC|NVPL|NVSHMEM|NCCL|GLOO|UCX|FI|OMPI_MCA|I_MPI|TRITON)_.+
        (ROCM|ROCR|ROCBLAS|RCCL|HIP|HSA|MIOPEN|ASCEND|HCCL|TPU|LIBTPU|PJRT|ZE|ONEAPI)_.+ GPU_DEVICE_ORDINAL
    """,
    "frameworks": """
        (XLA|JAX|TORCH|PYTORCH|TORCHINDUCTOR)_.+ KERAS_BACKEND TOKENIZERS_PARALLELISM
        TF_(CPP|CUDNN|DETERMINISTIC|DISABLE|ENABLE|FORCE|GPU|NUM|USE|XLA)_.+
    """,
    "threads": "(OMP|GOMP|KMP|MKL|OPENBLAS|BLIS|NUMEXPR|NUMBA|DNNL|ONEDNN)_.+ .+_(NUM|MAX)_THREADS LOKY_MAX_CPU_COUNT",
    "proxies and certificates": """
        (?i:(HTTPS?|FTP|GRPC|ALL|NO)_PROXY) SSL_CERT_(FILE|DIR) NIX_SSL_CERT_FILE OPENSSL_CONF .+_CA_(BUNDLE|CERTS)
        GIT_SSL_CA(INFO|PATH) GRPC_DEFAULT_SSL_ROOTS_FILE_PATH
    """,
    "package indexes, and where storage is": """
        (PIP|UV|HF_HUB|HF_DATASETS)_.+ HF_ENDPOINT TRANSFORMERS_OFFLINE
        AWS_(DEFAULT_)?REGION AWS_ENDPOINT_URL(_S3)? FSSPEC_S3_ENDPOINT_URL AWS_EC2_METADATA_DISABLED
    """,
    "container engines": """
        (CONTAINERS|BUILDAH|APPTAINER)_.+ CONTAINER_(HOST|CONNECTION) STORAGE_(DRIVER|OPTS) DOCKER_(HOST|CONTEXT|CONFIG)
        DBUS_SESSION_BUS_ADDRESS
    """,
    "the owner's word on telemetry": """
        DO_NOT_TRACK .+_TELEMETRY(_ENABLED)? FLWR_DISABLE_.+ RAY_USAGE_STATS_ENABLED WANDB_(MODE|DISABLED)
    """,
}
_KEPT = re.compile("|".join(pattern for group in _OF_THE_MACHINE.values() for pattern in group.split()))
_OF_A_SHELL = frozenset({"_", "PWD", "OLDPWD", "SHLVL"})
_OUR_SECRETS = frozenset({"COVEY_TOKEN", "COVEY_TICKET", "COVEY_DATABASE", "COVEY_RENDEZVOUS_KEY"})
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SHORTEST_SECRET = 8
_LAST_LINES = 10

_passed_on: frozenset[str] | None = None  # None until `restrict` is called
_withheld_from_us: set[str] = set()


def restrict(passed_on: Iterable[str]) -> None:
    """From now on, let jobs inherit only the variables that describe the machine, and those with these names."""
    global _passed_on
    _passed_on = frozenset(checked_names(passed_on))


def checked_names(names: Iterable[str]) -> list[str]:
    """Return the names that were given with `--pass-env`, or raise `UsageError` for one that cannot be passed on."""
    names = list(names)
    for name in names:
        if not _NAME.fullmatch(name):  # it is not shown, as it may hold a value
            raise UsageError("--pass-env takes one variable's name and no value; repeat it for each variable")
        if name.startswith("COVEY_"):
            raise UsageError(f"--pass-env {name}: Covey's own variables are never passed on")
        if name not in os.environ:
            raise UsageError(f"--pass-env {name}: there is no such variable here; export it first")
    return names


def is_inherited(name: str) -> bool:
    """Whether a job gets this variable of ours. This is the one place that decides it."""
    if name.startswith("COVEY_"):
        return False
    if _passed_on is None or name in _passed_on:
        return True
    return _KEPT.fullmatch(name) is not None and not _looks_secret(name)


def inherited() -> dict[str, str]:
    """The variables of ours that a job gets."""
    return {name: value for name, value in os.environ.items() if is_inherited(name)}


def passed_on() -> list[str]:
    """The names that the owner has given. A container gets these variables of ours, and no others."""
    return sorted(_passed_on or ())


def withheld() -> list[str]:
    """The names of the variables that jobs do not get unless the owner names them."""
    others = (name for name in os.environ if not name.startswith("COVEY_") and name not in _OF_A_SHELL)
    return sorted({name for name in others if not is_inherited(name)} | _withheld_from_us)


def learn_withheld() -> None:
    """In a process that was given `WITHHELD`: note those names, and keep even them from the job's code."""
    _withheld_from_us.update(os.environ.pop(WITHHELD, "").split())


def without_tokens(environment: Mapping[str, str]) -> dict[str, str]:
    """For the workers of a process that has its job's environment already: all but Covey's tokens and the like."""
    return {name: value for name, value in environment.items() if name not in _OUR_SECRETS}


def inherited_secrets() -> list[str]:
    """What to mask in the output of a job: the secrets among what it inherits, such as a proxy's password."""
    finder = SecretFinder()
    for name, value in inherited().items():
        is_bare_proxy = name.lower().endswith("_proxy") and "://" not in value
        finder.urls(f"http://{value}" if is_bare_proxy else value)
        if name not in _OF_A_SHELL and _looks_secret(name) and len(value) >= _SHORTEST_SECRET:
            finder.found.add(value)
    return sorted(finder.found)


def advice_on_missing(output: str, given: Collection[str] = ()) -> str:
    """A line to add to a failure whose output ends by naming a withheld variable that the job was not `given`."""
    last_lines = "\n".join(output.strip().splitlines()[-_LAST_LINES:])
    return advice_on(set(_NAME.findall(last_lines)).difference(given))


def advice_on(wanted: Collection[str]) -> str:
    """A line to add to a failure that may be for want of these variables. It is empty unless some are withheld."""
    names = [name for name in withheld() if name in wanted]
    if not names:
        return ""
    return f"\nthe machine keeps its {sample(names)} from jobs, unless its owner gives --pass-env {names[0]}"


def _looks_secret(name: str) -> bool:
    """Stricter than `is_secret_name`: whatever follows the telling word does not count, as in `UV_TOKEN_STAGING`."""
    beginnings = accumulate(name.split("_"), lambda before, word: f"{before}_{word}")
    return any(map(is_secret_name, beginnings))
