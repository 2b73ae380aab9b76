from specfleet_api.kube.owners import is_owner_chain


def owned(uid, owner=None, controller=True):
    return {"metadata": {"uid": uid, "ownerReferences": [{"uid": owner, "controller": controller}] if owner else []}}


def test_every_link_of_an_owner_chain_must_be_a_controller_reference():
    pod = owned("pod", "set")
    deployment = owned("deployment")
    assert is_owner_chain(pod, owned("set", "deployment"), deployment)
    assert not is_owner_chain(pod, owned("set", "another"), deployment)
    assert not is_owner_chain(pod, owned("namesake", "deployment"), deployment)
    assert not is_owner_chain(pod, owned("set", "deployment", controller=False), deployment)
    assert not is_owner_chain(owned("pod"), owned("set", "deployment"), deployment)
