"""SageMaker's host names, configuration files, SM_* variables and hyperparameter arguments."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from covey.core.process.hardware import interface_with
from covey.runtimes.execution.conventions.layout import FAILURE, Folders, config_folder
from covey.runtimes.execution.replica_context import ReplicaContext

_RESERVED = "sagemaker_"  # such hyperparameters speak to the toolkit in an image, and not to the training code
_CHANNEL = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated", "RecordWrapperType": "None"}
_GROUP, _INSTANCE_TYPE = "homogeneousCluster", "local"
_INFO = 20


def host_names(context: ReplicaContext, *, in_container: bool) -> list[str]:
    """The replicas' host names, by rank.

    They are distinct and in sorted order, since code finds its rank in this list and some sorts it first.
    """
    numbers = sorted(str(rank + 1) for rank in range(len(context.members)))
    if in_container:
        return [f"algo-{number}" for number in numbers]
    # No name can be added for a plain process, so the first, which the others dial, is the primary's address.
    if len(numbers) < 255 and all(member.host == "127.0.0.1" for member in context.members):
        return [f"127.0.0.{number}" for number in numbers]  # all of which reach this machine
    # The others' addresses may repeat, or sort before the primary's. These labels do neither.
    primary = context.members[0].host
    return [primary, *(f"{primary}-algo-{number}" for number in numbers[1:])]


def arguments(context: ReplicaContext) -> list[str]:
    """The hyperparameters as command-line flags, in the order of their names."""
    words = []
    for name, value in sorted(_for_the_code(context).items()):
        words += [f"-{name}" if len(name) == 1 else f"--{name}", context.spellings.get(name, argument_for(value))]
    return words


def argument_for(value: Any) -> str:
    """A hyperparameter's value on the command line, as SageMaker's toolkit writes it."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={item}" for key, item in sorted(value.items()))
    return "" if value is None else str(value)


def configure(context: ReplicaContext, folders: Folders, hosts: Sequence[str]) -> dict[str, str]:
    """Write the three configuration files, and return the variables that say the same."""
    resources = {
        "current_host": hosts[context.rank],
        "current_instance_type": _INSTANCE_TYPE,
        "current_group_name": _GROUP,
        "hosts": hosts,
        "instance_groups": [{"instance_group_name": _GROUP, "instance_type": _INSTANCE_TYPE, "hosts": hosts}],
        "network_interface_name": _interface(context.members[context.rank].host),
    }
    channels = dict.fromkeys(context.inputs, _CHANNEL)
    # The service's API takes only strings for values, and so programs that read this file expect them.
    strings = {name: v if isinstance(v, str) else json.dumps(v) for name, v in context.hyperparameters.items()}
    typed = {
        name: text for name, text in context.spellings.items() if isinstance(context.hyperparameters.get(name), float)
    }
    strings |= typed
    for name, content in {"resourceconfig": resources, "inputdataconfig": channels, "hyperparameters": strings}.items():
        (config_folder(context.scratch) / f"{name}.json").write_text(json.dumps(content))

    hyperparameters = _for_the_code(context)
    reserved = {name: value for name, value in context.hyperparameters.items() if name not in hyperparameters}
    facts = _facts(context, folders, resources) | {"input_data_config": channels}
    # SM_TRAINING_ENV repeats the facts as one object, and has names of its own for the rest.
    whole = facts | {
        "additional_framework_parameters": reserved,
        "channel_input_dirs": folders.channels,
        "hyperparameters": hyperparameters,
        "is_master": context.rank == 0,
        "job_name": context.job,
        "master_hostname": hosts[0],
    }
    values = facts | {
        "channels": sorted(channels),
        "current_host_rank": context.rank,
        "framework_params": reserved,
        "host_count": len(hosts),
        "hps": hyperparameters,
        "output_failure": f"{folders.output}/{FAILURE}",
        "training_env": whole,
        "user_args": arguments(context),
        **_prefixed("channel", folders.channels),
        **_prefixed("hp", {name: typed.get(name, value) for name, value in hyperparameters.items()}),
    }
    return {f"SM_{name.upper()}": _text(value) for name, value in values.items()} | {"TRAINING_JOB_NAME": context.job}


def _facts(context: ReplicaContext, folders: Folders, resources: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "current_host": resources["current_host"],
        "current_instance_group": _GROUP,
        "current_instance_group_hosts": resources["hosts"],
        "current_instance_type": _INSTANCE_TYPE,
        "distribution_instance_groups": [],
        "hosts": resources["hosts"],
        "input_config_dir": f"{folders.input}/config",
        "input_data_dir": f"{folders.input}/data",
        "input_dir": folders.input,
        "instance_groups": [_GROUP],
        "instance_groups_dict": {_GROUP: resources["instance_groups"][0]},
        "is_hetero": False,
        "log_level": _INFO,
        "master_addr": resources["hosts"][0],
        "master_port": context.members[0].port,
        "model_dir": folders.model,
        "module_name": context.entry and context.entry.removesuffix(".py"),
        "network_interface_name": resources["network_interface_name"],
        "num_cpus": max(1, math.ceil(context.cpu)),
        "num_gpus": context.gpus,
        "num_neurons": 0,
        "output_data_dir": folders.data,
        "output_dir": folders.output,
        "output_intermediate_dir": folders.data,
        "resource_config": resources,
        "user_entry_point": context.entry,
    }


def _for_the_code(context: ReplicaContext) -> dict[str, Any]:
    return {name: value for name, value in context.hyperparameters.items() if not name.startswith(_RESERVED)}


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    # The toolkit leaves the dash in "batch-size", which no shell can read, so each has a second spelling.
    plain = {re.sub(r"\W", "_", name, flags=re.ASCII): value for name, value in values.items()}
    exact = {name: value for name, value in values.items() if re.fullmatch(r"[\w.-]+", name, re.ASCII)}
    return {f"{prefix}_{name}": value for name, value in (plain | exact).items()}


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))


def _interface(host: str) -> str:
    return "lo" if host in ("127.0.0.1", "::1", "localhost") else interface_with(host) or "eth0"
