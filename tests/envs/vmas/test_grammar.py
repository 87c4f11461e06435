"""Scenarios that nobody wrote by hand play as they do in VMAS, on every route."""

from hypothesis import HealthCheck, Phase, given, settings

from tests.envs.vmas import grammar


# Shrinking would take minutes, and a case is short as it is.
@settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(case=grammar.cases)
def test_a_generated_scenario_plays_as_in_vmas(tmp_path, case):
    for compile in (False, True):
        assert grammar.compare(case, tmp_path, compile)


@settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(case=grammar.cases)
def test_a_generated_scenario_plays_as_in_vmas_through_cuda_source(tmp_path, cuda_route, case):
    assert grammar.compare(case, tmp_path, True)
