from matplotlib.figure import Figure

from trainer.cli.plots import whole_steps


def test_a_single_step_is_labelled_once():
    axes = Figure().subplots()
    axes.plot([6], [1.0], "o")
    whole_steps(axes)
    low, high = axes.get_xlim()
    assert [tick for tick in axes.get_xticks() if low <= tick <= high] == [6]
