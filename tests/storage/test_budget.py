from concurrent.futures import ThreadPoolExecutor

import pytest

from wayfold import WayfoldError
from wayfold.storage.budget import Spending, check_budget, record_beside, spend


def spending(epsilon):
    return Spending(epsilon=epsilon, delta=1e-7, unit="track", out="run", time="2024-03-04")


def test_releases_add_up_and_the_budget_is_remembered(tmp_path):
    path = tmp_path / "record.json"
    spend([path], spending(0.1), 0.3)
    (record,) = spend([path], spending(0.2), None)
    assert (record.epsilon, record.delta) == pytest.approx((0.3, 2e-7))
    assert not path.stat().st_mode & 0o077
    with pytest.raises(WayfoldError, match=r"budget of 0\.3, since .* 0\.3 as spent"):
        spend([path], spending(0.01), None)
    assert spend([path], spending(0.7), 1)[0].budget == 1


def test_one_refusal_charges_no_record(tmp_path):
    spend([tmp_path / "b.json"], spending(1), 1.5)
    with pytest.raises(WayfoldError, match=r"`epsilon=0\.5` or less"):
        spend([tmp_path / "a.json", tmp_path / "b.json"], spending(1), None)
    assert [path.name for path in tmp_path.iterdir()] == ["b.json"]


def test_releases_at_the_same_time_cannot_pass_the_budget(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        tries = [threads.submit(spend, [tmp_path / "it.json"], spending(1), 3) for _ in range(8)]
    assert sum(attempt.exception() is None for attempt in tries) == 3
    assert check_budget(tmp_path / "it.json", 1, 10).epsilon == 3


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"format": 1, "releases": [{"epsilon": -1}]}'])
def test_a_damaged_record_is_not_taken_for_an_empty_one(tmp_path, text):
    (tmp_path / "it.json").write_text(text)
    with pytest.raises(WayfoldError, match="damaged"):
        check_budget(tmp_path / "it.json", 1, None)


def test_a_link_shares_its_targets_record(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "visits")
    assert record_beside(tmp_path / "link") == record_beside(tmp_path / "visits")
