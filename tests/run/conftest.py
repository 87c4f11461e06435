import pytest

from trl_marl.run import reporter


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """Drawing takes longer than a tiny run. A test that wants the curve asks for ``plots``."""
    if "plots" not in request.fixturenames:
        monkeypatch.setattr(reporter, "plot_curve", lambda run, title: None)


@pytest.fixture
def plots():
    """Turns ``no_plot`` off."""
