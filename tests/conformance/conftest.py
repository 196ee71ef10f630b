import pytest


@pytest.fixture(autouse=True)
def exemptions(request):
    callspec = getattr(request.node, "callspec", None)
    subject = callspec and callspec.params.get("subject")
    if subject and (reason := subject.entry.exempt.get(request.node.originalname)):
        pytest.skip(reason)
