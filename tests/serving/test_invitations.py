import json

import pytest

from wayfold import WayfoldError
from wayfold.serving.invitations import Invitation, find_served_expert, split_address

CERTIFICATE = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
INVITATION = Invitation("[::1]:7700", CERTIFICATE, "SECRET")
STORED = {"format": 1, "address": "[::1]:7700", "certificate": CERTIFICATE, "secret": "SECRET"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_invitation_survives_an_editor(tmp_path, encoding):
    INVITATION.write(path := tmp_path / "a.invite")
    assert (json.loads(path.read_text()), path.stat().st_mode & 0o777) == (STORED, 0o600)
    path.write_text(f"\n{path.read_text()}\n", encoding, newline="\r\n")
    assert Invitation.read(path) == INVITATION


@pytest.mark.parametrize(
    "text",
    [
        "",
        json.dumps(STORED)[:-5],
        json.dumps([STORED]),
        "[" * 60_000,
        *(json.dumps({**STORED, key: None}) for key in STORED),
        json.dumps({**STORED, "address": "host:1/path"}),
        json.dumps({**STORED, "certificate": "AAAA"}),
        json.dumps({**STORED, "secret": "SECRET\r\nHeader: x"}),
    ],
    ids=range(11),
)
def test_a_damaged_invitation_is_refused_without_quoting_it(tmp_path, text):
    (path := tmp_path / "a.invite").write_text(text)
    with pytest.raises(WayfoldError, match="is damaged") as caught:
        Invitation.read(path)
    assert "SECRET" not in str(caught.value)


def test_an_invitation_is_known_by_its_suffix_or_its_contents(tmp_path):
    for name in "a@b.invite", "renamed.json":
        INVITATION.write(path := tmp_path / name)
        assert find_served_expert(str(path), ()).resource == ""
        assert find_served_expert(f"{path}@gateway", ()).resource == "gateway"
    assert find_served_expert("team:alice@node:10.0.0.7", ()) is None
    with pytest.raises(WayfoldError, match=r"Cannot read the invitation absent\.invite"):
        find_served_expert("absent.invite", ())


def test_addresses():
    assert [*map(split_address, ["lab-3.org:80", "[::1]:0"])] == [("lab-3.org", 80), ("::1", 0)]
    assert not any(map(split_address, ["host", "7700", ":7700", "h:70000", "a@h:1", "::1:5"]))
