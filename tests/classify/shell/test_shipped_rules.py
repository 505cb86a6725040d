from executor.classify.shell.check import check_rules


def test_every_shipped_rule_is_valid_and_its_examples_hold():
    result = check_rules()
    assert result.problems == []
    assert result.examples >= result.files > 50
