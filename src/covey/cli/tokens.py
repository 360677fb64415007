"""The verbs of `covey token`."""

from enum import StrEnum
from typing import Annotated

import typer

from covey.cli.command import CheckedCommand
from covey.cli.output import AsJson, Server, connected, print_table
from covey.core.errors import UsageError
from covey.protocol.states import checked_id

cli = typer.Typer(
    no_args_is_help=True,
    help="Create, list and revoke tokens. Needs an admin's token.\n\nExample: covey token create --role node",
)


class _Role(StrEnum):
    node = "node"
    submitter = "submitter"
    viewer = "viewer"
    admin = "admin"


@cli.command(cls=CheckedCommand)
def create(
    role: Annotated[_Role, typer.Option(case_sensitive=False, help="What it may do.")],
    name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose it is, for the record of who did what.")
    ] = None,
    server: Server = None,
) -> None:
    """Print a new token. It cannot be shown again.

    Example: covey token create --role submitter --name ci
    """
    with connected(server) as link:
        print(link.call("POST", "/v1/tokens", {"role": role, "name": name})["token"])


@cli.command("list", cls=CheckedCommand)
def list_tokens(as_json: AsJson = False, server: Server = None) -> None:
    """List tokens. Those with the roles `agent` and `device` are the nodes' and devices' own.

    Example: covey token list --json
    """
    with connected(server) as link:
        print_table(link.call("GET", "/v1/tokens"), ("id", "name", "role", "created", "revoked"), as_json)


@cli.command(cls=CheckedCommand)
def revoke(
    id: Annotated[str, typer.Argument(metavar="ID", help="From `covey token list`.")], server: Server = None
) -> None:
    """Stop a token from working, at once and for good.

    Example: covey token revoke 9b0f74f083
    """
    with connected(server) as link:
        if id.startswith("covey_"):
            raise UsageError("give the token's id from `covey token list`, not the token itself")
        link.call("DELETE", f"/v1/tokens/{checked_id(id)}")
        print("revoked")
