"""The class of every verb. It adds two things to Typer's: a check for repeated flags, and plain help for arguments."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import typer

from covey.core.console.terminal import printable, say
from covey.core.secrets.secret_finder import SecretFinder


class CheckedCommand(typer.core.TyperCommand):
    """A command that notices a flag that is given twice, of which the parser would keep only the last value.

    An amount or a NAME=VALUE may be given again, as a wrapper script's defaults are overridden, and we say which
    holds. Whoever names two keys, folders or the like wants both, and is refused.

    Its help shows each argument as we spell it. Typer 0.20 loses an argument's help under Click 8.5, and later
    versions add braces and Python types.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as Typer does, and then refuse or mention each repeated flag."""
        given = list(args)
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:  # the shell is completing a word
            return rest
        for flag, values, may_override in self._repeated(ctx, given):
            if not may_override:
                shown = SecretFinder().arguments(values)
                ctx.fail(f"{flag} is given more than once ({', '.join(map(repr, shown))}), and takes only one")
            say(printable(f"{flag} is given more than once; the last one holds"))
        return rest

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """What follows the command's name in the usage line."""
        return ["[OPTIONS]", *(name for name, _ in self.argument_help())]

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Write nothing. Only some versions of Click call this, so `format_options` lists the arguments."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the help's lists of arguments and flags."""
        flags = [param.get_help_record(ctx) for param in self.get_params(ctx) if param.param_type_name == "option"]
        for title, rows in (("Arguments", self.argument_help()), ("Options", [row for row in flags if row])):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def argument_help(self) -> list[tuple[str, str]]:
        """Each argument's name and help, from the `typer.Argument` in the verb's signature."""
        assert self.callback
        parameters = inspect.signature(self.callback).parameters
        names = [str(param.name) for param in self.params if param.param_type_name == "argument"]
        declarations = [parameters[name].annotation.__metadata__[0] for name in names]
        return [(declaration.metavar, declaration.help) for declaration in declarations]

    def _repeated(self, ctx: Any, args: list[str]) -> Iterator[tuple[str, list[str], bool]]:
        """Yield each flag that has been given different values, with those, and whether the last may win."""
        params: list[Any] = self.params
        options = [one for one in params if one.param_type_name == "option" and not (one.is_flag or one.count)]
        copies = [_repeatable(param) if param in options else param for param in params]
        parser = typer.core.TyperCommand(self.name, params=copies).make_parser(ctx)
        parsed: dict[str, Any] = parser.parse_args(args)[0]
        for option in options:
            flag, values = option.opts[0], list(dict.fromkeys(parsed.get(option.name, ())))
            if not option.multiple and len(values) > 1:
                is_path = option.metavar in ("FILE", "DIR", "PATH")
                yield flag, values, not is_path and all(value[:1].isdigit() for value in values)
            elif (option.metavar or "").startswith("NAME="):
                by_name = defaultdict(list)
                for pair in values:
                    by_name[pair.partition("=")[0].strip()].append(pair)
                for name, pairs in by_name.items():
                    if len(pairs) > 1:
                        yield f"{flag} {name}", pairs, option.metavar == "NAME=VALUE"


def _repeatable(option: Any) -> Any:
    """A copy of a flag, for which a parser keeps every value."""
    option = copy.copy(option)
    option.multiple = True
    return option
