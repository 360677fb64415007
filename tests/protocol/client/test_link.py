import pytest

from covey.core.errors import UsageError
from covey.protocol.client.link import normal_url


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("hub.example", "https://hub.example:8642"),
        (" localhost:9000/ ", "http://localhost:9000"),
        ("[::1]", "http://[::1]:8642"),
        ("HTTPS://hub.example/covey/", "https://hub.example/covey"),
    ],
)
def test_an_address_is_completed(given, expected):
    assert normal_url(given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [("http://hub.example", "in the clear"), ("hub.example:x", "not a coordinator's address"), ("https://", "not a")],
)
def test_a_bad_address_is_explained(given, message):
    with pytest.raises(UsageError, match=message):
        normal_url(given)
