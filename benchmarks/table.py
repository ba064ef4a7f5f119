"""The results as a Markdown table."""


def render(timings, baseline):
    """`timings` maps (case, nodes, system) to a Timing. Ratios compare medians with `baseline`."""
    rows = [("case", "nodes", "system", "median ms", "range ms", f"time / {baseline}")]
    for case, nodes, system in sorted(timings, key=lambda key: key[:2]):
        median, fastest, slowest = timings[case, nodes, system]
        base = timings.get((case, nodes, baseline))
        ratio = f"{median / base.median:.2f}" if base else ""
        spread = f"{fastest:.1f} to {slowest:.1f}"
        rows.append((case, str(nodes), system, f"{median:.1f}", spread, ratio))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
