"""How many drawn cases a run judged. The counts travel in the tests' reports, and so across processes."""

from collections import defaultdict

PROPERTY = "stress"


def write(terminal):
    blocks = defaultdict(list)
    for report in terminal.stats.get("passed", []) + terminal.stats.get("failed", []):
        for name, block in getattr(report, "user_properties", ()):
            if name == PROPERTY and report.when == "call":
                for kind in (block["kind"], "all"):
                    blocks[block["device"], kind == "all", kind].append(block | {"failed": report.failed})
    if blocks:
        terminal.section("drawn cases that were judged against float64")
    for (device, _, kind), own in sorted(blocks.items()):
        cases, chained, replayed, failed, seconds = (
            sum(block[name] for block in own)
            for name in ("cases", "chained", "replayed", "failed", "seconds")
        )
        kernels = {kernel for block in own for kernel in block["kernels"]}
        terminal.line(
            f"{device:4} {kind:14} {cases:7} cases ({chained} chained, {replayed} replayed), "
            f"{len(kernels)} kernels forced, {1000 * seconds / cases:.1f} ms each, "
            f"largest error {max(block['share'] for block in own):.2f} of its bound, {failed} blocks failed"
        )
