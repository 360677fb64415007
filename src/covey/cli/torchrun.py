"""torchrun's `PET_*` variables, each of which stands for the flag of its name."""

import os
from typing import Any

from covey.cli.command import CheckedCommand
from covey.core.console.terminal import say

# The flags that torchrun reads from a variable, each with the value that changes nothing.
_FLAGS = {
    **dict.fromkeys(("nnodes", "nproc_per_node", "max_restarts", "role", "shutdown_timeout"), ""),
    **dict.fromkeys(("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"), ""),
    **dict.fromkeys(("node_rank", "master_addr", "master_port", "local_addr"), ""),
    **dict.fromkeys(("monitor_interval", "start_method", "event_log_handler", "signals_to_handle"), ""),
    **dict.fromkeys(("log_dir", "local_ranks_filter", "duplicate_stdout_filters", "duplicate_stderr_filters"), ""),
    **dict.fromkeys(("standalone", "module", "no_python", "run_path", "virtual_local_rank", "redirects", "tee"), "0"),
}


class TorchrunCommand(CheckedCommand):
    """A command that takes torchrun's flags from their variables too. A flag on the command line wins."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse with the variables as defaults, and refuse one whose flag the command lacks."""
        params: list[Any] = self.params
        by_flag = {flag: param for param in params for flag in param.opts}
        taken = {}
        for name, default in _FLAGS.items():
            variable, flag = f"PET_{name.upper()}", f"--{name.replace('_', '-')}"
            if os.environ.get(variable, "").strip() in ("", default) or ctx.resilient_parsing:
                continue
            if flag not in by_flag:
                ctx.fail(f"{variable} is set, and there is no {flag} here; unset it")
            by_flag[flag].envvar = variable
            taken[variable] = by_flag[flag].name
        rest = super().parse_args(ctx, args)
        used = [variable for variable, name in taken.items() if ctx.get_parameter_source(name).name == "ENVIRONMENT"]
        if used:
            say(f"covey: takes {', '.join(used)} as flags")
        return rest
