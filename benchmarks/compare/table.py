"""The results as a Markdown table."""


def label(result):
    return ", ".join(filter(None, (result["system"], result["form"])))


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure(value, unit):
    return f"{number(value)} {unit}"


def ratios(peer, results, baseline):
    """The baseline's median over the peer's, for each form that the baseline has of the case."""
    if peer["system"] == baseline or not peer["median"]:
        return ""
    return "; ".join(
        f"{ours['median'] / peer['median']:.3f} {ours['form']}".strip()
        for ours in results
        if (ours["system"], ours["case"], ours["nodes"]) == (baseline, peer["case"], peer["nodes"])
    )


def render(results, baseline):
    rows = [("case", "nodes", "system", "median", "range", "rounds", f"{baseline} / this")]
    for result in results:
        what = (result["title"], str(result["nodes"]), label(result))
        median = figure(result["median"], result["unit"])
        spread = f"{number(result['least'])} to {number(result['most'])}"
        rows.append(
            (*what, median, spread, str(result["rounds"]), ratios(result, results, baseline))
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
