"""Noticing a flag that is given twice, of which the parser would keep only the last."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import typer

from covey.core.terminal import printable, say


class CheckedCommand(typer.core.TyperCommand):
    """A command that drops no flag's value in silence.

    An amount or a NAME=VALUE may be given again, as a wrapper script's defaults are overridden, and we say which
    holds. Whoever names two keys, folders or the like wants both, and is refused.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = list(args)
        rest = super().parse_args(ctx, args)
        for flag, values, may_override in () if ctx.resilient_parsing else self._repeated(ctx, given):
            if not may_override:
                ctx.fail(f"{flag} is given more than once ({', '.join(map(repr, values))}), and takes only one")
            say(printable(f"{flag} is given more than once; the last one holds"))
        return rest

    def _repeated(self, ctx: Any, args: list[str]) -> Iterator[tuple[str, list[str], bool]]:
        """Yield each flag that has been given different values, with those, and whether the last may win."""
        options: list[Any] = [param for param in self.params if param.param_type_name == "option"]
        options = [option for option in options if not (option.is_flag or option.count)]
        single = [option for option in options if not option.multiple]
        try:
            for option in single:
                option.multiple = True
            parser = self.make_parser(ctx)
        finally:
            for option in single:
                option.multiple = False
        parsed: dict[str, Any] = parser.parse_args(args)[0]
        for option in options:
            flag, values = option.opts[0], list(dict.fromkeys(parsed.get(option.name, ())))
            if option in single and len(values) > 1:
                is_path = option.metavar in ("FILE", "DIR", "PATH")
                yield flag, values, not is_path and all(value[:1].isdigit() for value in values)
            elif (option.metavar or "").startswith("NAME="):
                by_name = defaultdict(list)
                for pair in values:
                    by_name[pair.partition("=")[0].strip()].append(pair)
                for name, pairs in by_name.items():
                    if len(pairs) > 1:
                        yield f"{flag} {name}", pairs, option.metavar == "NAME=VALUE"
