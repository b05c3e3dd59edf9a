"""Every family through `baton serve`, in each form that checkpoints come in."""

import pytest

from tests.support.checkpoints import FAMILIES, make_checkpoint, quantize
from tests.support.exactness import EXACT, Exactness
from tests.support.models import smollm
from tests.support.service import Service

RECURRENT = {"granitemoehybrid", "kimi_linear", "nemotron_h"}
# Two starts take a family through both spellings, both layouts and two seeds. Which spelling meets
# which layout alternates from one family to the next.
FORMS = {
    f"{family}-{'saved' if saved else 'published'}-{'sharded' if sharded else 'whole'}": dict(
        family=family, seed=1 + 2 * index + saved, new_config=saved, sharded=sharded
    )
    for index, family in enumerate(FAMILIES)
    for saved, sharded in [(False, index % 2 == 0), (True, index % 2 == 1)]
} | {"deepseek_v3-fp8": dict(family="deepseek_v3", seed=99, sharded=True)}


@pytest.mark.sampled("nemotron_h-published|fp8")
@pytest.mark.parametrize("form", FORMS, scope="class")
class TestForm(Exactness):
    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, form, tmp_path_factory):
        """The checkpoint to serve, and the reference: for FP8, its weights widened beforehand."""
        served = reference = tmp_path_factory.mktemp("model")
        make_checkpoint(out_dir=served, tokenizer=smollm(), **FORMS[form])
        assert (len(list(served.glob("*.safetensors"))) > 1) == FORMS[form]["sharded"]
        if form.endswith("fp8"):
            reference = tmp_path_factory.mktemp("model") / "wide"
            quantize(served, reference)
        return served, reference

    @pytest.fixture
    def folder(self, folders):
        _, reference = folders
        return reference

    @pytest.fixture
    def recurrent(self, form):
        return FORMS[form]["family"] in RECURRENT

    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, folders):
        served, _ = folders
        with Service(served, *EXACT) as service:
            yield service.wait_ready()
