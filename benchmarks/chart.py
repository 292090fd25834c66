"""The charts in the docs."""


def draw_ratios(ratios, path):
    """Draw `{label: ratio}` as bars on a logarithmic axis, which start where we are level with the fastest peer."""
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tensorferry", "font.size": 9})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.6 + 0.26 * len(ratios)), layout="constrained")
    bars = axes.barh(
        [label.replace("`", "") for label in ratios],
        [ratio - 1 for ratio in ratios.values()],
        left=1,
        color=["#1f6feb" if ratio >= 1 else "#cf222e" for ratio in ratios.values()],
    )
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=3)
    axes.set(xscale="log", xlim=(min(1, *ratios.values()) / 1.5, max(1, *ratios.values()) * 1.5))
    axes.set_xlabel("the fastest peer's time over tensorferry's; longer to the right is better")
    axes.axvline(1, color="#57606a", linewidth=0.8)
    axes.tick_params(which="both", bottom=False, labelbottom=False, left=False)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
    pyplot.close(figure)
