"""Results as JUnit XML."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from covey.core.console.terminal import printable
from covey.protocol.runtimes import CheckResult, CheckVerdict, Runtime

_MARKS = {CheckVerdict.FAILED: "failure", CheckVerdict.SKIPPED: "skipped"}


def junit(runtime: Runtime, results: Sequence[CheckResult]) -> bytes:
    """One test suite for the runtime, with a test case for each check."""
    failures, skipped = (str(sum(one.verdict is verdict for one in results)) for verdict in _MARKS)
    counts = {"tests": str(len(results)), "failures": failures, "errors": "0", "skipped": skipped}
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", counts, name=runtime.name, time=f"{sum(one.seconds for one in results):.2f}")
    SubElement(SubElement(suite, "properties"), "property", name="digest", value=runtime.digest)
    for one in results:
        detail = printable(one.detail)  # XML cannot hold control characters
        case = SubElement(suite, "testcase", classname=runtime.name, name=str(one.check), time=f"{one.seconds:.2f}")
        if one.verdict in _MARKS:
            SubElement(case, _MARKS[one.verdict], message=detail.partition("\n")[0]).text = detail
        else:
            SubElement(case, "system-out").text = detail
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"
